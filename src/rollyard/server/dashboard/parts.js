// Pieces that several views share.

import { h } from "./dom.js";
import { asText, count, plural } from "./format.js";
import { currentView, link, linkWith } from "./links.js";

export const STATES = ["succeeded", "failed", "cancelled", "running", "queued"];
const TONES = { Complete: "succeeded", Pending: "queued", Suspended: "queued" };
const SHOWN_CHARACTERS = 3000;

export const badge = (state) => h(`span.badge.${TONES[state] ?? state.toLowerCase()}`, state);

export const isOver = ({ state }) => state !== "queued" && state !== "running";

export const note = (...text) => h("p.note", ...text);

export const panel = (title, ...content) => h("section.panel", { "aria-label": title }, h("h2", title), ...content);

export const folded = (summary, ...content) => h("details", h("summary", summary), ...content);

export const crumbs = (...steps) =>
  h("nav.crumbs", { "aria-label": "Where you are" }, steps.map(([text, href]) => h("a", { href }, text)));

/** The crumbs that lead to a job of this namespace, which may be null. */
export const jobsCrumbs = (namespace) => [["Jobs", link()], ...(namespace ? [[namespace, link("namespaces", namespace)]] : [])];

/** Headline figures, as `[name, value, remark]`. */
export const facts = (...entries) =>
  h("dl.facts", entries.filter(Boolean).map(([name, value, remark]) =>
    h("div", h("dt", name), h("dd", value), remark ? h("dd.note", remark) : null)));

/**
 * A heading is its text, which starts with # if the column is of numbers. One that sorts the table is
 * `{text, href, order}`, where the order is "ascending", "descending" or absent. A cell is its content.
 */
export function table(headings, rows) {
  const columns = headings.map((heading) => {
    const { text, href, order } = typeof heading === "string" ? { text: heading } : heading;
    return { label: text.replace(/^#/, ""), kind: text.startsWith("#") ? ".number" : "", href, order };
  });
  const head = ({ label, kind, href, order }) =>
    h(`th${kind}`, { scope: "col", "aria-sort": order }, href ? h("a", { href }, label) : label);
  // On a narrow screen a row is a card, in which each cell shows its own label.
  const cell = (content, at) => h(`td${columns[at].kind}`, { "data-label": columns[at].label }, [content]);
  return h("div.wide", h("table",
    h("thead", h("tr", columns.map(head))),
    h("tbody", rows.map((cells) => h("tr", cells.map(cell))))));
}

/** A link that j and k stop at. */
export const rowLink = (href, text) => h("a", { href, "data-row": "" }, text);

export function progress(counts) {
  let done = 0;
  const share = (number) => `${(100 * number) / (counts.total || 1)}%`;
  const bars = STATES.map((state) => {
    done += counts[state];
    return h(`rect.${state}`, { x: share(done - counts[state]), width: share(counts[state]), height: "100%" });
  });
  return h("svg.progress", { role: "img", "aria-label": countsText(counts) }, bars);
}

export const finishedOf = (counts) => counts.succeeded + counts.failed + counts.cancelled;

export const countsText = (counts) =>
  STATES.filter((state) => counts[state]).map((state) => `${count(counts[state])} ${state}`).join(", ") || "none yet";

/** Any value, as it was written. The end of a long one is folded away. */
export function written(value) {
  const line = asText(value);
  const text = line.length > 80 ? asText(value, 2) : line;
  const block = (part) => h(typeof value === "string" ? "div.text" : "div.text.code", part);
  if (text.length <= SHOWN_CHARACTERS * 1.2) return block(text);
  // Not between the halves of one character.
  const splitsPair = text.codePointAt(SHOWN_CHARACTERS - 1) > 0xffff;
  const cut = splitsPair ? SHOWN_CHARACTERS + 1 : SHOWN_CHARACTERS;
  return [block(text.slice(0, cut)), folded(plural(text.length - cut, "more character"), block(text.slice(cut)))];
}

/** An object by field, so that its strings show their own line breaks. */
export function fields(value) {
  if (value?.constructor !== Object || !Object.keys(value).length) return written(value);
  return h("dl.fields", Object.entries(value).map(([name, field]) => [h("dt", name), h("dd", written(field))]));
}

export function log(text) {
  const plain = text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "").trimEnd();
  return h("div.log", { tabindex: 0, role: "group", "aria-label": "The end of the log" }, h("pre", plain));
}

/** The part of `items` that the link's `from` asks for, and links to the rest. */
export function paged(items, size, noun) {
  const asked = Number.parseInt(currentView().parameters.from) || 0;
  const from = asked > 0 && asked < items.length ? asked : 0;
  const to = Math.min(from + size, items.length);
  const pager = items.length > size && h("nav.pager", { "aria-label": `More ${noun}` },
    h("span.note", `${count(from + 1)} to ${count(to)} of ${count(items.length)} ${noun}`),
    from > 0 && h("a", { href: linkWith({ from: Math.max(from - size, 0) }) }, "Previous"),
    to < items.length && h("a", { href: linkWith({ from: to }) }, "Next"),
    to + size < items.length && h("a", { href: linkWith({ from: items.length - size }) }, "Last"));
  return [items.slice(from, to), pager];
}
