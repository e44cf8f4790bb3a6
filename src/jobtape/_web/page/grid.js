/** A cell for each task, or for each attempt by its host: a retry that succeeded elsewhere must not hide a bad node. */

import { h } from "./dom.js";
import { countOf, grouped } from "./format.js";
import { canvasOf, hasFailed, palette } from "./spots.js";
import { button, clipper } from "./widgets.js";

/** @import { Spot } from "./spots.js" */
/** @import { Host } from "./types.js" */

const AREA_HEIGHT = 260;
const LARGEST_PITCH = 20;
const LABEL_WIDTH = 250;
const HOSTS_SHOWN = 12;

/** @param {Spot[]} tasks @param {number} width */
export function gridOfTasks(tasks, width) {
  const pitch = pitchFor(tasks.length, width, AREA_HEIGHT);
  const hasRetries = pitch >= 8 && tasks.some((task) => task.attempt > 1 && !hasFailed(task));
  return h(
    "div",
    {},
    cells(tasks, width, pitch, true),
    hasRetries && h("p", "muted legend", "A dot marks a task that was tried more than once."),
  );
}

/**
 * @param {{tasks: Spot[], attempts: Spot[]}} spots
 * @param {number} width
 * @param {{verdicts: Host[], onHost: (host: string) => void, onAll: (() => void) | null}} options
 */
export function gridByHost({ tasks, attempts }, width, { verdicts, onHost, onAll }) {
  const groups = [...Map.groupBy(attempts, (spot) => spot.host)].map(([host, spots]) => ({
    host,
    spots: spots.sort((one, other) => one.start - other.start),
    failed: spots.filter(hasFailed).length,
  }));
  // One failure in one attempt is less telling than ninety in a hundred.
  const badness = (/** @type {(typeof groups)[0]} */ group) => group.failed / (group.spots.length + 2);
  groups.sort(
    (one, other) => badness(other) - badness(one) || one.host.localeCompare(other.host, "en", { numeric: true }),
  );
  const shown = onAll ? groups.slice(0, HOSTS_SHOWN) : groups;
  const waiting = tasks.filter((task) => !task.attempt);
  const room = Math.max(100, width - LABEL_WIDTH);
  const most = shown.reduce((most, group) => Math.max(most, group.spots.length), 1);
  const usual = shown.reduce((sum, group) => sum + group.spots.length, 0) / shown.length || 1;
  const inOneRow = Math.min(LARGEST_PITCH, Math.floor(room / most));
  const pitch = inOneRow >= 10 ? inOneRow : pitchFor(usual, room, Math.max(LARGEST_PITCH, AREA_HEIGHT / shown.length));
  const clip = clipper(groups.map(({ host }) => host));
  const rows = shown.map(({ host, spots, failed }) => {
    const verdict = verdicts.find((one) => one.host === host && one.excluded);
    const name = button("", `List what ran on ${host}, failures first`, () => onHost(host));
    name.append(clip(host || "no host"));
    const score = failed
      ? h("span", "error", `${grouped(failed)} of ${grouped(spots.length)} failed`)
      : h("span", "muted", countOf(spots.length, "attempt"));
    const tag = verdict && h("span", { className: "tag failed", title: verdict.reason ?? "" }, "excluded");
    return h("div", "host", h("div", "label", name, tag, score), cells(spots, room, pitch, false));
  });
  const untried = h(
    "div",
    "label",
    h("span", "muted", "not started"),
    h("span", "muted", countOf(waiting.length, "task")),
  );
  return h(
    "div",
    {},
    ...rows,
    waiting.length > 0 &&
      h(
        "div",
        "host",
        untried,
        cells(waiting, room, Math.min(pitch, pitchFor(waiting.length, room, AREA_HEIGHT / 2)), false),
      ),
    onAll && shown.length < groups.length && button(`Show all ${countOf(groups.length, "host")}`, "", onAll),
  );
}

/** @param {number} count @param {number} width @param {number} height */
function pitchFor(count, width, height) {
  return Math.max(2, Math.min(LARGEST_PITCH, Math.floor(Math.sqrt((width * height) / count))));
}

/** @param {Spot[]} spots @param {number} width @param {number} pitch @param {boolean} marksRetries */
function cells(spots, width, pitch, marksRetries) {
  const columns = Math.max(1, Math.floor(width / pitch));
  const spotAt = (/** @type {number} */ x, /** @type {number} */ y) =>
    spots[Math.floor(y / pitch) * columns + Math.floor(x / pitch)];
  const label = `${grouped(spots.filter(hasFailed).length)} of ${grouped(spots.length)} failed`;
  const { canvas, pen } = canvasOf(columns * pitch, Math.ceil(spots.length / columns) * pitch, label, spotAt);
  const colour = palette();
  const side = pitch - (pitch >= 12 ? 3 : pitch >= 4 ? 1 : 0);
  let drawn = 0;
  for (const [index, spot] of spots.entries()) {
    // Cells that touch are drawn together, for as long as their state and their row stay the same.
    if (side === pitch && (index + 1) % columns && spots[index + 1]?.state === spot.state) continue;
    const before = (index - drawn) * pitch;
    drawn = index + 1;
    const [x, y] = [(index % columns) * pitch, Math.floor(index / columns) * pitch];
    pen.fillStyle = colour(`cell-${spot.state}`);
    if (pitch < 8) {
      pen.fillRect(x - before, y, before + side, side);
      continue;
    }
    pen.beginPath();
    pen.roundRect(x, y, side, side, side / 5);
    pen.fill();
    pen.fillStyle = pen.strokeStyle = colour("surface");
    pen.beginPath();
    if (hasFailed(spot)) {
      // A cross, for those who cannot tell red from green.
      const [near, far] = [side * 0.3, side * 0.7];
      pen.lineWidth = side / 10;
      pen.stroke(
        new Path2D(`M${x + near} ${y + near}L${x + far} ${y + far}M${x + far} ${y + near}L${x + near} ${y + far}`),
      );
    } else if (marksRetries && spot.attempt > 1) {
      pen.arc(x + side / 2, y + side / 2, side / 6, 0, 2 * Math.PI);
      pen.fill();
    }
  }
  return canvas;
}
