// Shows the view that the link names, and keeps it fresh while it can change.

import { Refusal, currentKey, forgetKey, getJson, keepKey } from "./api.js";
import { h, morph } from "./dom.js";
import { groupView } from "./group.js";
import { jobView } from "./job.js";
import { jobsView } from "./jobs.js";
import { hideTip } from "./keyboard.js";
import { currentView, link, linkWith } from "./links.js";
import { note } from "./parts.js";
import { downloadArtifact, rolloutView } from "./rollout.js";

const VIEWS = new Map([["namespaces", jobsView], ["jobs", jobView], ["groups", groupView], ["rollouts", rolloutView]]);
const REFRESH_MS = 2000;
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
  takeKeyFromLink();
  main.ariaBusy = true;
  let arrived = false;
  while (true) {
    const started = performance.now();
    const view = await load(signal);
    if (signal.aborted) return;
    byId("trouble").textContent = view.trouble ? `${view.trouble} Trying again.` : "";
    if (view.content) {
      draw(view, !arrived);
      arrived = true;
    } else if (!arrived) {
      // Or the last page would stand under this one's address.
      draw({ title: "Waiting", content: [] }, true);
    }
    if (!view.live && !view.behind && !view.trouble) return;
    const rest = view.trouble ? REFRESH_MS : Math.max(REFRESH_MS, REST_FACTOR * (performance.now() - started));
    if (!view.behind) await wait(rest);
    if (signal.aborted) return;
  }
}

async function load(signal) {
  const { kind, name, parameters } = currentView();
  const view = name ? VIEWS.get(kind) : jobsView;
  if (!view) return problemView("Not found", "The dashboard has no such page.");
  try {
    return await view((path, query) => getJson(path, query, signal), name, parameters);
  } catch (error) {
    if (!(error instanceof Refusal)) return problemView("The page failed", String(error));
    if (error.status === 401) return keyView();
    if (!error.status || error.status >= 500) return { trouble: `${sentence(error.message)}.` };
    return problemView(error.status === 404 ? "Not found" : "Refused", sentence(error.message));
  }
}

function draw({ title, content }, arriving) {
  const { kind, name, parameters } = currentView();
  const page = `${kind}/${name}/${title}`;
  const fresh = h("div", content);
  if (page === shownPage) morph(main.firstChild, fresh);
  else main.replaceChildren(fresh);
  if (arriving) {
    hideTip();
    for (const form of main.querySelectorAll("form")) form.reset();
    if (page !== shownPage) {
      scrollTo(0, 0);
      (main.querySelector("[type=password]") ?? (shownPage && main))?.focus({ preventScroll: true });
    }
    if (Object.keys(parameters).length) main.querySelector(".filters")?.scrollIntoView();
  }
  shownPage = page;
  document.title = `${title} · Rollyard`;
  byId("forget").hidden = !currentKey();
  main.ariaBusy = false;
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
