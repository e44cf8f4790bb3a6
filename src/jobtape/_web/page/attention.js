/** What needs attention, and why: the failures and hangs of the last few days, by cause, as `why --since` has them. */

import { get, Latest, Refusal, repeat } from "./api.js";
import { h, update } from "./dom.js";
import { headingOf, quote } from "./findings.js";
import { ago, countOf, grouped, moment, quoted } from "./format.js";
import { button, clipper, linkTo, Preference, tally } from "./widgets.js";

/** @import { Child } from "./dom.js" */
/** @import { Evidence, FailedJob, Job, Review, ReviewedJob, SharedCause } from "./types.js" */

const PERIODS = { "1d": "Day", "3d": "3 days", "7d": "Week" };
const REFRESH_MS = 10_000;
const CAUSES_SHOWN = 6;
const JOBS_SHOWN = 100;
const HOSTS_NAMED = 2;

export class Attention {
  #header = h("header");
  #cards = h("div");
  element = h("section", { className: "attention", ariaLabel: "Needs attention" }, this.#header, this.#cards);
  #period = new Preference("period", "3d");
  /** @type {Map<string, ReviewedJob>} */
  #recorded = new Map();
  #showsAll = false;

  /** @param {AbortSignal} signal */
  constructor(signal) {
    this.latest = new Latest(signal);
    this.#watch();
  }

  /** @param {Job} job A cause that was found before the job ran again no longer holds. */
  causeOf({ job, state }) {
    const reviewed = this.#recorded.get(job);
    return (reviewed?.state === state && reviewed.cause) || undefined;
  }

  #watch() {
    const signal = this.latest.begin();
    this.#showHeader("Looking for failures…", "");
    repeat(async () => {
      try {
        this.#show(await get("review", { since: this.#period.value }, signal));
      } catch (error) {
        // The list of jobs is of use without this.
        if (!(error instanceof Refusal) || error.wantsToken) throw error;
        this.#showHeader("Cannot look for failures", error.message);
      }
      return REFRESH_MS;
    }, signal);
  }

  /** @param {string} heading @param {string} remark */
  #showHeader(heading, remark) {
    const choices = Object.entries(PERIODS).map(([period, label]) => {
      const choose = () => {
        this.#period.set(period);
        this.#watch();
      };
      return button(label, `As jobtape why --since ${period}`, choose, period === this.#period.value);
    });
    update(this.#header, h("h2", {}, heading), h("span", "muted", remark), h("div", "segments", ...choices));
  }

  /** @param {Review} review */
  #show(review) {
    const { jobs, causes, notes } = review;
    this.#recorded = new Map(jobs.filter(({ recorded }) => recorded).map((job) => [job.job, job]));
    const others = jobs.filter((job) => job.no_driver || (!job.cause && ["failed", "lost"].includes(job.state)));
    const count = jobs.filter((job) => job.cause || others.includes(job)).length;
    const states = [...Map.groupBy(jobs, ({ state }) => state)].map(([state, alike]) => [state, alike.length]);
    this.#showHeader(
      count ? `${countOf(count, "job")} ${count === 1 ? "needs" : "need"} attention` : "No failure or hang found",
      jobs.length ? `Of your ${countOf(jobs.length, "job")}: ${tally(Object.fromEntries(states))}` : "You ran no jobs",
    );
    const wasOpen = new Map([...this.#cards.querySelectorAll("details")].map((card) => [card.dataset.key, card.open]));
    const cards = causes.slice(0, this.#showsAll ? undefined : CAUSES_SHOWN).map((cause, at) => {
      const card = cardOf(cause, jobs, this.#recorded);
      card.dataset.key = `${cause.cause} ${cause.summary}`;
      card.open = wasOpen.get(card.dataset.key) ?? (at === 0 && !wasOpen.size);
      return card;
    });
    const showAll = () => {
      this.#showsAll = true;
      this.#show(review);
    };
    update(
      this.#cards,
      ...cards,
      cards.length < causes.length && button(`Show all ${causes.length} causes`, "", showAll),
      ...others.slice(0, CAUSES_SHOWN).map(noteOn),
      others.length > CAUSES_SHOWN && h("p", "muted", `And ${countOf(others.length - CAUSES_SHOWN, "more job")}.`),
      ...notes.map((note) => h("p", "muted footnote", note)),
    );
  }
}

/** @param {SharedCause} cause @param {ReviewedJob[]} all @param {Map<string, ReviewedJob>} recorded */
function cardOf({ hosts, jobs }, all, recorded) {
  // A recorded job makes the better example, since it has a log to open.
  const { job, finding } = jobs.find((one) => recorded.has(one.job)) ?? jobs[0];
  const where = hosts.length > HOSTS_NAMED ? countOf(hosts.length, "host") : hosts.join(", ");
  const spread = (jobs.length > 1 ? countOf(jobs.length, "job") : job) + (where && `, on ${where}`);
  const place = jobs.every((one) => one.finding.place === finding.place) ? finding.place : null;
  const clip = clipper(jobs.map(({ name }) => name));
  const rows = jobs.slice(0, JOBS_SHOWN).map((one) => rowOf(one, clip(one.name), all));
  return h(
    "details",
    "card finding failed",
    h("summary", {}, headingOf({ ...finding, place }), h("span", "muted spread", spread)),
    ...finding.evidence.slice(0, 1).map((one) => quote(placed(one, recorded.has(job)))),
    finding.advice !== "" && h("p", {}, h("b", {}, "Next: "), finding.advice),
    h("ul", {}, ...rows),
    jobs.length > rows.length && h("p", "muted", `And ${countOf(jobs.length - rows.length, "older job")}.`),
  );
}

/** @param {FailedJob} failed @param {HTMLElement} name @param {ReviewedJob[]} all */
function rowOf({ job, sampled, finding }, name, all) {
  const whole = all.find((one) => one.job === job);
  const total = Object.values(whole?.counts ?? {}).reduce((sum, count) => sum + count, 0);
  const share = `${sampled ? "at least " : ""}${grouped(finding.tasks.length)} of ${countOf(total, "task")}`;
  return h(
    "li",
    {},
    whole && nameOf(whole),
    h("code", {}, name),
    h("span", "muted", [total > 1 && share, !whole?.recorded && "not recorded"].filter(Boolean).join(", ")),
    whole && h("span", { className: "muted", title: moment(whole.start_time) }, ago(whole.start_time)),
  );
}

/** @param {ReviewedJob} job It has no driver, or it failed and no cause was found. */
function noteOn(job) {
  const command = h("code", {}, `jobtape ${job.no_driver ? "wait" : "why"} ${quoted(job.job)}`);
  const trouble = job.no_driver ? " has no driver, so nothing is retried. To carry on: " : " failed. For more: ";
  return h("p", `card finding ${job.no_driver ? "cancelled" : "failed"}`, nameOf(job), trouble, command);
}

/** @param {ReviewedJob} job @returns {Child} */
function nameOf({ job, recorded }) {
  const title = `For more: jobtape why ${quoted(job)}`;
  return recorded ? h("a", { href: linkTo({ job }) }, job) : h("span", { title }, job);
}

/** A recorded job's source is an attempt and its stream, and a name has no "@". @param {Evidence} evidence @param {boolean} isRecorded */
function placed(evidence, isRecorded) {
  const found = isRecorded ? evidence.source.match(/^([^@]*@\S+) ?(.*)$/s) : null;
  return { ...evidence, ref: found?.[1] ?? null, stream: found?.[2] || null };
}
