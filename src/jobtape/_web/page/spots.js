/** Tasks and attempts as spots on a canvas, since a page cannot hold 100,000 elements. */

import { h } from "./dom.js";
import { duration } from "./format.js";
import { badge, linkTo } from "./widgets.js";

/** @import { Overview } from "./types.js" */

/**
 * @typedef {object} Spot
 * @property {string} job
 * @property {string} task
 * @property {string} state
 * @property {number} attempt 0 if there has been none.
 * @property {string} host
 * @property {number} start In milliseconds from the job's start.
 * @property {number | null} end
 * @property {string} [reading] What a plot shows of it.
 */

/** @param {string} job @param {Overview} overview */
export function spotsOf(job, { states, hosts, tasks: named, attempts: tried }) {
  /** @type {Spot[]} */
  const attempts = [];
  const tasks = named.name.map((task, index) => {
    for (let attempt = 1; attempt <= named.attempts[index]; attempt++) {
      const at = attempts.length;
      const [state, host] = [states[tried.state[at]] ?? "lost", hosts[tried.host[at]]];
      attempts.push({ job, task, state, attempt, host, start: tried.start_ms[at], end: tried.end_ms[at] });
    }
    const state = states[named.state[index]] ?? "lost";
    if (!named.attempts[index]) return { job, task, state, attempt: 0, host: "", start: 0, end: null };
    const newest = attempts[attempts.length - 1];
    return newest.state === state ? newest : { ...newest, state };
  });
  return { tasks, attempts, hasFailures: attempts.some(hasFailed) };
}

/** @param {Spot} spot */
export function hasFailed({ state }) {
  return state === "failed" || state === "lost";
}

/** @returns {(name: string) => string} The present theme's colours, which a canvas cannot look up for itself. */
export function palette() {
  const style = getComputedStyle(document.documentElement);
  const known = new Map();
  return (name) => known.get(name) ?? known.set(name, style.getPropertyValue(`--${name}`)).get(name);
}

/**
 * A canvas that tells of the spot under the pointer, and opens it on a click.
 * @param {number} width
 * @param {number} height
 * @param {string} label
 * @param {(x: number, y: number) => Spot | undefined} spotAt
 */
export function canvasOf(width, height, label, spotAt) {
  const scale = devicePixelRatio;
  const canvas = h("canvas", { width: width * scale, height: height * scale, role: "img", ariaLabel: label });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.scale(scale, scale);
  canvas.onpointerleave = () => tip.remove();
  canvas.onpointermove = (event) => {
    const spot = spotAt(event.offsetX, event.offsetY);
    canvas.style.cursor = spot?.attempt ? "pointer" : "";
    if (spot) tell(spot, event);
    else tip.remove();
  };
  canvas.onclick = (event) => {
    const spot = spotAt(event.offsetX, event.offsetY);
    if (!spot?.attempt) return;
    const href = linkTo({ tape: `${spot.job}/${spot.task}@${spot.attempt}` });
    if (event.ctrlKey || event.metaKey) open(href);
    else location.assign(href);
  };
  return { canvas, pen };
}

const tip = h("div", "tip");

/** @param {Spot} spot @param {PointerEvent} event */
function tell({ task, state, attempt, host, start, end, reading }, event) {
  const facts = [reading, attempt && `attempt ${attempt}`, host && `on ${host}`, end !== null && duration(end - start)];
  tip.replaceChildren(h("b", {}, task), badge(state), h("div", "muted", facts.filter(Boolean).join(" · ")));
  document.querySelector("main")?.append(tip);
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 24))}px`;
  tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight)}px`;
}
