/** What a job's tasks used: a bar for each, from the least to the most, against what was asked for. */

import { get, pause, serially } from "./api.js";
import { h, redrawOnChange, update } from "./dom.js";
import { countOf, duration, size } from "./format.js";
import { canvasOf, hasFailed, palette } from "./spots.js";
import { button } from "./widgets.js";

/** @import { Spot } from "./spots.js" */
/** @import { Figure, Usage } from "./types.js" */
/** @typedef {{name: string, figure: Figure, spell: (value: number) => string, asked: number | null}} Plot */

const HEIGHT = 84;
const REFRESH_MS = 5000;
const TASKS_READ_UNASKED = 5000;

export class UsageCard {
  #header = h("header");
  #plots = h("div", "plots");
  #notes = h("div");
  element = h("section", { className: "card usage", hidden: true }, this.#header, this.#plots, this.#notes);
  /** @type {Spot[]} */
  #tasks = [];
  /** @type {Usage | null} */
  #usage = null;
  #isWanted = false;
  #read;

  /** @param {string} job @param {AbortSignal} signal */
  constructor(job, signal) {
    this.#read = serially(async () => {
      this.#usage = await get("usage", { job }, signal);
      this.#draw();
      await pause(REFRESH_MS, signal);
    });
    redrawOnChange(this.element, () => this.#draw(), signal);
  }

  /** Every tape has to be read, so a large job waits to be asked. @param {Spot[]} tasks */
  refresh(tasks) {
    this.#tasks = tasks;
    if (this.#isWanted || tasks.length <= TASKS_READ_UNASKED) return this.#read();
    const ask = () => {
      this.#isWanted = true;
      update(this.#header, h("h2", {}, "Use"), h("span", "muted", "Reading…"));
      this.#read();
    };
    update(this.#header, h("h2", {}, "Use"), button(`Read all ${countOf(tasks.length, "task")}`, "", ask));
    this.element.hidden = false;
  }

  #draw() {
    const usage = this.#usage;
    if (!usage) return;
    this.element.hidden = !usage.tasks;
    const advice = usage.options && h("span", "muted", "Next time: ", h("code", {}, usage.options));
    update(this.#header, h("h2", {}, "Use"), advice);
    update(this.#notes, ...usage.notes.map((note) => h("p", "note", note)));
    const plots = plotsOf(usage).filter(({ figure }) => usage[figure].max !== null);
    const holders = plots.map(() => h("div"));
    this.#plots.replaceChildren(...holders);
    const widths = holders.map((holder) => holder.clientWidth);
    const tasks = new Map(this.#tasks.map((spot) => [spot.task, spot]));
    for (const [at, plot] of plots.entries()) holders[at].append(...drawn(plot, usage, tasks, widths[at]));
  }
}

/** @param {Usage} usage @returns {Plot[]} */
function plotsOf({ asked }) {
  return [
    { name: "Memory", figure: "memory_bytes", spell: size, asked: asked.mem_bytes },
    { name: "Time", figure: "elapsed_s", spell: (seconds) => duration(seconds * 1000), asked: asked.time_s },
    { name: "Cores", figure: "cores", spell: (cores) => String(Number(cores.toFixed(2))), asked: asked.cpus },
    { name: "GPU use", figure: "gpu_percent", spell: (percent) => `${Math.round(percent)}%`, asked: null },
  ];
}

/** @param {Plot} plot @param {Usage} usage @param {Map<string, Spot>} tasks @param {number} width */
function drawn({ name, figure, spell, asked }, usage, tasks, width) {
  const [median, p95, peak] = [usage[figure].median, usage[figure].p95, usage[figure].max].map((one) => one ?? 0);
  const bars = usage.each.task
    .flatMap((task, at) => {
      const spot = tasks.get(task);
      return [usage.each[figure][at]].flat().flatMap((value) => (spot && value !== null ? [{ spot, value }] : []));
    })
    .sort((one, other) => one.value - other.value);
  // Where tasks share a column, a failure stands for them, or else the largest.
  const count = Math.min(bars.length, Math.floor(width / 2));
  const columns = Array.from({ length: count }, (_, at) => {
    const alike = bars.slice(Math.floor((at * bars.length) / count), Math.floor(((at + 1) * bars.length) / count));
    const last = alike[alike.length - 1];
    return at === count - 1 ? last : (alike.findLast(({ spot }) => hasFailed(spot)) ?? last);
  });
  const pitch = width / count;
  const spotAt = (/** @type {number} */ x) => {
    const bar = columns[Math.floor(x / pitch)];
    return bar && { ...bar.spot, reading: spell(bar.value) };
  };
  const figures = [`median ${spell(median)}`, `p95 ${spell(p95)}`];
  const { canvas, pen } = canvasOf(width, HEIGHT, `${name}: ${figures.join(", ")}, peak ${spell(peak)}`, spotAt);
  const top = figure === "gpu_percent" ? 100 : Math.max(peak, asked ?? 0) * (asked ? 1.2 : 1) || 1;
  const colour = palette();
  for (const [at, { spot, value }] of columns.entries()) {
    const [left, right] = [at, at + 1].map((edge) => Math.round(edge * pitch));
    pen.fillStyle = colour(`cell-${spot.state}`);
    pen.fillRect(left, HEIGHT, right - left - Number(pitch >= 4), -Math.max(1, (HEIGHT * value) / top));
  }
  if (asked) {
    const y = Math.round(HEIGHT * (1 - asked / top)) + 0.5;
    pen.fillStyle = pen.strokeStyle = colour("muted");
    pen.font = `10px ${getComputedStyle(document.body).fontFamily}`;
    pen.setLineDash([4, 3]);
    pen.stroke(new Path2D(`M0 ${y}H${width}`));
    pen.fillText(`asked for ${spell(asked)}`, 0, y - 4);
  }
  return [
    h("div", "pair", h("h2", {}, name), h("span", "muted", `peak ${spell(peak)}`)),
    canvas,
    h("div", "pair muted axis", ...figures.map((text) => h("span", {}, text))),
  ];
}
