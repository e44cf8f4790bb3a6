/** What else a tape knows: plots of its memory, CPU and GPUs, its streams, and how it was run. */

import { urlOf } from "./api.js";
import { h, svg, update } from "./dom.js";
import { clock, countOf, duration, moment, quoted, size, valuesOf } from "./format.js";

/** @import { Tape } from "./types.js" */
/** @typedef {{time: number, value: number}} Point */

const WIDTH = 288;
const HEIGHT = 72;

/** @param {Tape} tape */
export function detailsOf(tape) {
  const { placement } = tape;
  const facts = {
    Command: h("code", {}, tape.command.map(quoted).join(" ")),
    Values: valuesOf(tape.values),
    Folder: h("code", {}, tape.cwd),
    Host: tape.host,
    Scheduler: placement && `${placement.scheduler} job ${placement.job_id}`,
    User: tape.user,
    Started: moment(tape.start_time),
    Ended: tape.end_time && moment(tape.end_time),
    "CPU time": tape.cpu_seconds !== null && duration(tape.cpu_seconds * 1000),
    "OOM kills": Boolean(tape.oom_kills) && h("span", "error", String(tape.oom_kills)),
  };
  const entries = Object.entries(facts).flatMap(([name, fact]) => (fact ? [h("dt", {}, name), h("dd", {}, fact)] : []));
  return [
    memoryPlot(tape),
    cpuPlot(tape),
    ...gpuPlots(tape),
    downloads(tape),
    h("section", {}, h("dl", {}, ...entries)),
  ];
}

/** @param {Tape} tape */
export function environmentOf({ environment }) {
  const lines = Object.entries(environment).map(([name, value]) => h("div", {}, h("b", {}, name), `=${value}`));
  return lines.length > 0 && h("details", {}, h("summary", {}, "Environment"), h("code", {}, ...lines));
}

/** @param {Tape} tape */
function downloads({ ref, streams }) {
  const rows = Object.entries(streams).map(([stream, { size: bytes, gaps }]) => {
    const held = gaps.reduce((left, gap) => left - (gap.end - gap.start), bytes);
    const amount = gaps.length ? `${size(held)} of ${size(bytes)}, ${countOf(gaps.length, "gap")}` : size(bytes);
    const link = h(
      "a",
      { href: urlOf("download", { ref, stream }), download: "", title: `Download ${stream}` },
      `↓ ${stream}`,
    );
    return h("div", "pair", link, h("span", "muted", amount));
  });
  return h("section", {}, h("h2", {}, "Download"), h("div", "downloads", ...rows));
}

/** @param {Tape} tape */
function memoryPlot({ samples, peak_memory, memory_limit }) {
  const points = samples.map(({ time, memory }) => ({ time: Date.parse(time), value: memory }));
  const summary = peak_memory ? `peak ${size(peak_memory)}${memory_limit ? ` of ${size(memory_limit)}` : ""}` : "";
  return plot("Memory", summary, points, size, memory_limit);
}

/** @param {Tape} tape */
function cpuPlot({ samples, start_time }) {
  const points = samples.map((sample, at) => {
    const before = samples[at - 1] ?? { time: start_time, cpu_seconds: 0 };
    const seconds = Math.max(1, Date.parse(sample.time) - Date.parse(before.time)) / 1000;
    return { time: Date.parse(sample.time), value: Math.max(0, sample.cpu_seconds - before.cpu_seconds) / seconds };
  });
  const cores = (/** @type {number} */ value) => `${value.toFixed(value < 10 ? 2 : 0)} cores`;
  return plot("CPU", points.length ? `peak ${cores(peakOf(points))}` : "", points, cores, null);
}

/** @param {Tape} tape */
function gpuPlots({ samples, gpus }) {
  if (!gpus.length) return [];
  const percent = (/** @type {number} */ value) => `${Math.round(value)}%`;
  const uses = gpus.map(({ index, name, mean_percent, faults }, at) => {
    const known = samples.filter((sample) => typeof sample.gpu_percents[at] === "number");
    const points = known.map(({ time, gpu_percents }) => ({ time: Date.parse(time), value: gpu_percents[at] ?? 0 }));
    const summary = mean_percent === null ? "" : `mean ${percent(mean_percent)}`;
    const section = plot(`GPU ${index}`, summary, points, percent, null, 100);
    section.querySelector("h2")?.append(h("span", "muted model", name));
    section.append(...faults.map(({ xid, time }) => h("p", "error", `Xid ${xid} at ${clock(time)}`)));
    return section;
  });
  const points = samples.map(({ time, gpu_memory_bytes }) => ({ time: Date.parse(time), value: gpu_memory_bytes }));
  const total = gpus.reduce((sum, gpu) => sum + (gpu.memory_bytes ?? 0), 0) || null;
  const summary = `peak ${size(peakOf(points))}${total ? ` of ${size(total)}` : ""}`;
  return [...uses, plot("GPU memory", summary, points, size, total)];
}

/**
 * @param {string} name
 * @param {string} summary
 * @param {Point[]} points
 * @param {(value: number) => string} spell
 * @param {number | null} limit
 * @param {number} [top] The value at the top, if the scale is fixed.
 */
function plot(name, summary, points, spell, limit, top) {
  const reading = h("span", "muted", summary);
  const heading = h("div", "pair", h("h2", {}, name), reading);
  if (points.length < 2) return h("section", {}, heading, h("p", "muted", "Too few samples to plot."));
  const [first, last] = [points[0].time, points[points.length - 1].time];
  const most = top ?? (Math.max(peakOf(points), limit ?? 0) * 1.2 || 1);
  const xOf = (/** @type {number} */ time) => (((time - first) / (last - first || 1)) * WIDTH).toFixed(1);
  const yOf = (/** @type {number} */ value) => (HEIGHT * (1 - value / most)).toFixed(1);
  const line = points.map(({ time, value }) => `${xOf(time)},${yOf(value)}`).join(" ");
  const cursor = svg("path", { class: "cursor" });
  const chart = svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${name}: ${summary}` },
    svg("polygon", { points: `0,${HEIGHT} ${line} ${WIDTH},${HEIGHT}` }),
    svg("polyline", { points: line }),
    limit !== null && svg("path", { class: "limit", d: `M0 ${yOf(limit)}H${WIDTH}` }),
    limit !== null && svg("text", { x: 2, y: Number(yOf(limit)) - 3 }, `limit ${spell(limit)}`),
    cursor,
  );
  chart.onpointermove = (event) => {
    const time = first + (event.offsetX / chart.clientWidth) * (last - first);
    const near = points.reduce((one, other) => (Math.abs(other.time - time) < Math.abs(one.time - time) ? other : one));
    cursor.setAttribute("d", `M${xOf(near.time)} 0V${HEIGHT}`);
    update(reading, `${spell(near.value)} at ${clock(near.time)}`);
  };
  chart.onpointerleave = () => {
    cursor.removeAttribute("d");
    update(reading, summary);
  };
  return h(
    "section",
    "plot",
    heading,
    chart,
    h("div", "pair muted axis", h("span", {}, clock(first)), h("span", {}, clock(last))),
  );
}

/** @param {Point[]} points */
function peakOf(points) {
  return points.reduce((most, point) => Math.max(most, point.value), 0);
}
