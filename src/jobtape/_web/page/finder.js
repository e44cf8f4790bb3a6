/** Searching the whole tape: stepping from match to match, as in less, and a list of them all. */

import { get, Latest, Refusal, repeat, unlessAborted } from "./api.js";
import { h, update } from "./dom.js";
import { clock, grouped } from "./format.js";
import { styled } from "./rows.js";
import { button, toast } from "./widgets.js";

/** @import { Log } from "./log.js" */
/** @import { Line } from "./types.js" */

const MATCHES_LISTED = 200;
const MOST_LISTED_UNASKED = 2000;
const RECOUNT_MS = 1000;

export class Finder {
  field = h("input", {
    type: "search",
    placeholder: "Search the whole log",
    ariaLabel: "Search the whole log",
    spellcheck: false,
  });
  #regex = button(".*", "Regular expression", () => this.#switchRegex(), false);
  #status = h("span", { className: "muted verdict", role: "status" });
  #list = h("div", "matches");
  #below = h("div", "below");
  panel = h(
    "aside",
    { className: "found", ariaLabel: "Matches" },
    h(
      "header",
      {},
      h("h2", {}, "Matching lines"),
      button("Close", "End the search (Esc)", () => this.clear()),
    ),
    this.#list,
    this.#below,
  );
  /** @type {Line[]} */
  #matches = [];
  #hasAll = false;
  /** @type {{settled: number[], bytes: number} | null} How far the list goes, once it has caught up. */
  #listedTo = null;
  #listedFor = "";

  /** @param {Log} log @param {AbortSignal} signal @param {(hasList: boolean) => void} onList */
  constructor(log, signal, onList) {
    this.log = log;
    this.onList = onList;
    this.stepping = new Latest(signal);
    this.listing = new Latest(signal);
    repeat(() => this.#keepUp(), signal);
    this.field.oninput = () => this.field.value || this.clear();
    this.field.onkeydown = (event) => {
      if (event.key !== "Enter") return;
      log.element.focus();
      this.step(event.shiftKey);
    };
    const [previous, next] = [
      button("↑", "Previous match (N)", () => this.step(true)),
      button("↓", "Next match (n)", () => this.step(false)),
    ];
    this.element = h(
      "div",
      { className: "finder", role: "search" },
      this.field,
      h("div", "segments", this.#regex, previous, next),
      this.#status,
    );
  }

  /** @param {boolean} isBackward It goes round at either end. */
  async step(isBackward) {
    if (!this.field.value) return this.field.focus();
    const signal = this.stepping.begin();
    const search = { q: this.field.value, regex: this.#regex.ariaPressed === "true" };
    const start = this.log.searchStart(isBackward);
    const first = async (/** @type {number[] | null} */ from) => {
      for await (const { matches } of this.#scan(search, from, isBackward, 1, signal, this.#status))
        if (matches.length) return matches[0];
    };
    try {
      const ahead = await first(start);
      const isWhole = !start || (!isBackward && !start.some(Boolean));
      const match = ahead ?? (isWhole ? undefined : await first(null));
      if (!match) return this.#fail("No match");
      if (!ahead && this.#listedFor) toast(`Went round to the ${isBackward ? "last" : "first"} match`);
      this.log.search = search;
      await this.#show(match);
      this.relist();
    } catch (error) {
      if (!(error instanceof Refusal && error.status === 400)) throw error;
      this.#fail(error.message);
    }
  }

  clear() {
    this.field.value = "";
    this.#fail("");
  }

  /** Begins the list again, if the pattern or the streams have changed. */
  relist() {
    const wanted = JSON.stringify([this.log.search, this.log.streams]);
    if (wanted === this.#listedFor || !this.log.search.q) return;
    [this.#listedFor, this.#matches, this.#hasAll] = [wanted, [], false];
    this.#list.replaceChildren();
    this.onList(true);
    this.#listFrom(null);
  }

  /** Lists the matches in new output. @returns {Promise<number>} The milliseconds until it is worth asking again. */
  async #keepUp() {
    const listed = this.#listedTo;
    if (!listed || listed.bytes >= sum(this.log.sizes)) return RECOUNT_MS;
    if (this.#matches.length < MOST_LISTED_UNASKED) await this.#listFrom(listed.settled, false).catch(unlessAborted);
    else {
      [this.#hasAll, this.#listedTo] = [false, null];
      this.#offerMore(listed.settled);
      this.#count(false);
    }
    return RECOUNT_MS;
  }

  /** @param {number[] | null} from @param {boolean} isAsked Otherwise the list stays put. @returns {Promise<void>} */
  async #listFrom(from, isAsked = true) {
    const most = isAsked ? this.#matches.length + MATCHES_LISTED : MOST_LISTED_UNASKED;
    const [bytes, signal] = [sum(this.log.sizes), this.listing.begin()];
    this.#listedTo = null;
    for await (const page of this.#scan(this.log.search, from, false, MATCHES_LISTED, signal, this.#below)) {
      // A line that had not ended is searched again.
      const known = new Set(this.#matches.map(({ stream, start }) => `${start} ${stream}`));
      const matches = page.matches.filter(({ stream, start }) => !known.has(`${start} ${stream}`));
      const { next, settled } = page;
      this.#matches.push(...matches);
      this.#list.append(...matches.map((match) => this.#entryFor(match)));
      [this.#hasAll, this.#listedTo] = [!next, next ? null : { settled, bytes }];
      this.#count(isAsked);
      if (!next || this.#matches.length >= most) return this.#offerMore(next);
    }
  }

  /** @param {number[] | null} next */
  #offerMore(next) {
    this.#below.replaceChildren(...(next ? [button("List more", "", () => this.#listFrom(next))] : []));
  }

  /**
   * @param {import("./types.js").Query} search
   * @param {number[] | null} from
   * @param {boolean} backward
   * @param {number} limit
   * @param {AbortSignal} signal
   * @param {HTMLElement} progress
   * @returns {AsyncGenerator<{matches: Line[], next: number[] | null, settled: number[]}>}
   */
  async *#scan(search, from, backward, limit, signal, progress) {
    const { tape, streams, sizes } = this.log;
    for (let next = from; ; ) {
      const page = await get(
        "search",
        { ref: tape.ref, stream: streams, ...search, from: next?.join(), backward, limit },
        signal,
      );
      yield page;
      next = page.next;
      if (!next) return;
      update(progress, `Searching, at ${Math.floor((100 * sum(next)) / sum(sizes))}% (Esc stops)`);
    }
  }

  /** @param {Line} match */
  #entryFor(match) {
    const text = h("span", "text", ...(match.spans ?? []).map(styled));
    return h(
      "button",
      { type: "button", onclick: () => this.#show(match) },
      h("span", "muted", clock(match.time_us / 1000)),
      text,
    );
  }

  /** @param {Line} match */
  async #show({ stream, start, end }) {
    await this.log.showPlace({ stream, cursor: start, end });
    this.#count();
  }

  #count(isToScroll = true) {
    const { focus } = this.log;
    const at = this.#matches.findIndex(({ stream, start }) => stream === focus?.stream && start === focus.cursor);
    const total = `${grouped(this.#matches.length)}${this.#hasAll ? "" : "+"}`;
    update(this.#status, this.#matches.length > 0 && (at < 0 ? `${total} matches` : `${at + 1} of ${total}`));
    this.#list.querySelector(".current")?.classList.remove("current");
    this.#list.children[at]?.classList.add("current");
    if (isToScroll) this.#list.children[at]?.scrollIntoView({ block: "nearest" });
  }

  /** @param {string} message */
  #fail(message) {
    this.stepping.begin();
    this.listing.begin();
    [this.#listedFor, this.#matches, this.#listedTo] = ["", [], null];
    this.onList(false);
    update(this.#status, message && h("span", "error", message));
    if (!this.log.search.q) return;
    this.log.search = {};
    this.log.reload();
  }

  #switchRegex() {
    this.#regex.ariaPressed = String(this.#regex.ariaPressed !== "true");
    this.step(false);
  }
}

/** @param {number[]} numbers */
function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}
