/** A job's tasks, as a table that can be narrowed and sorted, with columns picked from their output. */

import { Latest, list, Refusal, unlessAborted } from "./api.js";
import { bindKeys, h, update } from "./dom.js";
import { elapsed, quiet } from "./format.js";
import { Table } from "./table.js";
import { badge, button, classOf, clipper, filterField, linkTo, notice, remember, stateFilters } from "./widgets.js";

/** @import { Child } from "./dom.js" */
/** @import { Attempt, Column, Task } from "./types.js" */

const PAGE_TASKS = 100;
const ATTEMPTS_SHOWN = 6;
/** @type {Record<string, string>} */
const HEADINGS = { task: "Task", state: "State", attempt: "Attempts", host: "Host", elapsed: "Elapsed", end: "End" };

export class TaskTable {
  #table = new Table("tasks", [], PAGE_TASKS);
  #filters = h("div", "bar");
  #picked = h("div", "bar picked");
  #refusal = h("p", { className: "error", role: "alert", hidden: true });
  #pickField = h("input", {
    placeholder: "Add a column, as in acc=(\\S+)",
    ariaLabel: "Add a column",
    title: "A regular expression. Its groups in each task's last match become columns.",
    spellcheck: false,
  });
  /** @type {Record<string, number>} */
  #counts = {};

  /** @param {string} job @param {URLSearchParams} address @param {AbortSignal} signal */
  constructor(job, address, signal) {
    this.job = job;
    this.states = new Set(address.getAll("state"));
    this.host = address.get("host");
    this.picks = address.getAll("pick");
    this.sort = address.get("sort");
    this.latest = new Latest(signal);
    this.field = filterField("Search by task or value", address.get("q") ?? "", () => this.#refilter());
    const onsubmit = (/** @type {Event} */ event) => {
      event.preventDefault();
      if (!this.#pickField.value) return;
      this.picks.push(this.#pickField.value);
      this.#pickField.value = "";
      this.#refilter();
    };
    this.element = h(
      "section",
      { ariaLabel: "Tasks" },
      h(
        "div",
        "bar",
        this.field,
        this.#filters,
        this.#picked,
        h("form", { className: "pick", onsubmit }, this.#pickField),
      ),
      this.#refusal,
      this.#table.element,
    );
    this.#table.enterFrom(this.field);
    const [down, up] = [1, -1].map((step) => () => this.#table.move(step));
    bindKeys({ "/": () => this.field.focus(), p: () => this.#pickField.focus(), j: down, k: up }, signal);
  }

  /** @param {string | null} host */
  narrowTo(host) {
    this.host = host;
    this.#refilter();
    this.element.scrollIntoView();
  }

  /** @param {Record<string, number>} counts @returns {Promise<void>} */
  async refresh(counts) {
    this.#counts = counts;
    const onHost = this.host && button(`On ${this.host} ×`, "Show every host", () => this.narrowTo(null), true);
    update(this.#filters, ...stateFilters(this.states, () => this.#refilter(), counts), onHost);
    update(this.#picked, ...this.picks.map((pick) => button(`${pick} ×`, "Remove it", () => this.#unpick(pick), true)));
    const listed = await list("tasks", this.#query(), this.#table.count, this.latest.begin())
      .catch(unlessAborted)
      .catch((error) => this.#takeBack(error));
    if (!listed) return;
    const more = listed.hasMore && this.#table.moreButton(() => this.refresh(this.#counts));
    this.#show(listed.items, listed.columns, listed.items.length ? more : notice("No task matches"));
  }

  /** @param {Task[]} tasks @param {Column[]} all @param {Child} below */
  #show(tasks, all, below) {
    const isOnlyTheName = (/** @type {Column} */ column) =>
      column.of === "values" && tasks.every((task) => textOf(task, column) === task.task);
    const own = all.filter(({ of }) => of === "task");
    const added = all.filter((column) => column.of !== "task" && !isOnlyTheName(column));
    const columns = [own[0], ...added, ...own.slice(1)];
    const drawers = columns.map((column) => {
      const texts = tasks.map((task) => textOf(task, column));
      const longest = Math.max(column.name.length + 2, ...texts.map((text) => text.length));
      return { column, clip: clipper(texts), longest };
    });
    this.#table.setHeadings(drawers.map(({ column, longest }) => this.#headingOf(column, longest)));
    this.#table.show(
      tasks.map((task) => drawers.map(({ column, clip }) => this.#cellOf(task, column, clip(textOf(task, column))))),
      below,
    );
  }

  /** A click sorts by it, a second reverses that, and a third undoes it. @param {Column} column @param {number} longest */
  #headingOf({ name, of, sort }, longest) {
    const orders = [sort, `-${sort}`, null];
    const onclick = () => {
      this.sort = orders[(orders.indexOf(this.sort) + 1) % orders.length];
      this.#refilter();
    };
    const label = Object.assign(button(of === "task" ? HEADINGS[name] : name, "Sort by this", onclick), { name: sort });
    const ariaSort = this.sort === sort ? "ascending" : this.sort === orders[1] ? "descending" : null;
    const heading = h("th", { scope: "col", className: `of-${of === "task" ? name : of}`, ariaSort }, label);
    heading.style.setProperty("--chars", String(longest));
    return heading;
  }

  /** @param {Task} task @param {Column} column @param {HTMLElement} text @returns {Child} */
  #cellOf(task, { name, of }, text) {
    const shown = shownAttempt(task);
    const isEarlier = shown !== task.attempts.at(-1);
    const hrefOf = (/** @type {Attempt} */ { id }) => linkTo({ tape: `${this.job}/${task.task}@${id}` });
    if (of !== "task") return h("code", of, text);
    if (name === "task") return shown ? h("a", { href: hrefOf(shown) }, h("b", {}, text)) : h("b", {}, text);
    if (name === "state") return badge(shown && isEarlier ? shown.state : task.state);
    if (name === "host") return text;
    if (name === "elapsed") return shown && elapsed(shown);
    if (name === "end") return h("span", "muted", (!isEarlier && task.reason) || shown?.ending || quiet(task.quiet_s));
    const pills = task.attempts.slice(-ATTEMPTS_SHOWN).map((one) => {
      const title = `Attempt ${one.attempt} on ${one.host}: ${one.state}${one.ending && `, ${one.ending}`}`;
      const className = `pill ${classOf(one.state)}`;
      return h("a", { className, href: hrefOf(one), title, tabIndex: -1 }, String(one.attempt));
    });
    return h("span", "pills", ...pills);
  }

  /** Gives up the pattern or the order that the server refused, and leaves a pattern where it can be mended. @param {unknown} error */
  async #takeBack(error) {
    if (!(error instanceof Refusal && error.status === 400 && (this.sort || this.picks.length))) throw error;
    if (this.sort && (error.message.includes("sort") || !this.picks.length)) this.sort = null;
    else this.#pickField.value = this.picks.pop() ?? "";
    await this.#refilter(error.message);
  }

  /** @param {string} pick */
  #unpick(pick) {
    this.picks = this.picks.filter((other) => other !== pick);
    this.sort = this.element.querySelector("th.of-picked[aria-sort]") ? null : this.sort;
    this.#refilter();
  }

  #query() {
    const { job, host, picks, sort } = this;
    return { job, q: this.field.value, state: [...this.states], host, pick: picks, sort };
  }

  #refilter(refusal = "") {
    update(this.#refusal, refusal);
    this.#refusal.hidden = !refusal;
    this.#table.count = PAGE_TASKS;
    remember(this.#query());
    return this.refresh(this.#counts);
  }
}

/** @param {Task} task If the table is narrowed to a host, this is its attempt there. */
function shownAttempt({ attempts, on_host }) {
  return attempts.find(({ attempt }) => attempt === on_host) ?? attempts.at(-1);
}

/** @param {Task} task @param {Column} column */
function textOf(task, { name, of }) {
  if (of === "task") return name === "task" ? task.task : name === "host" ? (shownAttempt(task)?.host ?? "") : "";
  const cells = task[of] ?? {};
  return Object.hasOwn(cells, name) ? (cells[name] ?? "") : "";
}
