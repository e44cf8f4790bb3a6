/** One attempt. It opens at the line in its link, or at the evidence if it failed, or else follows the end. */

import { get, pause, repeat } from "./api.js";
import { detailsOf, environmentOf } from "./details.js";
import { bindKeys, h, update } from "./dom.js";
import { Finder } from "./finder.js";
import { findingsOf, headingOf, toneOf } from "./findings.js";
import { elapsed, moment, quiet, size } from "./format.js";
import { goToField } from "./goto.js";
import { Log } from "./log.js";
import { Scrubber } from "./scrubber.js";
import { StackCard } from "./stacks.js";
import { StreamPicker } from "./streams.js";
import { badge, button, classOf, linkTo, Preference, setTrail, toast } from "./widgets.js";

/** @import { Finding, Place, Tape, View } from "./types.js" */

const LINE_PIXELS = 19;
const EVIDENCE_WAIT_MS = 1500;
const ATTEMPTS_AROUND = 4;

/** @type {View} */
export async function tapeView(root, address, signal) {
  const ref = address.get("tape") ?? "";
  setTrail({ text: ref.split("@")[0] });
  root.append(h("p", "loading", "Reading the tape…"));
  /** @type {Tape | undefined} */
  const tape = await get("tape", { ref }, signal).catch((error) => {
    const hasSeveralTasks = error.status === 400 && /^[^/@]+$/.test(ref);
    if (!hasSeveralTasks) throw error;
  });
  if (!tape) return location.replace(linkTo({ job: ref }));
  setTrail({ text: tape.job, href: linkTo({ job: tape.job }) }, { text: tape.task });
  const deck = new Deck(root, tape, signal);
  const [stream, cursor] = [address.get("in") ?? "stdout", address.get("at") ?? ""];
  await deck.open(/^\d+$/.test(cursor) && stream in tape.streams ? { stream, cursor: Number(cursor) } : null);
  await repeat(async () => {
    await pause(deck.log.tape.state === "running" ? 1000 : 4000, signal);
    deck.setTape(await get("tape", { ref: tape.ref }, signal));
    return 0;
  }, signal);
}

class Deck {
  #heading = h("div", "facts");
  #finding = h("div");
  #streams = new StreamPicker(() => this.#applyStreams());
  #details = h("div");
  #position = h("span", "muted");
  #follow = button("Follow", "Go to the end, and stay there (G)", () => this.log.showEnd(), false);
  #hasMoved = false;

  /** @param {HTMLElement} root @param {Tape} tape @param {AbortSignal} signal */
  constructor(root, tape, signal) {
    this.root = root;
    this.signal = signal;
    this.log = new Log(tape, Object.keys(tape.streams), signal, () => this.#drawPosition());
    this.scrubber = new Scrubber(this.log);
    this.finder = new Finder(this.log, signal, (hasList) =>
      this.log.reflow(() => root.classList.toggle("has-matches", hasList)),
    );
    this.stacks = new StackCard(tape.ref, signal, () => this.#diagnose());
    this.goTo = goToField(this.log, this.scrubber);
    this.switches = {
      w: this.#switch("Wrap", "Wrap long lines (w)", true),
      t: this.#switch("Times", "Show when each line was written (t)", true),
      i: this.#switch("Details", "Plots, downloads and the command (i)", innerWidth >= 1100),
    };
    const ends = h(
      "div",
      "segments",
      button("Start", "Go to the start (g)", () => this.log.showStart()),
      this.#follow,
    );
    root.classList.add("deck");
    root.replaceChildren(
      this.#heading,
      this.#finding,
      this.stacks.element,
      h(
        "div",
        "bar tools",
        this.finder.element,
        this.#streams.element,
        h("div", "segments", ...Object.values(this.switches)),
      ),
      h(
        "div",
        "panes",
        this.log.element,
        this.scrubber.element,
        h("aside", { className: "about", ariaLabel: "Details" }, this.#details, environmentOf(tape)),
      ),
      this.finder.panel,
      h("footer", "bar", this.#position, this.goTo.element, ends),
    );
    this.#draw();
    this.#listen();
    this.log.element.focus();
  }

  /** @param {Place | null} place */
  async open(place) {
    this.#hasMoved = place !== null;
    const diagnosis = this.#diagnose();
    this.stacks.refresh();
    if (place) return this.log.showPlace(place);
    await Promise.race([diagnosis, pause(EVIDENCE_WAIT_MS)]);
    if (!this.log.evidence) await this.log.showEnd();
  }

  /** @param {Tape} tape */
  setTape(tape) {
    const before = this.log.tape;
    this.log.setTape(tape);
    if (Object.keys(tape.streams).length !== Object.keys(before.streams).length) this.#applyStreams();
    if (tape.state !== before.state) this.#diagnose();
    if (before.state === "running") this.stacks.refresh();
    if (tape.attempts.length > before.attempts.length) toast(`Attempt ${tape.attempts.length} has begun: press ]`);
    this.#draw();
  }

  /** Settles at the first answer. A deeper reading may follow, which moves the view only if the reader has not. */
  async #diagnose() {
    const { state, ref } = this.log.tape;
    update(this.#finding);
    if ((state === "running" && !this.stacks.isHung) || state === "succeeded") return;
    const answers = findingsOf(ref, this.signal);
    await this.#showFinding((await answers.next()).value?.[0]);
    (async () => {
      for await (const findings of answers) await this.#showFinding(findings[0]);
    })();
  }

  /** @param {Finding | undefined} finding */
  async #showFinding(finding) {
    if (!finding) return;
    const { stream, cursor, text } = finding.evidence[0];
    const place = stream !== null && cursor !== null ? { stream, cursor } : null;
    const hasChanged = JSON.stringify(place) !== JSON.stringify(this.log.evidence);
    const facts = place ? [] : text.split("; ").filter((fact) => fact !== finding.summary);
    const advice = h("p", "muted", facts.length > 0 && `${facts.join("; ")}. `, finding.advice);
    const jump = place && button("Show the line", "Go to the evidence (e)", () => this.#showEvidence());
    this.log.reflow(() => {
      this.log.evidence = place;
      update(this.#finding, h("div", `finding ${toneOf(finding)}`, h("div", {}, headingOf(finding), advice), jump));
    });
    if (hasChanged && !this.#hasMoved) await this.#showEvidence();
  }

  #showEvidence() {
    const { evidence } = this.log;
    if (!evidence) return;
    if (this.#streams.hidden.delete(evidence.stream)) this.#applyStreams();
    return this.log.showPlace(evidence);
  }

  #draw() {
    const { tape } = this.log;
    const near = tape.attempts.filter(({ attempt }) => Math.abs(attempt - tape.attempt) <= ATTEMPTS_AROUND);
    const tabs = near.map(({ attempt, id, state, host }) => {
      const href = linkTo({ tape: `${tape.job}/${tape.task}@${id}` });
      const properties = { href, title: `${state} on ${host}`, ariaCurrent: id === tape.id ? "page" : null };
      return h("a", properties, h("span", `badge ${classOf(state)}`), `Attempt ${attempt}`);
    });
    const host = tape.host && h("span", {}, "on ", h("a", { href: linkTo({ host: tape.host }) }, tape.host));
    // A lost tape has no end of its own, but its entry among the attempts has its last sign of life.
    const span = tape.attempts.find(({ id }) => id === tape.id) ?? tape;
    const facts = [tape.ending, host, `started ${moment(tape.start_time)}`, elapsed(span)];
    update(
      this.#heading,
      badge(tape.state),
      ...facts.map((fact) => fact && h("span", {}, fact)),
      quiet(tape.quiet_s) && h("span", "tag cancelled", quiet(tape.quiet_s)),
      tabs.length > 1 && h("nav", { className: "segments", ariaLabel: "Attempts" }, ...tabs),
    );
    this.#streams.draw(tape);
    if (!this.#details.querySelector("svg:hover")) update(this.#details, ...detailsOf(tape));
  }

  #drawPosition() {
    const { log } = this;
    const total = log.sizes.reduce((sum, bytes) => sum + bytes, 0);
    const top = log.topRow();
    const share = `${Math.floor(100 * this.scrubber.draw())}% of ${size(total)}`;
    update(this.#position, share, top && ` · ${moment(top.line.time_us / 1000)}`);
    update(this.#follow, !log.isLive ? "End" : log.isPinned ? "Following" : "Follow");
    this.#follow.ariaPressed = String(log.isLive && log.isPinned);
  }

  #applyStreams() {
    this.log.streams = Object.keys(this.log.tape.streams).filter((name) => !this.#streams.hidden.has(name));
    this.log.reload();
    this.finder.relist();
    this.#draw();
  }

  /** @param {string} label @param {string} title @param {boolean} isUsual */
  #switch(label, title, isUsual) {
    const name = `with-${label.toLowerCase()}`;
    const choice = new Preference(name, isUsual ? "yes" : "");
    const flip = () => {
      choice.set(choice.value ? "" : "yes");
      this.log.reflow(() => this.root.classList.toggle(name));
      control.ariaPressed = String(Boolean(choice.value));
    };
    const control = button(label, title, flip, Boolean(choice.value));
    this.root.classList.toggle(name, Boolean(choice.value));
    return control;
  }

  /** @param {import("./rows.js").Row | undefined} row */
  async #copyLink(row) {
    if (!row) return;
    this.log.reflow(() => {
      this.log.focus = { stream: row.line.stream, cursor: row.line.start };
    });
    history.replaceState(null, "", row.link.href);
    const isCopied = await navigator.clipboard?.writeText(location.href).then(
      () => true,
      () => false,
    );
    toast(isCopied ? "Copied a link to this line" : "The address now links to this line");
  }

  /** @param {number} step */
  #showAttempt(step) {
    const { job, task, attempt, attempts } = this.log.tape;
    const other = attempts[attempt - 1 + step];
    if (other) location.assign(linkTo({ tape: `${job}/${task}@${other.id}` }));
  }

  #listen() {
    const { log, finder, signal } = this;
    const pane = log.element;
    const lines = (/** @type {number} */ count) => () => pane.scrollBy(0, count * LINE_PIXELS);
    const pages = (/** @type {number} */ count) => () => pane.scrollBy(0, count * (pane.clientHeight - LINE_PIXELS));
    const [start, end] = [() => log.showStart(), () => log.showEnd()];
    bindKeys(
      {
        ...{ j: lines(1), ArrowDown: lines(1), k: lines(-1), ArrowUp: lines(-1), d: pages(0.5), u: pages(-0.5) },
        ...{ " ": pages(1), f: pages(1), PageDown: pages(1), b: pages(-1), PageUp: pages(-1) },
        ...{ g: start, Home: start, G: end, End: end, F: end },
        ...Object.fromEntries(Object.entries(this.switches).map(([key, control]) => [key, () => control.click()])),
        "/": () => finder.field.select(),
        n: () => finder.step(false),
        N: () => finder.step(true),
        Escape: () => finder.clear(),
        ":": () => this.goTo.field.select(),
        e: () => this.#showEvidence(),
        y: () => this.#copyLink(log.focusedRow() ?? log.topRow()),
        "[": () => this.#showAttempt(-1),
        "]": () => this.#showAttempt(1),
      },
      signal,
    );
    pane.onclick = (event) => {
      const row = log.window?.rows.find(({ link }) => link === event.target);
      if (!row || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      this.#copyLink(row);
    };
    for (const kind of ["wheel", "pointerdown", "keydown"]) {
      const note = () => {
        this.#hasMoved ||= log.window !== null;
      };
      addEventListener(kind, note, { signal, passive: true });
    }
  }
}
