/** A line of a log, as elements. */

import { h } from "./dom.js";
import { clock, moment } from "./format.js";
import { linkTo } from "./widgets.js";

/** @import { Line, Place, Span, Switch } from "./types.js" */

/** @type {Switch[]} */
const SWITCHES = ["bold", "dim", "italic", "underline", "match"];

export class Row {
  #text = h("span", "text");

  /** @param {Line} line @param {string} ref @param {string} name What a watched file is called. */
  constructor(line, ref, name) {
    this.line = line;
    const { stream, start, time_us, gap } = line;
    const time = Math.floor(time_us / 1000);
    const title = `${stream}, byte ${start}\n${moment(time)}.${String(time % 1000).padStart(3, "0")}\nClick to copy a link`;
    const href = linkTo({ tape: ref, in: stream, at: start });
    this.link = h("a", { className: "time", href, title, tabIndex: -1 }, clock(time));
    const isFile = stream.startsWith("file:");
    const label = isFile && h("span", { className: "file", title: stream }, name);
    const kind = gap ? "gap" : isFile ? "watched" : stream === "stderr" ? "stderr" : "";
    this.element = h("div", `row ${kind}`, this.link, label, this.#text);
    this.#text.append(...(gap ? [`${stream}: ${gap}`] : (line.spans ?? []).map(styled)));
  }

  /** Where a place is on the screen, since a row may be larger than the view. @param {Place & {end?: number}} place */
  boxAt({ cursor, end }) {
    const match = end === undefined ? null : this.#text.querySelector(".match");
    if (match) return match.getClientRects()[0];
    // Bytes are not characters, but a long line has about the same mix of both throughout.
    const share = (cursor - this.line.start) / (this.line.end - this.line.start);
    let offset = Math.floor(share * (this.#text.textContent ?? "").length);
    const texts = document.createTreeWalker(this.#text, NodeFilter.SHOW_TEXT);
    for (let text = texts.nextNode(); share > 0 && text instanceof Text; text = texts.nextNode()) {
      if (offset < text.length) {
        const range = new Range();
        range.setStart(text, offset);
        range.setEnd(text, offset + 1);
        return range.getBoundingClientRect();
      }
      offset -= text.length;
    }
    return this.element.getBoundingClientRect();
  }
}

/** @param {Span} span */
export function styled(span) {
  if (Object.keys(span).length === 1) return span.text;
  const element = h("span", SWITCHES.filter((name) => span[name]).join(" "), span.text);
  if (span.match) return element;
  const [fg, bg] = [colourOf(span.fg), colourOf(span.bg)];
  if (span.inverse) {
    Object.assign(element.style, { color: bg ?? "var(--surface)", backgroundColor: fg ?? "var(--text)" });
  } else if (bg) {
    element.className += " on-colour";
    element.style.setProperty("--bg", bg);
  } else if (fg) {
    element.className += " coloured";
    element.style.setProperty("--fg", fg);
  }
  return element;
}

/** @param {number | string | undefined} colour */
function colourOf(colour) {
  return typeof colour === "number" ? `var(--ansi-${colour})` : colour;
}
