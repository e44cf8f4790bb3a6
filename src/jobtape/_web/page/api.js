/** Asking the server. Every URL is relative, so the page works under any prefix. */

/** @import { Query } from "./types.js" */

const RETRY_MS = 2000;

const LONGEST_CLICK_MS = 3000;

/** Answers wait for a click to end. If one redrew what is being pressed, the click would be lost. */
let clickEnded = Promise.resolve();

addEventListener("pointerdown", ({ target, button }) => {
  if (button || !(target instanceof Element && target.closest("a, button, label, summary, tr, canvas"))) return;
  clickEnded = new Promise((end) => {
    const signal = AbortSignal.timeout(LONGEST_CLICK_MS);
    signal.onabort = () => end();
    for (const kind of ["click", "pointercancel"]) addEventListener(kind, () => setTimeout(end), { signal });
  });
});

export class Refusal extends Error {
  /** @param {string} message @param {number} status 0 if the server could not be reached. */
  constructor(message, status, wantsToken = false) {
    super(message);
    this.status = status;
    this.wantsToken = wantsToken;
  }

  get mayPass() {
    return this.status === 0 || this.status === 429 || this.status > 500;
  }
}

/** @param {Query} query */
export function spell(query) {
  const given = Object.entries(query).filter(([, value]) => (value ?? false) !== false && value !== "");
  const pairs = given.flatMap(([name, value]) => [value].flat().map((one) => [name, String(one)]));
  return String(new URLSearchParams(pairs)).replace(/%(2F|40|3A|2C)/g, decodeURIComponent);
}

/** @param {string} route @param {Query} query */
export function urlOf(route, query) {
  return `api/v1/${route}?${spell(query)}`;
}

/**
 * It waits out a server or store that is away, and tells the window so with `trouble` events.
 * @param {string} route
 * @param {Query} query
 * @param {AbortSignal} [signal]
 * @returns {Promise<any>}
 */
export async function get(route, query, signal) {
  let hasFailed = false;
  try {
    for (;;) {
      try {
        return await getOnce(urlOf(route, query), signal);
      } catch (error) {
        signal?.throwIfAborted();
        if (!(error instanceof Refusal && error.mayPass)) throw error;
        hasFailed = true;
        dispatchEvent(new CustomEvent("trouble", { detail: error.message }));
        await pause(RETRY_MS, signal);
      }
    }
  } finally {
    if (hasFailed) dispatchEvent(new CustomEvent("trouble", { detail: "" }));
  }
}

/**
 * Follows `next` until a listing has `count` items or no more.
 * @param {"jobs" | "tasks"} route
 * @param {Query} query
 * @param {number} count
 * @param {AbortSignal} signal
 */
export async function list(route, query, count, signal) {
  const items = [];
  let [next, unread] = [null, 0];
  /** @type {import("./types.js").Column[]} */
  let columns = [];
  do {
    const page = await get(route, { ...query, after: next, limit: Math.min(count - items.length, 1000) }, signal);
    items.push(...page[route]);
    next = page.next;
    columns = columns.length ? columns : (page.columns ?? []);
    unread += page.unread ?? 0;
  } while (next && items.length < count);
  return { items, hasMore: next !== null, unread, columns };
}

/**
 * Runs `step` for as long as the view lasts and its tab is in sight. It is asking, and not a stream held open,
 * since a browser allows all tabs together only six connections to a host.
 * @param {() => Promise<number>} step Returns the milliseconds to wait.
 * @param {AbortSignal} signal
 */
export async function repeat(step, signal) {
  for (;;) {
    const began = performance.now();
    await pause(Math.max(await step(), Math.min(performance.now() - began, 10_000)), signal);
    if (document.hidden) await new Promise((wake) => addEventListener("visibilitychange", wake, { once: true }));
  }
}

/** Work of which only the newest matters: beginning again aborts the one before. */
export class Latest {
  #controller = new AbortController();

  /** @param {AbortSignal} signal */
  constructor(signal) {
    signal.addEventListener("abort", () => this.#controller.abort());
  }

  get signal() {
    return this.#controller.signal;
  }

  begin() {
    this.#controller.abort();
    this.#controller = new AbortController();
    return this.signal;
  }
}

/** @param {() => Promise<void>} work It runs one at a time, and once more if it is asked for meanwhile. */
export function serially(work) {
  let [isWanted, isRunning] = [false, false];
  return async () => {
    isWanted = true;
    while (isWanted && !isRunning) {
      [isWanted, isRunning] = [false, true];
      await work();
      isRunning = false;
    }
  };
}

/** @param {unknown} error */
export function unlessAborted(error) {
  if (!(error instanceof DOMException && error.name === "AbortError")) throw error;
}

/** @param {number} milliseconds @param {AbortSignal} [signal] */
export async function pause(milliseconds, signal) {
  await new Promise((wake) => setTimeout(wake, milliseconds));
  signal?.throwIfAborted();
}

/** @param {string} url @param {AbortSignal} [signal] */
async function getOnce(url, signal) {
  const unreachable = () => Promise.reject(new Refusal("the server cannot be reached", 0));
  const response = await fetch(url, { signal }).catch(unreachable);
  const body = await response.json().catch(() => null);
  await clickEnded;
  signal?.throwIfAborted();
  if (response.ok) return body ?? unreachable();
  const wantsToken = response.headers.get("www-authenticate") === "Bearer";
  throw new Refusal(body?.error ?? `the server answered ${response.status}`, response.status, wantsToken);
}
