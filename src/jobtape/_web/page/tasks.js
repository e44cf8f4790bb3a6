/** A job's tasks, as a table that can be narrowed. */

import { Latest, list, unlessAborted } from "./api.js";
import { bindKeys, h, update } from "./dom.js";
import { elapsed, quiet, valuesOf } from "./format.js";
import { badge, button, classOf, filterField, linkTo, notice, remember, stateFilters, Table } from "./widgets.js";

/** @import { Task } from "./types.js" */

const PAGE_TASKS = 100;
const ATTEMPTS_SHOWN = 6;

export class TaskTable {
  #table = new Table("tasks", ["Task", "State", "Attempts", "Host", "Elapsed", "End"]);
  #filters = h("div", "bar");
  #count = PAGE_TASKS;
  /** @type {Record<string, number>} */
  #counts = {};

  /** @param {string} job @param {URLSearchParams} address @param {AbortSignal} signal */
  constructor(job, address, signal) {
    this.job = job;
    this.states = new Set(address.getAll("state"));
    this.host = address.get("host");
    this.latest = new Latest(signal);
    this.field = filterField("Search by task or value", address.get("q") ?? "", () => this.#refilter());
    this.element = h(
      "section",
      { ariaLabel: "Tasks" },
      h("div", "bar", this.field, this.#filters),
      this.#table.element,
    );
    this.#table.enterFrom(this.field);
    bindKeys({ "/": () => this.field.focus(), j: () => this.#table.move(1), k: () => this.#table.move(-1) }, signal);
  }

  /** @param {string | null} host */
  narrowTo(host) {
    this.host = host;
    this.#refilter();
    this.element.scrollIntoView();
  }

  /** @param {Record<string, number>} counts */
  async refresh(counts) {
    this.#counts = counts;
    const onHost = this.host && button(`On ${this.host} ×`, "Show every host", () => this.narrowTo(null), true);
    update(this.#filters, ...stateFilters(this.states, () => this.#refilter(), counts), onHost);
    const listed = await list("tasks", this.#query(), this.#count, this.latest.begin()).catch(unlessAborted);
    if (!listed) return;
    const more = () => {
      this.#count += PAGE_TASKS;
      this.refresh(this.#counts);
    };
    const below = listed.items.length ? listed.hasMore && button("Show more", "", more) : notice("No task matches");
    this.#table.show(
      listed.items.map((task) => this.#cellsOf(task)),
      below,
    );
  }

  #query() {
    return { job: this.job, q: this.field.value, state: [...this.states], host: this.host };
  }

  #refilter() {
    this.#count = PAGE_TASKS;
    remember(this.#query());
    this.refresh(this.#counts);
  }

  /** @param {Task} task */
  #cellsOf({ task, state, values, reason, quiet_s, attempts }) {
    const newest = attempts.at(-1);
    const name = [h("b", {}, task), valuesOf(values) !== task && h("code", {}, valuesOf(values))];
    const pills = attempts.slice(-ATTEMPTS_SHOWN).map(({ attempt, id, state, host, ending }) => {
      const title = `Attempt ${attempt} on ${host}: ${state}${ending && `, ${ending}`}`;
      const href = linkTo({ tape: `${this.job}/${task}@${id}` });
      return h("a", { className: `pill ${classOf(state)}`, href, title, tabIndex: -1 }, String(attempt));
    });
    return [
      newest ? h("a", { href: linkTo({ tape: `${this.job}/${task}@${newest.id}` }) }, ...name) : h("div", {}, ...name),
      badge(state),
      h("span", "pills", ...pills),
      newest?.host,
      newest && elapsed(newest),
      h("span", "muted", reason || newest?.ending || quiet(quiet_s)),
    ];
  }
}
