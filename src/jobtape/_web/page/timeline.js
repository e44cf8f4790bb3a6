/** Attempts as bars in time, in a band for each host, with the job's marks. */

import { h } from "./dom.js";
import { clock, countOf, duration } from "./format.js";
import { canvasOf, hasFailed, palette } from "./spots.js";

/** @import { Spot } from "./spots.js" */
/** @import { WholeJob } from "./types.js" */

const MOST_HEIGHT = 320;
const LANE_HEIGHT = 16;
const LABEL_WIDTH = 96;
const AXIS_HEIGHT = 22;
const TICKS_S = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400];

/** @param {WholeJob} job @param {string[]} hosts @param {Spot[]} attempts @param {number} width */
export function timeline(job, hosts, attempts, width) {
  if (!attempts.length) return h("p", "muted", "No attempt has begun yet.");
  const origin = Date.parse(job.start_time);
  const now = Date.now() - origin;
  const marks = job.marks.map(({ name, time }) => ({ name, at: Date.parse(time) - origin }));
  const first = attempts.reduce((least, spot) => Math.min(least, spot.start), 0);
  const last = attempts.reduce((most, spot) => Math.max(most, spot.end ?? now, spot.start), first + 1);
  const xOf = (/** @type {number} */ time) =>
    LABEL_WIDTH + ((Math.min(time, last) - first) / (last - first)) * (width - LABEL_WIDTH - 2);

  const byHost = Map.groupBy(attempts, (spot) => spot.host);
  const bands = hosts.map((host) => ({ host, lanes: lanesOf(byHost.get(host) ?? []) }));
  const laneCount = bands.reduce((sum, band) => sum + band.lanes.length, 0);
  const spacing = bands.length <= 24 ? 6 : 0;
  const laneHeight = Math.min(LANE_HEIGHT, (MOST_HEIGHT - spacing * bands.length) / laneCount);
  const top = marks.length ? 20 : 0;
  const bottom = top + Math.ceil(laneHeight * laneCount) + spacing * bands.length;

  /** @type {{y: number, spots: Spot[]}[]} */
  const placed = [];
  const spotAt = (/** @type {number} */ x, /** @type {number} */ y) => {
    const near = placed
      .filter((lane) => lane.y <= y && y <= lane.y + Math.max(laneHeight, 2))
      .flatMap((lane) => lane.spots);
    const under = near.filter((spot) => xOf(spot.start) - 1 <= x && x <= xOf(spot.end ?? now) + 2);
    return under.find(hasFailed) ?? under[0];
  };
  const label = [countOf(attempts.length, "attempt"), ...marks.map((mark) => `mark ${mark.name}`)].join(", ");
  const { canvas, pen } = canvasOf(width, bottom + AXIS_HEIGHT, label, spotAt);
  const colour = palette();
  pen.font = `11px ${getComputedStyle(document.body).fontFamily}`;
  pen.textBaseline = "middle";

  const stepS = TICKS_S.find((seconds) => xOf(first + seconds * 1000) - xOf(first) >= 90);
  const step = stepS ? stepS * 1000 : Math.ceil((last - first) / 864e6) * 864e5;
  for (let time = 0; time <= last; time += step) {
    pen.fillStyle = colour("line");
    pen.fillRect(Math.round(xOf(time)), top, 1, bottom - top + 4);
    pen.fillStyle = colour("muted");
    if (xOf(time) < width - 48)
      pen.fillText(time ? `+${duration(time).replace(/00[smh]$/, "")}` : clock(origin), xOf(time), bottom + 14);
  }

  let [y, namedDownTo] = [top, 0];
  for (const { host, lanes } of bands) {
    const height = lanes.length * laneHeight;
    // Where there is no room for every name, those of the hosts that mostly fail come first.
    const own = lanes.flat();
    const isBad = 2 * own.filter(hasFailed).length > own.length;
    if (height + spacing >= 11 || (isBad && y + height / 2 >= namedDownTo)) {
      pen.fillStyle = colour(isBad ? "failed" : "text");
      pen.fillText(shortened(pen, host, LABEL_WIDTH - 10), 0, y + height / 2);
      namedDownTo = y + height / 2 + 11;
    }
    for (const [index, spots] of lanes.entries()) placed.push({ y: y + index * laneHeight, spots });
    y += height + spacing;
  }
  // Failures go on top, since bars may be thinner than a pixel.
  for (const wantsFailures of [false, true]) {
    for (const { y, spots } of placed) {
      let last = { x: Number.NEGATIVE_INFINITY, state: "" };
      for (const spot of spots.filter((one) => hasFailed(one) === wantsFailures)) {
        const [x, end] = [xOf(spot.start), xOf(spot.end ?? now)];
        if (spot.state === last.state && end < last.x + 0.5) continue; // The bar before has all but covered it.
        last = { x, state: spot.state };
        const length = end - x;
        const height = laneHeight >= 5 ? laneHeight - 2 : Math.max(1, laneHeight);
        pen.fillStyle = colour(`cell-${spot.state}`);
        pen.fillRect(x, y, Math.max(wantsFailures ? 2 : 1, length > 5 ? length - 1 : length), height);
      }
    }
  }

  let free = 0;
  pen.fillStyle = colour("accent");
  for (const { name, at } of marks) {
    const [x, length] = [Math.round(xOf(Math.max(first, at))), pen.measureText(name).width];
    const left = x + length + 6 > width ? x - length - 5 : x + 5;
    pen.fillRect(x, 0, 1.5, bottom);
    if (left < free) continue;
    pen.fillText(name, left, 7);
    free = left + length + 6;
  }
  return canvas;
}

/** @param {Spot[]} spots Those that overlap in time go in different lanes. */
function lanesOf(spots) {
  /** @type {Spot[][]} */
  const lanes = [];
  for (const spot of spots.toSorted((one, other) => one.start - other.start)) {
    const free = lanes.find((lane) => (lane[lane.length - 1].end ?? Infinity) <= spot.start);
    if (free) free.push(spot);
    else lanes.push([spot]);
  }
  return lanes;
}

/** @param {CanvasRenderingContext2D} pen @param {string} text @param {number} width */
function shortened(pen, text, width) {
  let short = text.replace(/^([^.]*[^.\d][^.]*)\..*/, "$1");
  while (short.length > 2 && pen.measureText(short).width > width) short = `…${short.slice(2)}`;
  return short;
}
