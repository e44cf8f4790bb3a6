/**
 * The rows that the page holds: a run of the tape between two positions, which slides as the reader moves.
 * They are worked out from the pages that it holds, so a bar moves on when a page draws over it, and comes back when
 * that page is dropped. Each stream keeps the order of its own screen, and the streams are merged by time.
 */

import { h } from "./dom.js";
import { moment } from "./format.js";
import { Row } from "./rows.js";

/** @import { Line, Page, Place, Tape } from "./types.js" */

/**
 * What some pages leave on the screen. `row` counts from where the stream's cursor was at `start`.
 * @typedef {{line: Line, row: number}} Entry
 * @typedef {{start: number[], end: number[], moves: number[], entries: Entry[]}} Sheet
 */

const SHEET_ROWS = 200;

export class RowWindow {
  /** @type {Row[]} */
  rows = [];
  element = h("div", "rows");
  isAtEnd = false;
  /** @type {Sheet[]} Pages that leave few rows are joined, so hours of a progress bar take no room. */
  #sheets = [];
  /** @type {Entry[]} Rows of lines that have not ended. Each page replaces them. */
  #open = [];
  /** @type {(number | null)[]} Where those lines left the cursor. From there down, a stream is still being drawn. */
  #openRows = [];

  /** @param {string} ref @param {string[]} streams @param {(stream: string) => string} labelOf @param {Page} page */
  constructor(ref, streams, labelOf, page) {
    this.ref = ref;
    this.streams = streams;
    this.labelOf = labelOf;
    this.append(page);
  }

  get start() {
    return this.#sheets[0].start;
  }

  get end() {
    return this.#sheets[this.#sheets.length - 1].end;
  }

  get isAtStart() {
    return this.start.every((cursor) => cursor === 0);
  }

  /** @param {Page} page @param {number} [keptFrom] Rows before this index may be dropped. */
  append(page, keptFrom = 0) {
    const needed = this.#isShownIn(this.rows.slice(Math.max(0, keptFrom)));
    while (keptFrom > 0 && this.#sheets.length > 1 && !needed(this.#sheets[0])) this.#sheets.shift();
    this.#sheets.push(...this.#joinedIfSmall(this.#sheets.pop(), sheetOf(page)));
    this.#open = page.open.map((line) => ({ line, row: line.row - page.moves[this.streams.indexOf(line.stream)] }));
    this.#openRows = page.open_rows.map((row, at) => (row === null ? null : row - page.moves[at]));
    this.isAtEnd = page.at_end;
    this.#draw();
  }

  /** @param {Page} page @param {number} keptUpTo Rows from this index on may be dropped. */
  prepend(page, keptUpTo) {
    const needed = this.#isShownIn(this.rows.slice(0, keptUpTo));
    while (keptUpTo < this.rows.length && this.#sheets.length > 1 && !needed(this.#sheets[this.#sheets.length - 1])) {
      this.#sheets.pop();
      [this.#open, this.#openRows, this.isAtEnd] = [[], [], false];
    }
    this.#sheets.unshift(...this.#joinedIfSmall(sheetOf(page), this.#sheets.shift()));
    this.#draw();
  }

  /** @param {number} index Where each stream stands just before a row. */
  positionBefore(index) {
    const later = this.rows.slice(index).map((row) => row.line);
    return this.streams.map((stream, at) =>
      later.reduce((least, line) => (line.stream === stream ? Math.min(least, line.start) : least), this.end[at]),
    );
  }

  /** @param {number} y In the viewport. @returns The index of the first row that reaches below it. */
  indexAt(y) {
    let [low, high] = [0, this.rows.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.rows[middle].element.getBoundingClientRect().bottom > y) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  /** @param {Place} place A line that was drawn over has no row, and then the one that replaced it will do. */
  rowAt({ stream, cursor }) {
    const at = this.streams.indexOf(stream);
    const isHeld = at >= 0 && cursor >= this.start[at] && (cursor < this.end[at] || this.isAtEnd);
    const own = isHeld ? this.rows.filter((row) => row.line.stream === stream) : [];
    const end = Math.min(...own.map(({ line }) => line.end).filter((end) => cursor < end));
    // One line may have drawn several rows.
    const drawn = own.filter(({ line }) => line.end === end);
    return drawn.find(({ line }) => line.spans?.some((span) => span.match)) ?? drawn[0] ?? own.at(-1);
  }

  /** @param {Tape} tape Puts each of its marks between the rows that it came between. */
  placeMarks({ marks, ready_time, ready_cursors, start_time, end_time }) {
    this.#removeMarks();
    const [from, until] = [start_time, end_time ?? "9"];
    const moments = marks
      .filter(({ time }) => from <= time && time <= until)
      .map((mark) => ({
        ...mark,
        precedes: (/** @type {Row} */ row) => row.line.time_us >= microseconds(mark.time),
      }));
    if (ready_time && ready_cursors) {
      const precedes = (/** @type {Row} */ row) => row.line.start >= (ready_cursors[row.line.stream] ?? 0);
      moments.unshift({ name: "ready", time: ready_time, precedes });
    }
    for (const { name, time, precedes } of moments) {
      const next = this.rows.find(precedes);
      const divider = h("div", "mark", h("span", {}, h("b", {}, name), ` ${moment(time)}`));
      if (next && (next !== this.rows[0] || this.isAtStart)) next.element.before(divider);
      else if (!next && this.isAtEnd) this.element.append(divider);
    }
  }

  #draw() {
    const { end, streams } = this;
    const open = { start: end, end, moves: streams.map(() => 0), entries: this.#open };
    const { entries, moves } = joined(streams, [...this.#sheets, open]);
    const byStream = Map.groupBy(entries, ({ line }) => line.stream);
    const timed = streams.flatMap((stream, at) => {
      const own = (byStream.get(stream) ?? []).sort(
        (one, other) => one.row - other.row || Number(!one.line.gap) - Number(!other.line.gap),
      );
      // In a terminal, other output would go where a bar has been erased.
      while (own.at(-1)?.line.erased) own.pop();
      const firstOpen = moves[at] + (this.#openRows[at] ?? Infinity);
      let time = 0;
      return own.map(({ line, row }) => {
        time = Math.max(time, line.time_us);
        return { line, time, isOpen: row >= firstOpen && !line.gap };
      });
    });
    timed.sort((one, other) => Number(one.isOpen) - Number(other.isOpen) || one.time - other.time);
    this.#show(timed.map(({ line }) => line));
  }

  /** Rows that stay keep their elements, and with them the reader's selection. @param {Line[]} lines */
  #show(lines) {
    const [before, staying] = [new Map(this.rows.map((row) => [row.line, row])), new Set(lines)];
    for (const row of this.rows) if (!staying.has(row.line)) row.element.remove();
    this.#removeMarks();
    this.rows = lines.map((line) => before.get(line) ?? new Row(line, this.ref, this.labelOf(line.stream)));
    let next = this.element.firstElementChild;
    for (const { element } of this.rows) {
      if (element === next) next = next.nextElementSibling;
      else this.element.insertBefore(element, next);
    }
  }

  #removeMarks() {
    for (const mark of this.element.querySelectorAll(".mark")) mark.remove();
  }

  /** @param {Row[]} rows */
  #isShownIn(rows) {
    const lines = new Set(rows.map((row) => row.line));
    return (/** @type {Sheet} */ sheet) => sheet.entries.some(({ line }) => lines.has(line));
  }

  /** @param {(Sheet | undefined)[]} neighbours */
  #joinedIfSmall(...neighbours) {
    const sheets = neighbours.filter((sheet) => sheet !== undefined);
    const whole = joined(this.streams, sheets);
    return whole.entries.length <= Math.max(SHEET_ROWS, ...sheets.map(({ entries }) => entries.length))
      ? [whole]
      : sheets;
  }
}

/** @param {Page} page @returns {Sheet} */
function sheetOf({ start, end, moves, lines, redraws }) {
  return { start, end, moves, entries: [...redraws, ...lines].map((line) => ({ line, row: line.row })) };
}

/** @param {string[]} streams @param {Sheet[]} sheets Each follows the one before. @returns {Sheet} */
function joined(streams, sheets) {
  const moves = streams.map(() => 0);
  /** @type {Map<string | Line, Entry>} */
  const entries = new Map();
  for (const sheet of sheets) {
    for (const { line, row } of sheet.entries) {
      const at = streams.indexOf(line.stream);
      entries.set(line.gap ? line : `${at} ${moves[at] + row}`, { line, row: moves[at] + row });
    }
    for (const [at, move] of sheet.moves.entries()) moves[at] += move;
  }
  return { start: sheets[0].start, end: sheets[sheets.length - 1].end, moves, entries: [...entries.values()] };
}

/** @param {string} time As the server spells it, to the microsecond. */
export function microseconds(time) {
  return Date.parse(`${time.slice(0, 19)}Z`) * 1000 + Number(time.slice(20, 26));
}
