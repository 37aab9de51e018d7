// A job's rollouts, filtered by the link.

import { Refusal } from "./api.js";
import { h } from "./dom.js";
import { asText, brief, briefId, figure, firstLine } from "./format.js";
import { currentView, link, linkWith } from "./links.js";
import { STATES, badge, note, rowLink, table } from "./parts.js";

const ROWS = 50;
// The server looks through only so many rollouts for each request.
const REQUESTS = 10;
// It spends up to a second on each request of a search.
const SEARCH_REQUESTS = 3;
const BOUNDS = {
  min_reward: "Reward from",
  max_reward: "Reward to",
  min_policy_version: "Version from",
  max_policy_version: "Version to",
};
const FILTERS = ["search", "state", "split", "task_id", "cause", "descending", ...Object.keys(BOUNDS)];

export async function findRollouts(get, job, parameters) {
  const query = { ...Object.fromEntries(FILTERS.map((name) => [name, parameters[name]])), steps: false };
  const found = { rollouts: [], hits: {}, cursor: parameters.cursor || "0" };
  const requests = query.search ? SEARCH_REQUESTS : REQUESTS;
  try {
    for (let asked = 0; asked < requests && found.cursor && found.rollouts.length < ROWS; asked++) {
      const limit = ROWS - found.rollouts.length;
      const page = await get(["jobs", job.job_id, "rollouts"], { ...query, cursor: found.cursor, limit });
      found.rollouts.push(...page.rollouts);
      Object.assign(found.hits, page.hits);
      found.cursor = page.cursor;
    }
  } catch (error) {
    if (!(error instanceof Refusal && [400, 422].includes(error.status))) throw error;
    return { rollouts: [], problem: error.message };
  }
  return found;
}

export function rolloutTable({ rollouts, hits, cursor, problem }, splits, parameters) {
  const texts = parameters.search ? ["Found"] : ["Input", "Outcome"];
  const headings = ["Task", "#Sample", "State", "#Reward", "#Version", "#Attempts", ...texts, "Group"];
  const nothing = problem ? h("p.alert", problem) : note(cursor ? "None match so far." : "No rollouts match.");
  return [
    filterForm(splits, parameters),
    rollouts.length ? table(headings, rollouts.map((rollout) => row(rollout, hits[rollout.id]))) : nothing,
    h("nav.pager", { "aria-label": "More rollouts" },
      h("span", parameters.cursor && h("a", { href: linkWith({ cursor: null }) }, "First")),
      cursor && h("a", { href: linkWith({ cursor }) }, rollouts.length ? "Next" : "Look further")),
  ];
}

function row(rollout, hit) {
  return [
    rowLink(link("rollouts", rollout.id, { attempt: hit?.attempt }), briefId(rollout.task_id)),
    rollout.sample,
    [badge(rollout.state), rollout.excluded && badge("excluded")],
    figure(rollout.reward),
    rollout.policy_version ?? "–",
    rollout.attempt,
    ...(hit ? [excerpt(rollout, hit)] : inputAndOutcome(rollout)),
    h("a", { href: link("groups", rollout.id) }, "Compare"),
  ];
}

function inputAndOutcome({ task_id, input, output, error }) {
  // The row shows the task's id already.
  const values = Object.values(input).filter((value) => value !== task_id);
  return [
    h("span.line", brief(values.map((value) => brief(asText(value))).join(" · "))),
    h(error ? "span.line.bad" : "span.line", brief(error ? firstLine(error) : asText(output ?? ""))),
  ];
}

function excerpt(rollout, { attempt, part, excerpt: [before, match, after] }) {
  return h("div.text.excerpt",
    h("a", { href: link("rollouts", rollout.id, { attempt }) }, `In the ${part}`), ": ", before, h("mark", match), after);
}

function filterForm(splits, parameters) {
  const input = (name, text, more) => h("label", text, h("input", { name, value: parameters[name], ...more }));
  const select = (name, text, options) => h("label", text, h("select", { name, "aria-label": text },
    options.map(([value, shown = value]) => h("option", { value, selected: value === parameters[name] }, shown))));
  const anyOf = (name, known) => [["", "any"], ...[...new Set([...known, parameters[name]])].filter(Boolean).map((v) => [v])];
  return h("form.filters", { "data-action": "filter" },
    input("search", "Search transcripts and errors", { type: "search", maxlength: 500 }),
    select("state", "State", anyOf("state", STATES)),
    select("split", "Split", anyOf("split", splits)),
    input("task_id", "Task"),
    Object.entries(BOUNDS).map(([name, text]) => input(name, text, { type: "number", step: name.includes("reward") ? "any" : 1 })),
    select("descending", "Order", [["", "first added"], ["true", "last added"]]),
    h("button", "Filter"),
    h("span", Object.keys(parameters).length > 0 && h("a", { href: link("jobs", currentView().name) }, "Clear")),
    parameters.cause && h("p.note.text", `Cause: ${parameters.cause}`));
}
