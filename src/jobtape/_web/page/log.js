/**
 * The log pane. It holds a thousand rows or so, however long the tape is and however long it is followed.
 * When output outruns it, it leaps to the end. Nothing is lost by that: scrolling back reads the tape again.
 */

import { get, Latest, repeat, unlessAborted } from "./api.js";
import { h, update } from "./dom.js";
import { labelsOf } from "./streams.js";
import { RowWindow } from "./window.js";

/** @import { Page, Place, Query, Tape } from "./types.js" */

const PAGE_LINES = 200;
const MOST_PAGE_LINES = 5000;
const ROWS_BEYOND_VIEW = 400;
const MARGIN_PIXELS = 1200;
const FOCUS_SHARE = 0.4;
const ANCHOR_ROWS = 30;
const BUSY_MS = 150;
const IDLE_MS = 700;

export class Log {
  /** @type {RowWindow | null} */
  window = null;
  /** @type {(Place & {end?: number}) | null} The line that a link or a search chose. */
  focus = null;
  /** @type {Place | null} */
  evidence = null;
  /** @type {Query} What to highlight. */
  search = {};
  /** @type {number[]} */
  sizes = [];
  /** Whether the view is held at the end. */
  isPinned = false;
  #below = h("div", "end");
  element = h("div", { className: "log", tabIndex: 0, role: "region", ariaLabel: "Log" });
  #isReading = true;
  #scrolledTo = 0;
  #knownState = "";
  #drawnUpTo = "";

  /** @param {Tape} tape @param {string[]} streams @param {AbortSignal} signal @param {() => void} onChange */
  constructor(tape, streams, signal, onChange) {
    this.tape = tape;
    this.streams = streams;
    this.onChange = onChange;
    this.latest = new Latest(signal);
    this.element.onscroll = () => this.#onScroll();
    const observer = new ResizeObserver(() => this.reflow(() => {}));
    observer.observe(this.element);
    signal.addEventListener("abort", () => observer.disconnect());
    repeat(() => this.#keepUp(), signal);
  }

  get isLive() {
    return this.#knownState === "running";
  }

  /** @param {Tape} tape */
  setTape(tape) {
    this.tape = tape;
    if (this.window && tape.state === "running") this.#knownState = tape.state;
    this.sizes = this.streams.map((name, at) => Math.max(this.sizes[at] ?? 0, tape.streams[name]?.size ?? 0));
    this.reflow(() => {});
  }

  showStart() {
    return this.#show({ after: this.streams.map(() => 0).join() }, () => 0);
  }

  showEnd() {
    return this.#show({}, () => Infinity);
  }

  /** @param {Place & {end?: number}} place @param {boolean} isFocus Otherwise it only goes to the top of the view. */
  showPlace(place, isFocus = true) {
    if (isFocus) this.focus = place;
    const query = { in: place.stream, cursor: place.cursor };
    return this.#show(query, (window) => {
      const row = window.rowAt(place);
      return row && isFocus ? this.#reveal(row.boxAt(place)) : this.#topFor(row?.element, 0);
    });
  }

  /** @param {number} time_us */
  showTime(time_us) {
    return this.#show({ time_us }, (window) => {
      const row = window.rows.find(({ line }) => line.time_us >= time_us);
      if (row) this.focus = { stream: row.line.stream, cursor: row.line.start };
      return this.#topFor(row?.element, FOCUS_SHARE);
    });
  }

  /** @param {number} offset How many held bytes should lie above the view. */
  showOffset(offset) {
    return this.#show({ offset }, (window, { middle = [] }) => {
      const row = window.rows.find(({ line }) => line.start >= middle[window.streams.indexOf(line.stream)]);
      return this.#topFor(row?.element, 0);
    });
  }

  /** Reads the same part again, for other streams or another highlight. */
  reload() {
    const line = this.topRow()?.line;
    if (this.isPinned || !line) return this.showEnd();
    if (!this.streams.includes(line.stream)) return this.showTime(line.time_us);
    return this.showPlace({ stream: line.stream, cursor: line.start }, false);
  }

  topRow() {
    return this.window?.rows[this.#indexes().first];
  }

  /** The focus if it is in sight. */
  focusedRow() {
    const row = this.focus && this.window?.rowAt(this.focus);
    const [view, box] = [this.element.getBoundingClientRect(), row?.element.getBoundingClientRect()];
    return row && box && box.bottom > view.top && box.top < view.bottom ? row : undefined;
  }

  /** @param {boolean} isBackward A search goes on from the focus, or else takes in all that is in view. */
  searchStart(isBackward) {
    const [window, row, { first, last }] = [this.window, this.focusedRow(), this.#indexes()];
    if (!window) return null;
    if (!row || this.focus?.end === undefined)
      return isBackward && this.isPinned ? null : window.positionBefore(isBackward ? last + 1 : first);
    const { stream, cursor, end } = this.focus;
    return window
      .positionBefore(window.rows.indexOf(row))
      .with(this.streams.indexOf(stream), isBackward ? cursor : end);
  }

  /** @param {() => void} change Whatever it does to the rows, those in view stay where they are. */
  reflow(change) {
    this.#onScroll();
    // A row that is drawn over moves away, so the first one that stays is the anchor.
    const { first } = this.#indexes();
    const rows = [this.focusedRow(), ...(this.window?.rows.slice(first, first + ANCHOR_ROWS) ?? [])];
    const anchors = rows.flatMap((row) => (row ? [{ row, top: row.element.getBoundingClientRect().top }] : []));
    change();
    this.#decorate();
    const anchor = anchors.find(({ row }) => row.element.isConnected);
    const shift = anchor ? anchor.row.element.getBoundingClientRect().top - anchor.top : 0;
    if (this.isPinned || shift) this.#scrollTo(this.isPinned ? Infinity : this.element.scrollTop + shift);
    this.onChange();
  }

  /** @param {Query} where @param {(window: RowWindow, page: Page) => number} topOf @param {() => boolean} isStillWanted */
  async #show(where, topOf, isStillWanted = () => true) {
    const signal = this.latest.begin();
    const page = await this.#read(where, PAGE_LINES, signal);
    if (!page || !isStillWanted()) return;
    this.window = new RowWindow(this.tape.ref, this.streams, labelsOf(this.tape), page);
    this.#drawnUpTo = String(page.sizes);
    this.element.replaceChildren(this.window.element, this.#below);
    this.#decorate();
    const top = topOf(this.window, page);
    this.#decorate();
    this.#scrollTo(top);
    this.isPinned =
      top === Infinity ||
      (this.isLive && this.window.isAtEnd && this.element.scrollHeight <= this.element.clientHeight);
    this.onChange();
    await this.#fill();
  }

  /** Reads on in either direction, until there is a margin around the view. */
  async #fill() {
    for (let limit = PAGE_LINES; !this.#isReading && this.window; ) {
      const window = this.window;
      const isUp = !window.isAtStart && this.element.scrollTop < MARGIN_PIXELS;
      if (!isUp && (window.isAtEnd || this.#pixelsBelow() > MARGIN_PIXELS)) return;
      const page = await this.#read(
        isUp ? { before: window.start.join() } : { after: window.end.join() },
        limit,
        this.latest.signal,
      );
      if (!page) return;
      this.#add(window, page, isUp);
      if (page.start.join() === page.end.join()) return;
      // Bars that are redrawn by moving the cursor leave few rows for many lines.
      limit = page.lines.length < PAGE_LINES / 4 ? Math.min(4 * limit, MOST_PAGE_LINES) : PAGE_LINES;
    }
  }

  /** @returns {Promise<number>} The milliseconds until it is worth asking again. */
  async #keepUp() {
    const window = this.window;
    const isAway = !this.isPinned && (!window?.isAtEnd || this.#pixelsBelow() > MARGIN_PIXELS);
    if (!window || !this.isLive || this.#isReading || isAway) return BUSY_MS;
    const page = await this.#read({ after: window.end.join() }, PAGE_LINES, this.latest.signal);
    if (!page) return BUSY_MS;
    const hasGrown = String(window.end) !== String(page.end) || this.#drawnUpTo !== String(page.sizes);
    this.#drawnUpTo = String(page.sizes);
    const isPinned = () => this.isPinned;
    if (isPinned() && !page.at_end) await this.#show({}, () => Infinity, isPinned);
    else if (hasGrown || !this.isLive) this.#add(window, page, false);
    await this.#fill();
    return hasGrown ? BUSY_MS : IDLE_MS;
  }

  /** @param {RowWindow} window @param {Page} page @param {boolean} isUp */
  #add(window, page, isUp) {
    this.reflow(() => {
      const { first, last } = this.#indexes();
      if (isUp) window.prepend(page, this.isPinned ? Infinity : last + ROWS_BEYOND_VIEW);
      else window.append(page, first - ROWS_BEYOND_VIEW);
    });
  }

  /** @param {Query} where @param {number} limit @param {AbortSignal} signal @returns {Promise<Page | undefined>} */
  async #read(where, limit, signal) {
    this.#isReading = true;
    const query = { ref: this.tape.ref, stream: this.streams, ...this.search, ...where, limit };
    const page = await get("lines", query, signal).catch(unlessAborted);
    if (signal.aborted) return;
    [this.#isReading, this.sizes, this.#knownState] = [false, page.sizes, page.state];
    return page;
  }

  #decorate() {
    const window = this.window;
    if (!window) return;
    window.placeMarks(this.tape);
    for (const [name, place] of Object.entries({ focus: this.focus, evidence: this.evidence })) {
      this.element.querySelector(`.${name}`)?.classList.remove(name);
      if (place) window.rowAt(place)?.element.classList.add(name);
    }
    const isEmpty = window.isAtStart && !window.rows.length;
    this.#below.classList.toggle("nothing", isEmpty);
    update(this.#below, window.isAtEnd && farewell(this.tape, this.isLive, isEmpty));
  }

  /** Only the reader's own scrolling pins or unpins. */
  #onScroll() {
    if (Math.abs(this.element.scrollTop - this.#scrolledTo) < 1) return;
    this.#scrolledTo = this.element.scrollTop;
    this.isPinned = Boolean(this.window?.isAtEnd) && this.#pixelsBelow() < 2;
    this.onChange();
    queueMicrotask(() => this.#fill());
  }

  /** @param {number} top */
  #scrollTo(top) {
    this.element.scrollTop = Math.min(top, this.element.scrollHeight);
    this.#scrolledTo = this.element.scrollTop;
  }

  /** @param {HTMLElement | undefined} row @param {number} share How far down the view it should be. */
  #topFor(row, share) {
    return row ? row.offsetTop - this.element.clientHeight * share : Infinity;
  }

  /** Scrolls across to a box if need be. @param {DOMRect} box @returns {number} How far down to scroll for it. */
  #reveal(box) {
    const pane = this.element;
    const view = pane.getBoundingClientRect();
    const left = pane.scrollLeft + box.left - view.left;
    const isFarRight = left > pane.clientWidth * (1 - FOCUS_SHARE);
    pane.scrollLeft = isFarRight ? left - pane.clientWidth * FOCUS_SHARE : 0;
    return pane.scrollTop + box.top - view.top - pane.clientHeight * FOCUS_SHARE;
  }

  #pixelsBelow() {
    return this.element.scrollHeight - this.element.scrollTop - this.element.clientHeight;
  }

  #indexes() {
    const { top, bottom } = this.element.getBoundingClientRect();
    return { first: this.window?.indexAt(top + 1) ?? 0, last: this.window?.indexAt(bottom) ?? 0 };
  }
}

/** @param {Tape} tape @param {boolean} isLive @param {boolean} isEmpty */
function farewell({ state, ending, message, complete }, isLive, isEmpty) {
  if (isLive || state === "running") return isEmpty ? "No output yet" : "Waiting for more…";
  const doubt = !complete && "the end of its output may be missing";
  const facts = [state, ending, message?.split("\n").findLast(Boolean), doubt].filter(Boolean).join(" · ");
  return `${isEmpty ? "No output" : "End of log"} · ${facts}`;
}
