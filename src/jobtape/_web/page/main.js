/** The frame around the views, and the choice of one by the address. */

import { Refusal, unlessAborted } from "./api.js";
import { bindKeys, h, update } from "./dom.js";
import { hostsView, hostView } from "./hosts.js";
import { jobView } from "./job.js";
import { jobsView } from "./jobs.js";
import { tapeView } from "./tape.js";
import { button, notice, Preference, setTrail, toast } from "./widgets.js";

const VIEWS = { tape: tapeView, job: jobView, host: hostView, hosts: hostsView };
const KEYS = {
  Anywhere: { "/": "Search", q: "Back up a level", "1 2": "Jobs, hosts", D: "Light or dark", "?": "These keys" },
  "In a list": {
    "j k": "Next, previous row",
    Enter: "Open it",
    e: "Open the first finding",
    h: "Group by host",
    p: "Add a column",
  },
  "In a log": {
    "j k": "Down, up a line",
    "Space b": "Down, up a page",
    "d u": "Down, up half a page",
    "g G": "Start, end (and follow)",
    e: "The evidence",
    "n N": "Next, previous match",
    ":": "Go to a %, time or mark",
    "[ ]": "Earlier, later attempt",
    "w t i": "Wrap, times, details",
    y: "Copy a link to this line",
  },
};

const theme = new Preference("theme", "");
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const trouble = h("div", { className: "trouble", role: "alert", hidden: true });
const help = helpDialog();
let main = h("main");
let leaving = new AbortController();

function show() {
  leaving.abort();
  leaving = new AbortController();
  help.close();
  const root = h("main");
  main.replaceWith(root);
  main = root;
  scrollTo(0, 0);
  const address = new URLSearchParams(location.hash.slice(1));
  const view = Object.entries(VIEWS).find(([name]) => address.has(name))?.[1] ?? jobsView;
  view(root, address, leaving.signal).catch(unlessAborted).catch(fail);
}

/** @param {unknown} error */
function fail(error) {
  leaving.abort();
  main.className = "";
  if (!(error instanceof Refusal)) console.error(error);
  const status = error instanceof Refusal ? error.status : 0;
  if (status === 401 || (error instanceof Refusal && error.wantsToken)) return signIn();
  const heading = status === 404 ? "Not found" : "This cannot be shown";
  const ways = h("p", "bar", button("Try again", "", show), h("a", { href: "#" }, "All jobs"));
  main.replaceChildren(notice(heading, h("p", {}, error instanceof Error ? error.message : String(error)), ways));
}

function signIn() {
  setTrail({ text: "Token" });
  const wrong = "That is not this server's token. Each start makes a new one, unless JOBTAPE_TOKEN is set.";
  const verdict = h("p", { className: "error", role: "alert" }, cameWithToken && wrong);
  const field = h("input", {
    type: "password",
    placeholder: "URL or token",
    ariaLabel: "Token",
    required: true,
    autocomplete: "off",
  });
  const onsubmit = async (/** @type {Event} */ event) => {
    event.preventDefault();
    const typed = field.value.trim();
    const token = typed.match(/\?token=([^#&]*)/)?.[1] ?? encodeURIComponent(typed);
    if ((await fetch(`./?token=${token}`)).ok) show();
    else update(verdict, wrong);
  };
  const advice = h("p", {}, "Open the URL that ", h("code", {}, "jobtape serve"), " printed, or paste it here.");
  const form = h("form", { className: "bar", onsubmit }, field, h("button", {}, "Open"));
  main.replaceChildren(notice("This viewer needs its token", advice, form, verdict));
  field.focus();
}

function applyTheme() {
  document.documentElement.dataset.theme = theme.value || (systemIsDark.matches ? "dark" : "light");
  dispatchEvent(new Event("themechange"));
}

/** Choosing what the system has is to follow the system again. */
function switchTheme() {
  const wantsDark = document.documentElement.dataset.theme !== "dark";
  theme.set(wantsDark === systemIsDark.matches ? "" : wantsDark ? "dark" : "light");
  applyTheme();
}

function helpDialog() {
  const sections = Object.entries(KEYS).map(([heading, keys]) => {
    const entries = Object.entries(keys).flatMap(([names, does]) => [
      h("dt", {}, ...names.split(" ").map((name) => h("kbd", {}, name))),
      h("dd", {}, does),
    ]);
    return h("section", {}, h("h2", {}, heading), h("dl", {}, ...entries));
  });
  const dialog = h("dialog", { ariaLabel: "Keys", onclick: () => dialog.close() }, h("div", "keys", ...sections));
  return dialog;
}

function goUp() {
  const above = [...document.querySelectorAll(".trail a")].at(-1);
  location.hash = above?.getAttribute("href") ?? "";
}

const cameWithToken = location.search.includes("token=");
if (cameWithToken) {
  const signingIn = fetch(`./${location.search}`);
  history.replaceState(null, "", `./${location.hash}`);
  await signingIn.catch(() => {});
}
history.scrollRestoration = "manual";

document.body.append(
  h(
    "header",
    "top",
    h("a", { className: "brand", href: "#" }, h("img", { src: "page/icon.svg", alt: "" }), "jobtape"),
    h("nav", { className: "trail", ariaLabel: "Where you are" }),
    h("a", { href: "#" }, "Jobs"),
    h("a", { href: "#hosts" }, "Hosts"),
    Object.assign(button("", "Light or dark (D)", switchTheme), { className: "theme", ariaLabel: "Light or dark" }),
    button("?", "Keys (?)", () => help.showModal()),
  ),
  trouble,
  main,
  help,
);
bindKeys({
  "?": () => help.showModal(),
  D: switchTheme,
  q: goUp,
  1: () => location.assign("#"),
  2: () => location.assign("#hosts"),
});
systemIsDark.onchange = applyTheme;
addEventListener("hashchange", show);
addEventListener("trouble", (event) => {
  const message = event instanceof CustomEvent ? event.detail : "";
  trouble.hidden = !message;
  update(trouble, `Not up to date: ${message}. Still trying…`);
});
addEventListener("unhandledrejection", (event) => {
  if (event.reason?.name === "AbortError") event.preventDefault();
  else if (event.reason instanceof Refusal) {
    event.preventDefault();
    if (event.reason.status === 400) toast(event.reason.message);
    else fail(event.reason);
  }
});
applyTheme();
show();
