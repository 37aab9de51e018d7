// Shows the view that the link names, and keeps it fresh while it can change.

import { Refusal, currentKey, forgetKey, getJson, keepKey } from "./api.js";
import { compareView } from "./compare.js";
import { h, morph } from "./dom.js";
import { moment } from "./format.js";
import { groupView } from "./group.js";
import { jobView } from "./job.js";
import { jobsView } from "./jobs.js";
import { hideTip } from "./keyboard.js";
import { currentView, link, linkWith } from "./links.js";
import { note } from "./parts.js";
import { rememberPlace, restorePlace } from "./places.js";
import { downloadArtifact, rolloutView } from "./rollout.js";
import { tasksView } from "./tasks.js";

const VIEWS = new Map([
  ["namespaces", jobsView],
  ["jobs", jobView],
  ["tasks", tasksView],
  ["compare", compareView],
  ["groups", groupView],
  ["rollouts", rolloutView],
]);
const REFRESH_MS = 2000;
const STALL_MS = 4000;
// An open tab keeps the server busy for a tenth of the time at most.
const REST_FACTOR = 10;

const main = document.querySelector("main");
const byId = (id) => document.getElementById(id);
let visit = new AbortController();
let shownPage = null;

async function show() {
  visit.abort();
  visit = new AbortController();
  const { signal } = visit;
  rememberPlace();
  takeKeyFromLink();
  main.ariaBusy = true;
  let shownAt = null;
  let lastTook = 0;

  function warn(trouble) {
    if (signal.aborted) return;
    const age = shownAt ? ` The figures are old: they are from ${moment(shownAt)}.` : "";
    // A screen reader would say it again each time that it is written.
    if (byId("trouble").textContent !== trouble + age) byId("trouble").textContent = trouble + age;
    // Or the last page would stand under this one's address.
    if (!shownAt) draw({ title: "Waiting", content: [] });
  }

  while (!signal.aborted) {
    const started = Date.now();
    const view = await load(signal, () => warn("The server is not answering. Still waiting."));
    if (signal.aborted) return;
    if (view.trouble) {
      warn(`${view.trouble} Trying again.`);
      await wait(REFRESH_MS);
      continue;
    }
    byId("trouble").textContent = "";
    const renamed = takeCanonicalName(view);
    if (shownAt) draw(view);
    else arrive(view);
    shownAt = started;
    // A view that was renamed still has links with the old name.
    if (view.behind || renamed) continue;
    if (!view.live) return;
    // The quicker of two loads, so that one stall is not followed by a rest ten times as long.
    const took = Date.now() - started;
    await wait(Math.max(REFRESH_MS, REST_FACTOR * Math.min(took, lastTook)));
    lastTook = took;
  }
}

/** Calls `onStall` if no answer comes for a while, and goes on waiting. */
async function load(signal, onStall) {
  const { kind, name, parameters } = currentView();
  const view = name ? VIEWS.get(kind) : jobsView;
  if (!view) return problemView("Not found", "The dashboard has no such page.");
  let answeredAt = performance.now();
  const watch = setInterval(() => performance.now() - answeredAt >= STALL_MS && onStall(), 500);
  const get = (path, query) => getJson(path, query, signal).finally(() => (answeredAt = performance.now()));
  try {
    return await view(get, name, parameters);
  } catch (error) {
    if (!(error instanceof Refusal)) return problemView("The page failed", String(error));
    if (error.status === 401) return keyView();
    if (!error.status || error.status >= 500) return { trouble: `${sentence(error.message)}.` };
    return problemView(error.status === 404 ? "Not found" : "Refused", sentence(error.message));
  } finally {
    clearInterval(watch);
  }
}

function draw({ title, content }) {
  const { kind, name } = currentView();
  const page = `${kind}/${name}/${title}`;
  const fresh = h("div", content);
  if (page === shownPage) morph(main.firstChild, fresh);
  else main.replaceChildren(fresh);
  shownPage = page;
  document.title = `${title} · Rollyard`;
  byId("forget").hidden = !currentKey();
  main.ariaBusy = false;
}

/** Draws a view for the first time, and takes the reader to the right place in it. */
function arrive(view) {
  const previousPage = shownPage;
  draw(view);
  hideTip();
  for (const form of main.querySelectorAll("form")) form.reset();
  if (shownPage !== previousPage) {
    scrollTo(0, 0);
    (main.querySelector("[type=password]") ?? (previousPage && main))?.focus({ preventScroll: true });
  }
  if (restorePlace()) return;
  const revealed = main.querySelector("[data-reveal]");
  if (revealed) {
    if (!revealed.matches("a[href], [tabindex]")) revealed.tabIndex = -1;
    revealed.focus({ preventScroll: true });
    revealed.scrollIntoView();
  } else if (Object.keys(currentView().parameters).length) {
    main.querySelector(".filters")?.scrollIntoView();
  }
}

/** A job's name may pass to a newer job, so the address takes the id. Returns whether it has changed. */
function takeCanonicalName({ canonicalName }) {
  const { kind, name, parameters } = currentView();
  if (!canonicalName || canonicalName === name) return false;
  history.replaceState(history.state, "", link(kind, canonicalName, parameters));
  return true;
}

async function wait(milliseconds) {
  await new Promise((resolve) => setTimeout(resolve, milliseconds));
  if (document.hidden) await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
}

/** Out of the address bar at once, so that a copied link does not carry it. */
function takeKeyFromLink() {
  const { key } = currentView().parameters;
  if (!key) return;
  keepKey(key);
  history.replaceState(null, "", linkWith({ key: null }));
}

const sentence = (text) => text[0].toUpperCase() + text.slice(1);

const problemView = (title, text) =>
  ({ title, content: h("section.panel.narrow", h("h1", title), h("p.text", text), h("a", { href: link() }, "All jobs")) });

const keyView = () => ({
  title: "Key",
  content: h("form.panel.narrow", { "data-action": "unlock" },
    h("h1", "This server needs its key"),
    note("Run ", h("code", "rollyard ui"), " for a link that holds one, or enter your team's key, the read key or the admin key."),
    h("label", "Key", h("input", { name: "key", type: "password", autocomplete: "off", required: "" })),
    h("button", "Open"),
    currentKey() && h("p.bad", { role: "alert" }, "That key is wrong.")),
});

function go(hash) {
  if (hash === location.hash) show();
  else location.hash = hash;
}

const ACTIONS = {
  go: ({ name }) => go(link(/^[-0-9a-f]{36}\.\d+$/.test(name.trim()) ? "rollouts" : "jobs", name.trim())),
  filter: (filters) => go(linkWith({ ...filters, cursor: null })),
  download: () => downloadArtifact().catch((error) => (byId("trouble").textContent = sentence(error.message))),
  unlock: ({ key }) => {
    keepKey(key.trim());
    show();
  },
};

addEventListener("submit", (event) => {
  event.preventDefault();
  ACTIONS[event.target.dataset.action](Object.fromEntries(new FormData(event.target)));
  byId("go").value = "";
});
addEventListener("hashchange", show);
byId("skip").onclick = () => main.focus();
byId("forget").onclick = () => {
  forgetKey();
  show();
};

const settings = document.documentElement.dataset;
settings.theme = localStorage.getItem("rollyard-theme") ?? "";
byId("theme").onclick = () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const other = (settings.theme || system) === "dark" ? "light" : "dark";
  settings.theme = other === system ? "" : other;
  localStorage.setItem("rollyard-theme", settings.theme);
};

show();
