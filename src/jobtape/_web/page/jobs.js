/** The first page: what needs attention, and below it the newest jobs. */

import { get, Latest, list, repeat } from "./api.js";
import { Attention } from "./attention.js";
import { bindKeys, h, update } from "./dom.js";
import { ago, countOf, elapsedIn, moment, quiet } from "./format.js";
import { Table } from "./table.js";
import {
  badge,
  clipper,
  filterField,
  linkTo,
  meter,
  notice,
  remember,
  setTrail,
  stateFilters,
  tally,
} from "./widgets.js";

/** @import { Job, View } from "./types.js" */

const PAGE_JOBS = 50;
const REFRESH_MS = 1500;

/** @type {View} */
export async function jobsView(root, address, signal) {
  setTrail({ text: "Jobs" });
  const states = new Set(address.getAll("state"));
  const table = new Table("jobs", ["Job", "State", "Tasks", "Started", "Elapsed", "User"], PAGE_JOBS);
  const field = filterField("Search by name, command, value or user", address.get("q") ?? "", refilter);
  const attention = new Attention(signal);
  const latest = new Latest(signal);
  const store = h("p", "muted footnote");

  function refilter() {
    table.count = PAGE_JOBS;
    remember({ q: field.value, state: [...states] });
    table.element.ariaBusy = "true";
    watch();
  }

  function watch() {
    const own = latest.begin();
    return repeat(async () => {
      const query = { q: field.value, state: [...states], hurry: true };
      const { items, hasMore, unread } = await list("jobs", query, table.count, own);
      const rest = items.length ? hasMore && table.moreButton(watch) : nothing(Boolean(field.value || states.size));
      table.element.ariaBusy = null;
      table.show(
        rowsOf(items, attention),
        unread ? h("p", "muted", `Still reading ${countOf(unread, "large job")}…`) : rest,
      );
      return REFRESH_MS;
    }, own);
  }

  root.append(attention.element, h("div", "bar", field, ...stateFilters(states, refilter)), table.element, store);
  bindKeys({ "/": () => field.select(), j: () => table.move(1), k: () => table.move(-1) }, signal);
  table.enterFrom(field);
  get("server", {}, signal).then((server) => update(store, `Store: ${server.store}`));
  await watch();
}

/** @param {Job[]} jobs @param {Attention} attention */
function rowsOf(jobs, attention) {
  const [name, command] = [clipper(jobs.map(({ job }) => job)), clipper(jobs.map(commandOf))];
  return jobs.map((job) => cellsOf(job, name(job.job), command(commandOf(job)), attention.causeOf(job)));
}

/** @param {Job} job Its name at its scheduler comes first, unless that only repeats the command. */
function commandOf({ name, command }) {
  return command.includes(name.split(" ")[0]) ? command : `${name} · ${command}`;
}

/** @param {Job} job @param {HTMLElement} name @param {HTMLElement} command @param {string} [cause] */
function cellsOf(job, name, command, cause) {
  const counts = Object.values(job.counts);
  const isOneTask = counts.length === 1 && counts[0] === 1 && !job.counts.pending && !job.counts.cancelled;
  const remarks = [quiet(job.quiet_s), job.no_driver && "no driver", !job.confirmed && "not confirmed"];
  return [
    h(
      "a",
      { href: linkTo(isOneTask ? { tape: job.job } : { job: job.job }) },
      h("b", {}, name),
      h("code", {}, command),
    ),
    h("div", "state", badge(job.state), cause && h("span", "muted", cause)),
    h(
      "div",
      "progress",
      meter(job.counts),
      h("span", "muted", [tally(job.counts), ...remarks].filter(Boolean).join("; ")),
    ),
    h("span", { title: moment(job.start_time) }, ago(job.start_time)),
    elapsedIn(job),
    job.user,
  ];
}

/** @param {boolean} isFiltered */
function nothing(isFiltered) {
  if (isFiltered) return notice("No job matches", h("p", {}, h("a", { href: "#" }, "Show all jobs")));
  const how = h("pre", {}, "jobtape run -- python train.py");
  return notice("No jobs yet", h("p", {}, "Put jobtape in front of any command, and it appears here."), how);
}
