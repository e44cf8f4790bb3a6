/** The newest jobs. */

import { get, Latest, list, repeat } from "./api.js";
import { bindKeys, h, update } from "./dom.js";
import { ago, countOf, elapsed, moment, quiet } from "./format.js";
import {
  badge,
  button,
  filterField,
  linkTo,
  meter,
  notice,
  remember,
  setTrail,
  stateFilters,
  Table,
  tally,
} from "./widgets.js";

/** @import { Job, View } from "./types.js" */

const PAGE_JOBS = 50;
const REFRESH_MS = 1500;

/** @type {View} */
export async function jobsView(root, address, signal) {
  setTrail({ text: "Jobs" });
  const states = new Set(address.getAll("state"));
  const table = new Table("jobs", ["Job", "State", "Tasks", "Started", "Elapsed", "User"]);
  const field = filterField("Search by name, command or user", address.get("q") ?? "", refilter);
  const latest = new Latest(signal);
  const store = h("p", "muted footnote");
  let count = PAGE_JOBS;

  function refilter() {
    count = PAGE_JOBS;
    remember({ q: field.value, state: [...states] });
    table.element.ariaBusy = "true";
    watch();
  }

  function more() {
    count += PAGE_JOBS;
    watch();
  }

  function watch() {
    const own = latest.begin();
    return repeat(async () => {
      const query = { q: field.value, state: [...states], hurry: true };
      const { items, hasMore, unread } = await list("jobs", query, count, own);
      const rest = items.length
        ? hasMore && button("Show more", "", more)
        : nothing(Boolean(field.value || states.size));
      table.element.ariaBusy = null;
      table.show(items.map(cellsOf), unread ? h("p", "muted", `Still reading ${countOf(unread, "large job")}…`) : rest);
      return REFRESH_MS;
    }, own);
  }

  root.append(h("div", "bar", field, ...stateFilters(states, refilter)), table.element, store);
  bindKeys({ "/": () => field.select(), j: () => table.move(1), k: () => table.move(-1) }, signal);
  table.enterFrom(field);
  get("server", {}, signal).then((server) => update(store, `Store: ${server.store}`));
  await watch();
}

/** @param {Job} job */
function cellsOf(job) {
  const counts = Object.values(job.counts);
  const isOneTask = counts.length === 1 && counts[0] === 1 && !job.counts.pending && !job.counts.cancelled;
  const remarks = [quiet(job.quiet_s), job.no_driver && "no driver", !job.confirmed && "not confirmed"];
  return [
    h(
      "a",
      { href: linkTo(isOneTask ? { tape: job.job } : { job: job.job }), title: job.command },
      h("b", {}, job.job),
      h("code", {}, job.command),
    ),
    badge(job.state),
    h(
      "div",
      "progress",
      meter(job.counts),
      h("span", "muted", [tally(job.counts), ...remarks].filter(Boolean).join("; ")),
    ),
    h("span", { title: moment(job.start_time) }, ago(job.start_time)),
    elapsed(job),
    job.user,
  ];
}

/** @param {boolean} isFiltered */
function nothing(isFiltered) {
  if (isFiltered) return notice("No job matches", h("p", {}, h("a", { href: "#" }, "Show all jobs")));
  const how = h("pre", {}, "jobtape run -- python train.py");
  return notice("No jobs yet", h("p", {}, "Put jobtape in front of any command, and it appears here."), how);
}
