/** A job: its findings, its tasks as a grid, its attempts in time, and a table. */

import { get, repeat, serially } from "./api.js";
import { bindKeys, h, redrawOnChange, update } from "./dom.js";
import { findingCard, findingsOf, linkToEvidence } from "./findings.js";
import { countOf, elapsedIn, moment, quiet, quoted } from "./format.js";
import { gridByHost, gridOfTasks } from "./grid.js";
import { spotsOf } from "./spots.js";
import { StackCard } from "./stacks.js";
import { TaskTable } from "./tasks.js";
import { timeline } from "./timeline.js";
import { UsageCard } from "./usage.js";
import { badge, button, setTrail } from "./widgets.js";

/** @import { Finding, Host, Overview, View, WholeJob } from "./types.js" */

const FINDINGS_SHOWN = 20;
const MOST_STALE_MS = 30_000; // The server may answer from before a change for this long.

/** @type {View} */
export async function jobView(root, address, signal) {
  setTrail({ text: address.get("job") ?? "" });
  root.append(h("p", "loading", "Reading the job…"));
  /** @type {WholeJob} */
  let job = await get("job", { job: address.get("job") }, signal);
  setTrail({ text: job.job });
  const heading = h("div", "heading");
  const findings = new Findings(job.job, signal);
  const tasks = new TaskTable(job.job, address, signal);
  const charts = new Charts(signal, (host) => tasks.narrowTo(host));
  const stacks = new StackCard(job.job, signal, (isHung) => findings.refresh(isHung));
  const usage = new UsageCard(job.job, signal);
  root.replaceChildren(heading, findings.element, stacks.element, charts.element, usage.element, tasks.element);
  bindKeys({ e: () => findings.openFirst(), h: () => charts.group(!charts.isByHost) }, signal);

  let [version, changedAt] = ["", 0];
  await repeat(async () => {
    if (version) job = await get("job", { job: job.job }, signal);
    update(heading, ...headingOf(job));
    const hasChanged = version !== job.version;
    version = job.version;
    if (hasChanged) findings.refresh(Boolean(job.counts.failed || job.counts.lost));
    // The table comes first, since the charts need every task and would hold it up.
    if (hasChanged || !job.end_time) await tasks.refresh(job.counts);
    await charts.refresh(job, hasChanged);
    if (hasChanged || !job.end_time) changedAt = Date.now();
    if (Date.now() - changedAt < MOST_STALE_MS) {
      stacks.refresh();
      usage.refresh(charts.tasks);
    }
    return job.end_time ? 5000 : 1000;
  }, signal);
}

/** @param {WholeJob} job */
function headingOf(job) {
  const tasks = Object.values(job.counts).reduce((sum, count) => sum + count, 0);
  const facts = [countOf(tasks, "task"), `started ${moment(job.start_time)}`, elapsedIn(job), job.user];
  const silence = quiet(job.quiet_s) && h("span", "tag cancelled", quiet(job.quiet_s));
  const advice = h("code", {}, `jobtape wait ${quoted(job.job)}`);
  return [
    h("div", "facts", badge(job.state), ...facts.map((fact) => fact && h("span", {}, fact)), silence),
    h("pre", "command", job.command),
    job.reason && h("p", "card finding cancelled", job.confirmed ? "" : "This state is not confirmed: ", job.reason),
    job.no_driver &&
      h("p", "card finding cancelled", "This job has no driver, so nothing is retried. To carry on: ", advice),
  ];
}

class Findings {
  element = h("section", { className: "findings", ariaLabel: "Findings" });
  /** @type {Finding[]} */
  #findings = [];
  #read = serially(async () => {
    for await (const findings of findingsOf(this.job, this.signal)) this.#show(findings);
  });

  /** @param {string} job @param {AbortSignal} signal */
  constructor(job, signal) {
    this.job = job;
    this.signal = signal;
  }

  /** @param {boolean} hasFailures */
  refresh(hasFailures) {
    if (hasFailures && !this.#findings.length)
      update(this.element, h("p", "card finding failed muted", "Looking for the cause…"));
    this.#read();
  }

  openFirst() {
    if (this.#findings.length) location.assign(linkToEvidence(this.#findings[0].evidence[0]));
  }

  /** @param {Finding[]} findings */
  #show(findings) {
    const wereOpen = [...this.element.querySelectorAll("details")].map((card) => card.open);
    const cards = findings.slice(0, FINDINGS_SHOWN).map((one, at) => findingCard(one, wereOpen[at] ?? at === 0));
    const rest = findings.length - cards.length;
    const all = h("code", {}, `jobtape why ${quoted(this.job)}`);
    update(this.element, ...cards, rest > 0 && h("p", "muted", `And ${countOf(rest, "more kind")} of failure: `, all));
    this.#findings = findings;
  }
}

class Charts {
  #grid = h("div");
  #timeline = h("div");
  #choices = h("div", "segments");
  /** @type {{job: WholeJob, overview: Overview, spots: ReturnType<typeof spotsOf>} | null} */
  #shown = null;
  /** @type {boolean | null} */
  #chosenByHost = null;
  /** @type {Host[]} */
  #verdicts = [];
  #showsAllHosts = false;

  /** @param {AbortSignal} signal @param {(host: string) => void} onHost */
  constructor(signal, onHost) {
    this.signal = signal;
    this.onHost = onHost;
    this.element = h(
      "div",
      { className: "charts", hidden: true },
      h("section", "card grid", h("header", {}, h("h2", {}, "Tasks"), this.#choices), this.#grid),
      h("section", "card timeline", h("header", {}, h("h2", {}, "Timeline")), this.#timeline),
    );
  }

  get tasks() {
    return this.#shown?.spots.tasks ?? [];
  }

  /** Unless the reader has chosen, by host when that might show something. */
  get isByHost() {
    const shown = this.#shown;
    return this.#chosenByHost ?? Boolean(shown && shown.overview.hosts.length > 1 && shown.spots.hasFailures);
  }

  /** @param {boolean} isByHost */
  group(isByHost) {
    this.#chosenByHost = isByHost;
    this.#draw(true);
  }

  /** @param {WholeJob} job @param {boolean} hasChanged */
  async refresh(job, hasChanged) {
    const before = this.#shown;
    const overview = hasChanged || !before ? await get("overview", { job: job.job }, this.signal) : before.overview;
    const spots = before && !hasChanged ? before.spots : spotsOf(job.job, overview);
    this.#shown = { job, overview, spots };
    this.element.hidden = false;
    if (!before) redrawOnChange(this.element, () => this.#draw(true), this.signal);
    if (hasChanged || !job.end_time || job.marks.length !== before?.job.marks.length) this.#draw(hasChanged);
    if (hasChanged && spots.hasFailures && overview.hosts.length > 1) {
      this.#verdicts = (await get("nodes", { job: job.job }, this.signal)).nodes;
      this.#draw(true);
    }
  }

  /** @param {boolean} withGrid */
  #draw(withGrid) {
    if (!this.#shown) return;
    const { job, overview, spots } = this.#shown;
    this.#timeline.replaceChildren(timeline(job, overview.hosts, spots.attempts, this.#timeline.clientWidth));
    if (!withGrid) return;
    const onAll = () => {
      this.#showsAllHosts = true;
      this.#draw(true);
    };
    const width = this.#grid.clientWidth;
    const options = { verdicts: this.#verdicts, onHost: this.onHost, onAll: this.#showsAllHosts ? null : onAll };
    this.#grid.replaceChildren(this.isByHost ? gridByHost(spots, width, options) : gridOfTasks(spots.tasks, width));
    update(
      this.#choices,
      button("In order", "A cell for each task (h)", () => this.group(false), !this.isByHost),
      button("By host", "A cell for each attempt (h)", () => this.group(true), this.isByHost),
    );
  }
}
