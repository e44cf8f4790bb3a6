/** Hosts, the worst first, and what failed on one of them. */

import { get, repeat } from "./api.js";
import { bindKeys, h, update } from "./dom.js";
import { countOf, elapsed, grouped, moment } from "./format.js";
import { Table } from "./table.js";
import { classOf, clipper, filterField, linkTo, meter, notice, setTrail } from "./widgets.js";

/** @import { Failure, Host, View } from "./types.js" */

const REFRESH_MS = 5000;

/** @type {View} */
export async function hostsView(root, _address, signal) {
  setTrail({ text: "Hosts" });
  const table = new Table("hosts", ["Host", "Attempts", "Succeeded", "Failed", "Exclusion"]);
  const field = filterField("Search by name", "", draw);
  /** @type {Host[]} */
  let hosts = [];

  function draw() {
    const shown = hosts.filter(({ host }) => host.toLowerCase().includes(field.value.trim().toLowerCase()));
    const why = h("p", {}, "A host appears here once an attempt of yours has ended on it.");
    const clip = clipper(hosts.map(({ host }) => host));
    table.show(
      shown.map((one) => cellsOf(one, clip(one.host))),
      !shown.length && (hosts.length ? notice("No host matches") : notice("No hosts yet", why)),
    );
  }

  const footnote = h(
    "p",
    "muted footnote",
    "From your jobs of the last week. A host is excluded when tasks fail there and succeed elsewhere. To lift that: ",
    h("code", {}, "jobtape nodes --forgive HOST"),
  );
  root.append(h("div", "bar", field), table.element, footnote);
  bindKeys({ "/": () => field.select(), j: () => table.move(1), k: () => table.move(-1) }, signal);
  table.enterFrom(field);
  await repeat(async () => {
    hosts = (await get("nodes", {}, signal)).nodes;
    hosts.sort((one, other) => Number(other.excluded) - Number(one.excluded) || failedShare(other) - failedShare(one));
    draw();
    return REFRESH_MS;
  }, signal);
}

/** @type {View} */
export async function hostView(root, address, signal) {
  const host = address.get("host") ?? "";
  setTrail({ text: "Hosts", href: "#hosts" }, { text: host });
  const table = new Table("failures", ["Attempt", "Cause", "Started", "Elapsed"]);
  const heading = h("div", "facts");
  root.append(heading, table.element);
  bindKeys({ j: () => table.move(1), k: () => table.move(-1) }, signal);
  await repeat(async () => {
    /** @type {{failures: Failure[], count: number}} */
    const { failures, count } = await get("failures", { host }, signal);
    const clip = clipper(failures.map(({ job, task }) => `${job}/${task}`));
    const rows = failures.map((one) => [
      h("a", { href: linkTo({ tape: one.ref }) }, h("b", {}, clip(`${one.job}/${one.task}`))),
      h("span", { title: one.summary }, h("span", `tag ${classOf(one.state)}`, one.cause), one.summary),
      moment(one.start_time),
      elapsed(one),
    ]);
    const older = count > rows.length && h("p", "muted", `These are the newest ${rows.length}.`);
    update(heading, count > 0 && `${countOf(count, "attempt")} failed here, in your jobs of the last week`);
    table.show(rows, count ? older : notice("Nothing failed here", h("p", {}, "In your jobs of the last week.")));
    return REFRESH_MS;
  }, signal);
}

/** @param {Host} host */
function failedShare({ succeeded, failed }) {
  return failed / (succeeded + failed || 1);
}

/** @param {Host} host @param {HTMLElement} name */
function cellsOf({ host, succeeded, failed, until, reason }, name) {
  return [
    h("a", { href: linkTo({ host }) }, h("b", {}, name)),
    meter({ succeeded, failed }),
    grouped(succeeded),
    h("span", failed ? "error" : "muted", grouped(failed)),
    until && h("div", {}, h("span", "tag failed", "excluded"), ` until ${moment(until)}`, h("div", "muted", reason)),
  ];
}
