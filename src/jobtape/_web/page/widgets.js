/** Parts that several views share. */

import { spell } from "./api.js";
import { h, update } from "./dom.js";
import { grouped } from "./format.js";

/** @import { Child } from "./dom.js" */
/** @import { Query } from "./types.js" */

export const STATES = ["running", "pending", "failed", "lost", "cancelled", "succeeded"];

const WORD_CHARS = 10;
const TYPING_MS = 150;
const TOAST_MS = 2500;

/** @param {Query} query */
export function linkTo(query) {
  return `#${spell(query)}`;
}

/** Keeps the address current, without a step in the history. @param {Query} query */
export function remember(query) {
  history.replaceState(null, "", linkTo(query));
}

/** @param {{text: string, href?: string}[]} crumbs The last is where we are. */
export function setTrail(...crumbs) {
  document.title = [...crumbs.map((crumb) => crumb.text).reverse(), "jobtape"].join(" · ");
  const links = crumbs.map(({ text, href }) => (href ? h("a", { href }, text) : h("h1", {}, text)));
  document.querySelector(".trail")?.replaceChildren(...links);
}

/** @param {string} state Each has a shape as well as a colour. */
export function badge(state) {
  return h("span", `badge ${classOf(state)}`, state);
}

/** @param {string} state */
export function classOf(state) {
  return STATES.includes(state) ? state : "pending";
}

/** @param {Record<string, number>} counts */
export function meter(counts) {
  const parts = [...STATES].sort((one, other) => rank(one) - rank(other)).filter((state) => counts[state]);
  const bars = parts.map((state) => {
    const bar = h("span", state);
    bar.style.flexGrow = String(counts[state]);
    return bar;
  });
  return h("span", { className: "meter", title: tally(counts) }, ...bars);
}

/** @param {Record<string, number>} counts */
export function tally(counts) {
  return STATES.filter((state) => counts[state])
    .map((state) => `${grouped(counts[state])} ${state}`)
    .join(", ");
}

/** @param {string} heading @param {Child[]} children */
export function notice(heading, ...children) {
  return h("div", "notice", h("h2", {}, heading), ...children);
}

/** @param {string} label @param {string} title @param {() => unknown} onclick @param {boolean} [isPressed] */
export function button(label, title, onclick, isPressed) {
  const ariaPressed = isPressed === undefined ? null : String(isPressed);
  return h("button", { type: "button", title, onclick, ariaPressed }, label);
}

/** @param {string} placeholder @param {string} value @param {() => void} onChange */
export function filterField(placeholder, value, onChange) {
  let timer = 0;
  const oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => field.isConnected && onChange(), TYPING_MS);
  };
  const field = h("input", { type: "search", placeholder, ariaLabel: placeholder, value, oninput, spellcheck: false });
  return field;
}

/**
 * @param {Set<string>} chosen Changed in place.
 * @param {() => void} onChange
 * @param {Record<string, number>} [counts] With these, only the states that occur are offered.
 */
export function stateFilters(chosen, onChange, counts) {
  return STATES.filter((state) => !counts || counts[state] || chosen.has(state)).map((state) => {
    const toggle = () => {
      if (!chosen.delete(state)) chosen.add(state);
      chip.ariaPressed = String(chosen.has(state));
      onChange();
    };
    const chip = button("", `Show only what is ${state}`, toggle, chosen.has(state));
    chip.name = state;
    update(chip, badge(state), counts && h("span", "muted", grouped(counts[state] ?? 0)));
    return chip;
  });
}

/**
 * Makes texts that are cut, if they must be, before the place where each differs from the one most like it.
 * @param {string[]} texts
 */
export function clipper(texts) {
  const sorted = [...new Set(texts)].sort();
  const shared = sorted.map((text, at) => {
    const next = sorted[at + 1] ?? "";
    let length = 0;
    while (length < text.length && text[length] === next[length]) length++;
    return length;
  });
  const alikeUpTo = new Map(sorted.map((text, at) => [text, Math.max(shared[at], shared[at - 1] ?? 0)]));
  return (/** @type {string} */ text) => {
    // The word that differs is kept whole, unless it is long.
    const alike = text.slice(0, alikeUpTo.get(text) ?? 0);
    const cut = Math.max(0, alike.length - WORD_CHARS) + alike.slice(-WORD_CHARS).search(/\w*$/);
    const parts = cut > WORD_CHARS ? [text.slice(0, cut), text.slice(cut)] : [text];
    return h("span", { className: "clipped", title: text }, ...parts.map((part) => h("span", {}, part)));
  };
}

/** @param {string} message */
export function toast(message) {
  document.querySelector(".toast")?.remove();
  const element = h("div", { className: "toast", role: "status" }, message);
  document.body.append(element);
  setTimeout(() => element.remove(), TOAST_MS);
}

/** A choice that this browser remembers. */
export class Preference {
  /** @param {string} name @param {string} usual */
  constructor(name, usual) {
    this.key = `jobtape-${name}`;
    this.value = quietly(() => localStorage.getItem(this.key)) ?? usual;
  }

  /** @param {string} value */
  set(value) {
    this.value = value;
    quietly(() => localStorage.setItem(this.key, value));
  }
}

/** @template T @param {() => T} use Storage may be switched off. */
function quietly(use) {
  try {
    return use();
  } catch {
    return null;
  }
}

/** @param {string} state What has ended comes first, as in a progress bar. */
function rank(state) {
  return ["succeeded", "failed", "lost", "cancelled", "running", "pending"].indexOf(state);
}
