/** Where a job's processes were when they were last looked at. Those at one place are one group, the odd ones first. */

import { get, serially } from "./api.js";
import { h, update } from "./dom.js";
import { countOf, moment } from "./format.js";

/** @import { Frame, StackGroup, Stacks } from "./types.js" */

const GROUPS_SHOWN = 24;
const TASKS_NAMED = 8;

export class StackCard {
  #summary = h("summary");
  #groups = h("div");
  element = h("details", { className: "card stacks", hidden: true }, this.#summary, this.#groups);
  isHung = false;
  /** @type {string | null} */
  #time = null;

  /** @param {string} ref @param {AbortSignal} signal @param {(isHung: boolean) => void} onHang Also at its end. */
  constructor(ref, signal, onHang) {
    this.refresh = serially(async () => {
      /** @type {Stacks} */
      const stacks = await get("stacks", { ref }, signal);
      const hasChanged = stacks.hung !== this.isHung || (stacks.hung && stacks.time !== this.#time);
      this.#show(stacks);
      if (hasChanged) onHang(stacks.hung);
    });
  }

  /** @param {Stacks} stacks */
  #show({ groups, time, stalled, hung, notes }) {
    // A hang has a finding that says more in less room. Any other silence has only this.
    if (time !== this.#time && stalled && !hung) this.element.open = true;
    [this.#time, this.isHung, this.element.hidden] = [time, hung, !time];
    if (!time) return;
    const when = `${countOf(groups.length, "group")}, seen at ${moment(time)}${stalled ? ", with no output since" : ""}`;
    update(this.#summary, h("b", {}, "Stacks"), h("span", "muted", when));
    const rest = groups.length > GROUPS_SHOWN ? [`jobtape stacks shows ${groups.length - GROUPS_SHOWN} more`] : [];
    update(
      this.#groups,
      ...groups.slice(0, GROUPS_SHOWN).map((group) => groupOf(group, hung)),
      ...[...notes, ...rest].map((note) => h("p", "muted", note)),
    );
  }
}

/** @param {StackGroup} group @param {boolean} isHung */
function groupOf({ summary, tasks, program, odd, frames }, isHung) {
  const place = frames.find((frame) => frame.own) ?? frames[0];
  const lines = frames.map((frame) =>
    frame === place ? h("mark", {}, spelled(frame)) : h("span", frame.own ? "" : "muted", spelled(frame)),
  );
  const names = tasks.slice(0, TASKS_NAMED).join(", ") + (tasks.length > TASKS_NAMED ? ", …" : "");
  return h(
    "div",
    `quote ${odd && isHung ? "failed" : "pending"}`,
    h("span", "source", h("b", odd && isHung ? "error" : "", summary), names),
    h("pre", {}, ...(lines.length ? lines : [h("span", "muted", program)])),
  );
}

/** @param {Frame} frame */
function spelled({ function: name, file, line }) {
  return file ? `${name} (${file}${line ? `:${line}` : ""})` : name;
}
