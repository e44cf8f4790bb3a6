/** A table whose rows open their first link, by a click or by j, k and Enter. Back returns to the row that was opened. */

import { h, update } from "./dom.js";
import { button } from "./widgets.js";

/** @import { Child } from "./dom.js" */

export class Table {
  #head = h("tr");
  #body = h("tbody");
  #below = h("div", "below");
  /** @type {{href: string, top: number, count: number} | undefined} How the table stood when it was left. */
  #left = history.state?.table;

  /** @param {string} className @param {string[]} headings @param {number} pageRows */
  constructor(className, headings, pageRows = 0) {
    this.pageRows = pageRows;
    /** How many rows are wanted. */
    this.count = this.#left?.count ?? pageRows;
    this.setHeadings(headings.map((heading) => h("th", { scope: "col" }, heading)));
    const table = h("table", className, h("thead", {}, this.#head), this.#body);
    this.element = h("div", "card listing", table, this.#below);
    this.#body.onclick = ({ target }) => {
      if (!(target instanceof Element)) return;
      const link = target.closest("tr")?.querySelector("a");
      if (target.closest("a") && link) this.#leaveBy(link);
      else if (!String(getSelection())) link?.click();
    };
    this.show([], h("p", "loading", "Reading…"));
  }

  /** @param {HTMLElement[]} headings */
  setHeadings(headings) {
    update(this.#head, ...headings);
  }

  /** @param {Child[][]} rows @param {Child} below */
  show(rows, below) {
    this.element.classList.toggle("empty", !rows.length);
    update(this.#body, ...rows.map((cells) => h("tr", {}, ...cells.map((cell) => h("td", {}, cell)))));
    update(this.#below, below);
    if (this.#left && rows.length) this.#returnTo(this.#left);
  }

  /** @param {() => unknown} load */
  moreButton(load) {
    return button("Show more", "", () => {
      this.count += this.pageRows;
      load();
    });
  }

  /** @param {HTMLInputElement} field Enter or Down there goes on to the first row. */
  enterFrom(field) {
    field.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== "ArrowDown") return;
      event.preventDefault();
      this.move(1);
    });
  }

  /** @param {number} step */
  move(step) {
    const links = this.#links();
    const at = links.findIndex((link) => link.closest("tr")?.contains(document.activeElement));
    links[at < 0 ? 0 : at + step]?.focus();
  }

  #links() {
    return [...this.#body.querySelectorAll("td:first-child > a")].filter((link) => link instanceof HTMLAnchorElement);
  }

  /** @param {HTMLAnchorElement} link */
  #leaveBy(link) {
    history.replaceState({ table: { href: link.href, top: link.getBoundingClientRect().top, count: this.count } }, "");
  }

  /** Holds the row in its place until the reader moves, since what is above it may yet grow. @param {{href: string, top: number}} left */
  #returnTo({ href, top }) {
    this.#left = undefined;
    const find = () => this.#links().find((link) => link.href === href);
    const hold = () => scrollBy(0, (find()?.getBoundingClientRect().top ?? top) - top);
    const [observer, holding] = [new ResizeObserver(hold), new AbortController()];
    find()?.focus({ preventScroll: true });
    observer.observe(this.element.closest("main") ?? this.element);
    holding.signal.onabort = () => observer.disconnect();
    for (const kind of ["wheel", "pointerdown", "keydown", "hashchange"])
      addEventListener(kind, () => holding.abort(), { signal: holding.signal, passive: true });
  }
}
