/** Why attempts failed. */

import { get, pause } from "./api.js";
import { h } from "./dom.js";
import { size } from "./format.js";
import { linkTo } from "./widgets.js";

/** @import { Evidence, Finding } from "./types.js" */

const FIRST_LOOK_BYTES = 1 << 20;
const STALE_MS = 2000;

/**
 * Gives what the ends of the logs show at once, and then, if more was left unread, what all of them show.
 * @param {string} ref
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Finding[]>}
 */
export async function* findingsOf(ref, signal) {
  for (const max_bytes of [FIRST_LOOK_BYTES, null]) {
    /** @type {{findings: Finding[], stale: boolean}} */
    let answer;
    do {
      answer = await get("findings", { ref, max_bytes }, signal);
      yield max_bytes ? answer.findings.map((finding) => ({ ...finding, unread_bytes: 0 })) : answer.findings;
      if (answer.stale) await pause(STALE_MS, signal);
    } while (answer.stale);
    if (!answer.findings.some((finding) => finding.unread_bytes)) return;
  }
}

/** @param {Finding} finding */
export function toneOf(finding) {
  return finding.recovered || finding.consequence ? "cancelled" : "failed";
}

/** @param {Finding} finding */
export function headingOf(finding) {
  const remark = finding.recovered ? "recovered on a later attempt" : finding.consequence && "probably a consequence";
  return h(
    "h2",
    {},
    h("span", "tag", finding.cause),
    h("span", "summary", finding.summary),
    finding.place && h("span", "muted remark", "in ", h("code", {}, finding.place)),
    remark && h("span", "muted remark", remark),
  );
}

/** @param {Evidence} evidence */
export function linkToEvidence({ ref, stream, cursor }) {
  return ref ? linkTo({ tape: ref, in: stream, at: cursor }) : location.hash;
}

/** @param {Finding} finding @param {boolean} isOpen */
export function findingCard(finding, isOpen) {
  const names = finding.tasks.slice(0, 12).join(", ") + (finding.tasks.length > 12 ? ", …" : "");
  return h(
    "details",
    { className: `card finding ${toneOf(finding)}`, open: isOpen },
    h("summary", {}, headingOf(finding), h("span", "muted spread", finding.spread)),
    ...finding.evidence.map(quote),
    finding.advice !== "" && h("p", {}, h("b", {}, "Next: "), finding.advice),
    h(
      "p",
      "muted",
      `${finding.tasks.length === 1 ? "Task" : "Tasks"} ${names}`,
      finding.unread_bytes > 0 && ` · ${size(finding.unread_bytes)} of their logs was not read`,
    ),
  );
}

/** @param {Evidence} evidence */
export function quote(evidence) {
  const href = linkToEvidence(evidence);
  const { source, note, text, ref, cursor } = evidence;
  if (cursor === null && !note) return h("p", "muted", ref ? h("a", { href }, source) : source, `: ${text}`);
  const around = (/** @type {string[]} */ lines) => lines.map((line) => h("span", "muted", line));
  const way = ref && h("span", "open", cursor === null ? "Open the log →" : "Open the log here →");
  const parts = [
    h("span", "source", source, note && `, ${note}`, way),
    h("pre", {}, ...around(evidence.before), h("mark", {}, text), ...around(evidence.after)),
  ];
  return ref
    ? h("a", { className: "quote", href }, ...parts)
    : h("div", `quote ${source === "meanwhile" ? "pending" : ""}`, ...parts);
}
