/** Numbers and times, spelled as the command line spells them. */

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} milliseconds */
export function duration(milliseconds) {
  const seconds = Math.max(0, milliseconds) / 1000;
  if (seconds < 60) return `${Number(seconds.toFixed(1))}s`;
  const whole = Math.floor(seconds);
  const [days, hours, minutes] = [whole / 86400, (whole / 3600) % 24, (whole / 60) % 60].map(Math.floor);
  if (days) return `${days}d${two(hours)}h`;
  return hours ? `${hours}h${two(minutes)}m` : `${minutes}m${two(whole % 60)}s`;
}

/** @param {{start_time: string, end_time: string | null}} attempt */
export function elapsed({ start_time, end_time }) {
  const start = Date.parse(start_time);
  return duration(end_time ? Date.parse(end_time) - start : Math.floor((Date.now() - start) / 1000) * 1000);
}

/** @param {import("./types.js").Job} job Its time stands still while none of its tasks runs. */
export function elapsedIn({ elapsed_s, counts }) {
  return elapsed_s === null ? "" : duration((counts.running ? Math.floor(elapsed_s) : elapsed_s) * 1000);
}

/** @param {number | null | undefined} seconds A short silence says nothing, since a bucket gets output late. */
export function quiet(seconds) {
  return seconds && seconds >= 20 ? `quiet for ${duration(seconds * 1000)}` : "";
}

/** @param {number | string} time */
export function clock(time) {
  const date = new Date(time);
  return `${two(date.getHours())}:${two(date.getMinutes())}:${two(date.getSeconds())}`;
}

/** @param {number | string} time */
export function moment(time) {
  const date = new Date(time);
  return `${date.getFullYear()}-${two(date.getMonth() + 1)}-${two(date.getDate())} ${clock(time)}`;
}

/** @param {string} time */
export function ago(time) {
  const minutes = Math.floor((Date.now() - Date.parse(time)) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 24 * 60 ? `${Math.floor(minutes / 60)} h ago` : moment(time).slice(0, -3);
}

/** @param {number} number */
export function grouped(number) {
  return number.toLocaleString("en-US");
}

/** @param {number} number @param {string} noun */
export function countOf(number, noun) {
  return `${grouped(number)} ${noun}${number === 1 ? "" : "s"}`;
}

/** @param {string} word Quoted for a shell, if it needs to be. */
export function quoted(word) {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`;
}

/** @param {Record<string, string>} values */
export function valuesOf(values) {
  const pairs = Object.entries(values);
  return pairs.map(([name, value]) => (pairs.length === 1 ? value : `${name}=${value}`)).join(" ");
}

/** @param {number} number */
function two(number) {
  return String(number).padStart(2, "0");
}
