/** Choosing which of a tape's streams to show. A few have a button each, and many files have a list. */

import { h, update } from "./dom.js";
import { size } from "./format.js";
import { button, filterField } from "./widgets.js";

/** @import { Tape } from "./types.js" */

const FILES_WITH_BUTTONS = 2;

/** @param {Tape} tape @returns {(stream: string) => string} A file goes by as much of its path's end as sets it apart. */
export function labelsOf(tape) {
  const paths = Object.keys(tape.streams)
    .filter(isFile)
    .map((name) => name.slice(5).split("/"));
  const labels = new Map();
  for (let depth = 1; labels.size < paths.length; depth++) {
    for (const [label, alike] of Map.groupBy(paths, (parts) => parts.slice(-depth).join("/"))) {
      const name = `file:${alike[0].join("/")}`;
      if (alike.length === 1 && !labels.has(name)) labels.set(name, label);
    }
  }
  return (stream) => labels.get(stream) ?? stream;
}

export class StreamPicker {
  /** @type {Set<string>} */
  hidden = new Set();
  /** @type {string[]} */
  #names = [];
  #chips = h("div", { className: "segments", role: "group", ariaLabel: "Streams" });
  #files = h("div", "files");
  #field = filterField("Find a file", "", () => this.#redraw());
  #opener = button("", "Choose the files to show", () => this.#open(this.#menu.hidden === true));
  #menu = h(
    "div",
    { className: "card", hidden: true },
    h(
      "div",
      "bar",
      this.#field,
      button("All", "Show every file", () => this.#choose([])),
      button("Only these", "Show only the files that are listed", () => {
        const listed = [...this.#files.querySelectorAll("input")].map((box) => box.value);
        this.#choose(this.#names.filter((name) => isFile(name) && !listed.includes(name)));
      }),
    ),
    this.#files,
  );
  #picker = h("div", "picker", this.#opener, this.#menu);
  element = h("div", "bar", this.#chips, this.#picker);
  #redraw = () => {};

  /** @param {() => void} onChange */
  constructor(onChange) {
    this.onChange = onChange;
    this.#menu.tabIndex = -1;
    this.#picker.addEventListener("keydown", (event) => event.key === "Escape" && this.#open(false));
    this.#picker.addEventListener("focusout", ({ relatedTarget }) => {
      if (relatedTarget instanceof Node && !this.#picker.contains(relatedTarget)) this.#open(false);
    });
  }

  /** @param {Tape} tape */
  draw(tape) {
    this.#redraw = () => this.draw(tape);
    this.#names = Object.keys(tape.streams);
    const [labelOf, files] = [labelsOf(tape), this.#names.filter(isFile)];
    const listed = files.length > FILES_WITH_BUTTONS ? files : [];
    const sizeOf = (/** @type {string} */ name) => h("span", "muted", size(tape.streams[name].size));
    const chips = this.#names
      .filter((name) => !listed.includes(name))
      .map((name) => {
        const chip = button(labelOf(name), `Show or hide ${name}`, () => this.#toggle(name), !this.hidden.has(name));
        chip.append(sizeOf(name));
        return Object.assign(chip, { name });
      });
    update(this.#chips, ...chips);
    this.#picker.hidden = !listed.length;
    update(this.#opener, `${listed.filter((name) => !this.hidden.has(name)).length} of ${listed.length} files ▾`);
    const rows = listed
      .filter((name) => name.toLowerCase().includes(this.#field.value.trim().toLowerCase()))
      .sort((one, other) => one.localeCompare(other, "en", { numeric: true }))
      .map((name) => {
        const [defaultChecked, onchange] = [!this.hidden.has(name), () => this.#toggle(name)];
        const box = h("input", { type: "checkbox", name, value: name, defaultChecked, onchange });
        return h("label", { title: name.slice(5) }, box, labelOf(name), sizeOf(name));
      });
    update(this.#files, ...rows);
  }

  /** @param {boolean} isOpen */
  #open(isOpen) {
    [this.#menu.hidden, this.#opener.ariaExpanded] = [!isOpen, String(isOpen)];
    if (isOpen) this.#field.focus();
  }

  /** @param {string} name */
  #toggle(name) {
    if (!this.hidden.delete(name)) this.hidden.add(name);
    this.#apply();
  }

  /** @param {string[]} hiddenFiles */
  #choose(hiddenFiles) {
    this.hidden = new Set([...[...this.hidden].filter((name) => !isFile(name)), ...hiddenFiles]);
    this.#apply();
  }

  /** Hiding the last stream that is shown brings them all back instead. */
  #apply() {
    if (this.#names.every((name) => this.hidden.has(name))) this.hidden.clear();
    this.onChange();
  }
}

/** @param {string} stream */
function isFile(stream) {
  return stream.startsWith("file:");
}
