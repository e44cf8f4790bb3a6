/** A scroll bar for the whole tape. It measures the bytes that are held, so a large gap takes up no room. */

import { h, update } from "./dom.js";

/** @import { Log } from "./log.js" */
/** @import { Stream } from "./types.js" */

const LEAST_THUMB_PIXELS = 28;

export class Scrubber {
  #thumb = h("div", "thumb");
  #ticks = h("div");
  element = h("div", { className: "scrubber", ariaHidden: "true" }, this.#ticks, this.#thumb);
  /** @type {number | null} */
  #wanted = null;
  #isSeeking = false;
  #isDragging = false;

  /** @param {Log} log */
  constructor(log) {
    this.log = log;
    this.element.onpointerdown = (event) => this.#drag(event);
    this.element.addEventListener("wheel", (event) => log.element.scrollBy(0, event.deltaY), { passive: true });
  }

  /** @returns How far the view is from the start (0) to the end (1). */
  draw() {
    const { top, extent } = this.#view();
    const share = this.log.isPinned || extent >= 1 ? 1 : Math.min(1, top / (1 - extent));
    this.#thumb.hidden = extent >= 1;
    if (!this.#isDragging) {
      this.#thumb.style.height = `max(${LEAST_THUMB_PIXELS}px, ${100 * extent}%)`;
      this.#placeThumb(share);
    }
    const main = this.#main();
    const ticks = main.gaps.map((gap) => {
      const tick = h("div", "tick");
      tick.style.top = `${((100 * heldBefore(main, gap.start)) / (heldBefore(main, main.size) || 1)).toFixed(1)}%`;
      return tick;
    });
    update(this.#ticks, ...ticks);
    return share;
  }

  /** @param {number} share While one jump is on its way, only the last that is asked for waits. */
  async seek(share) {
    this.#wanted = share;
    while (this.#wanted !== null && !this.#isSeeking) {
      const wanted = this.#wanted;
      [this.#wanted, this.#isSeeking] = [null, true];
      await this.#go(wanted);
      this.#isSeeking = false;
    }
  }

  /** @param {number} share */
  #go(share) {
    const { log } = this;
    if (share <= 0 || share >= 1) return share <= 0 ? log.showStart() : log.showEnd();
    const { start, end, extent } = this.#view();
    const top = share * (1 - extent);
    if (start <= top && top + extent <= end)
      return log.element.scrollTo(0, ((top - start) / (end - start)) * log.element.scrollHeight);
    const total = this.#streams().reduce((sum, stream) => sum + heldBefore(stream, stream.size), 0);
    return log.showOffset(Math.floor(top * total));
  }

  /** @param {PointerEvent} down */
  #drag(down) {
    down.preventDefault();
    const [track, thumb] = [this.element.getBoundingClientRect(), this.#thumb.getBoundingClientRect()];
    const grip = down.target === this.#thumb ? down.clientY - thumb.top : thumb.height / 2;
    const move = (/** @type {PointerEvent} */ event) => {
      const share = Math.max(0, Math.min(1, (event.clientY - grip - track.top) / (track.height - thumb.height)));
      this.#placeThumb(share);
      this.seek(share);
    };
    this.#isDragging = true;
    this.element.setPointerCapture(down.pointerId);
    this.element.onpointermove = move;
    this.element.onlostpointercapture = () => {
      [this.#isDragging, this.element.onpointermove] = [false, null];
    };
    if (down.target !== this.#thumb) move(down);
  }

  /** @param {number} share */
  #placeThumb(share) {
    Object.assign(this.#thumb.style, { top: `${100 * share}%`, translate: `0 ${-100 * share}%` });
  }

  /** The rows that the page holds, and those in view, as shares of the tape. */
  #view() {
    const { window, element } = this.log;
    const streams = this.#streams();
    const held = (/** @type {number[]} */ position) =>
      streams.reduce((sum, stream, at) => sum + heldBefore(stream, position[at] ?? 0), 0);
    const total = held(this.log.sizes);
    if (!window || !total) return { start: 0, end: 1, top: 0, extent: 1 };
    const [start, end] = [
      held(window.start) / total,
      window.isAtEnd && !this.log.isLive ? 1 : held(window.end) / total,
    ];
    const perPixel = (end - start) / element.scrollHeight;
    return { start, end, top: start + element.scrollTop * perPixel, extent: element.clientHeight * perPixel + 1e-9 };
  }

  #streams() {
    const { streams, sizes, tape } = this.log;
    return streams.map((name, at) => ({ name, size: sizes[at] ?? 0, gaps: tape.streams[name]?.gaps ?? [] }));
  }

  /** The largest stream stands for all, in placing gaps. */
  #main() {
    return this.#streams().reduce((one, other) => (other.size > one.size ? other : one));
  }
}

/** @param {Stream} stream @param {number} cursor */
function heldBefore({ gaps }, cursor) {
  return gaps.reduce((held, gap) => held - Math.max(0, Math.min(cursor, gap.end) - gap.start), cursor);
}
