/** A field for going to a share of the tape, a time of day, or a mark. */

import { h, update } from "./dom.js";
import { moment } from "./format.js";
import { toast } from "./widgets.js";
import { microseconds } from "./window.js";

/** @import { Log } from "./log.js" */
/** @import { Scrubber } from "./scrubber.js" */

/** @param {Log} log @param {Scrubber} scrubber */
export function goToField(log, scrubber) {
  const options = h("datalist", { id: "marks" });
  const field = h("input", { placeholder: "Go to 50%, 14:30 or a mark", ariaLabel: "Go to", autocomplete: "off" });
  field.setAttribute("list", options.id);
  const marks = () => [
    ...log.tape.marks,
    ...(log.tape.ready_time ? [{ name: "ready", time: log.tape.ready_time }] : []),
  ];
  field.onfocus = () => update(options, ...marks().map(({ name }) => h("option", { value: name })));

  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    const text = field.value.trim();
    const mark = marks().find(({ name }) => name === text);
    const isOfDay = /^\d\d?:\d\d(:\d\d)?$/.test(text);
    const isDated = /^\d{4}-\d\d-\d\d[ T]/.test(text);
    const time = isOfDay ? timeOfDay(text, log) : isDated ? Date.parse(text.replace(" ", "T")) : Number.NaN;
    if (mark) log.showTime(microseconds(mark.time));
    else if (/^\d+(\.\d+)?%?$/.test(text)) scrubber.seek(Number.parseFloat(text) / 100);
    else if (time >= 0) log.showTime(time * 1000);
    else return toast(`"${text}" is not a share such as 50%, a time such as 14:30, or a mark of this job`);
    field.value = "";
    log.element.focus();
  };
  return { field, element: h("form", { className: "go-to", onsubmit }, field, options) };
}

/** Of the days that the attempt ran at that time, this takes the one nearest the view. @param {string} text @param {Log} log */
function timeOfDay(text, log) {
  const [start, end] = [log.tape.start_time, log.tape.end_time].map((time) => (time ? Date.parse(time) : Date.now()));
  const here = (log.topRow()?.line.time_us ?? start * 1000) / 1000;
  const times = [0, -1, 1].map((days) => {
    const day = new Date(here);
    day.setDate(day.getDate() + days);
    return Date.parse(`${moment(day.getTime()).slice(0, 10)}T${text.replace(/^\d:/, "0$&")}`);
  });
  const outside = (/** @type {number} */ time) => Math.max(0, start - time, time - end);
  return times.sort((one, other) => outside(one) - outside(other) || Math.abs(one - here) - Math.abs(other - here))[0];
}
