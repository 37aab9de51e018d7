// One rollout: what it was given, what was said, and how it ended.

import { request } from "./api.js";
import { conversations, otherSteps } from "./conversation.js";
import { h } from "./dom.js";
import { brief, briefId, count, elapsed, figure, firstLine, moment, plural } from "./format.js";
import { currentView, link, linkWith } from "./links.js";
import { badge, crumbs, facts, fields, isOver, jobsCrumbs, log, note, panel, written } from "./parts.js";
import { tokens } from "./tokens.js";
import { agentReport, cutMark, exclusion, failure, verifierReport } from "./verdict.js";

const PREVIEW_BYTES = 1 << 20;
const NEIGHBOURS = 16;

export async function rolloutView(get, id, { attempt, view, artifact, from }) {
  const tokenQuery = view === "tokens" && { tokens: true, first_sequence: Math.max(Number.parseInt(from) || 0, 0) };
  const transcript = await get(["rollouts", id, "transcript"], { attempt, ...tokenQuery });
  const { rollout, attempts } = transcript;
  const title = `Task ${briefId(rollout.task_id)}, sample ${rollout.sample}`;
  const tab = (name, text) =>
    h("a", { href: linkWith({ view: name, from: null }), "aria-current": name === (view ?? null) && "page" }, text);
  const shown = attempts[transcript.attempt - 1];
  const content = [
    crumbs(...jobsCrumbs(rollout.namespace), [rollout.job, link("jobs", rollout.job_id)]),
    h("div.heading", h("h1.text", title), badge(rollout.state), h("code.note", rollout.id)),
    h("div.reading",
      h("div",
        h("div", rollout.error && failure(rollout.error)),
        h("div", Object.hasOwn(rollout.artifacts, artifact) && await preview(rollout, artifact)),
        h("section.panel", { "aria-label": "Steps" },
          h("nav.tabs", { "aria-label": "Ways to read it" },
            tab(null, "Conversation"), tab("tokens", "Tokens"), shown && h("span.note", attemptName(shown))),
          h("div", transcript.not_trained && h("p.not-trained.text", `Not trained: ${transcript.not_trained}`)),
          shown ? stepsOf(transcript, view) : note("It has had no attempt.")),
        attempts.length > 0 && panel("Attempts", attempts.map((each, at) => attemptEntry(each, at + 1, transcript)))),
      h("aside", outcome(transcript), samples(transcript), panel("Input", fields(rollout.input)), artifacts(rollout))),
  ];
  return { title: `${title} · ${rollout.job}`, live: !isOver(rollout), content };
}

function stepsOf(transcript, view) {
  if (view === "tokens") return tokens(transcript);
  return h("div", conversations(transcript), otherSteps(transcript));
}

const attemptName = ({ stage, attempt }) => `${stage} attempt ${attempt}`;

function attemptOutcome({ error, ended_at, result }) {
  if (error) return firstLine(error);
  if (!ended_at) return "running";
  return typeof result?.reward === "number" ? `reward ${figure(result.reward)}` : "ended";
}

function attemptEntry(attempt, place, transcript) {
  const { error, ended_at } = attempt;
  const href = linkWith({ attempt: place, from: null });
  return h("div.attempt",
    h("div.speaker",
      h("a", { href, "data-row": "", "aria-current": place === transcript.attempt && "true" }, attemptName(attempt)),
      h(error ? "span.bad.text" : "span", attemptOutcome(attempt)),
      h("span.note", `${elapsed(attempt.started_at, ended_at)} from ${moment(attempt.started_at)}`)),
    attempt.notes.map((text) => h("p.warning.text", text)),
    attempt.log
      ? h("details", { open: transcript.rollout.error ? null : "" }, h("summary", "Log"), log(attempt.log))
      : note(ended_at ? "It printed nothing." : "Its log comes when it ends."));
}

function outcome(transcript) {
  const { rollout } = transcript;
  return panel("Result",
    facts(
      ["Reward", figure(rollout.reward)],
      ["Version", rollout.policy_version ?? "–"],
      ["Split", brief(rollout.split, 24)]),
    rollout.kept_from && h("p.text", `Kept from an earlier job's rollout ${rollout.kept_from}`),
    exclusion(rollout),
    cutMark(rollout),
    fields({ "stop reason": rollout.stop_reason ?? "–", ...agentReport(transcript) }),
    verifierReport(transcript));
}

function samples({ group, rollout }) {
  if (group.length < 2) return null;
  const from = Math.max(Math.min(rollout.sample - NEIGHBOURS / 2, group.length - NEIGHBOURS), 0);
  const { view } = currentView().parameters;
  const chips = group.slice(from, from + NEIGHBOURS).map(({ id, state, reward, excluded }, at) => {
    const standing = excluded === null ? state : "excluded";
    const tip = `Sample ${from + at}: ${standing}, reward ${figure(reward)}`;
    const attributes = { href: link("rollouts", id, { view }), "aria-current": id === rollout.id && "page", "aria-label": tip, "data-tip": tip };
    return h(`a.badge.${standing}`, attributes, reward === null ? standing : figure(reward));
  });
  return panel("Group", h("div.chips", chips), h("a", { href: link("groups", rollout.id) }, `Compare ${count(group.length)} samples`));
}

function artifacts(rollout) {
  const entries = Object.entries(rollout.artifacts).map(([name, size]) =>
    h("div.speaker", h("a.text", { href: linkWith({ artifact: name }) }, name), h("span.note", plural(size, "byte"))));
  return entries.length > 0 && panel("Artifacts", entries);
}

const fetchArtifact = (id, name) => request(["rollouts", id, "artifacts", name]);

async function preview(rollout, name) {
  const small = rollout.artifacts[name] <= PREVIEW_BYTES;
  const text = small ? await (await fetchArtifact(rollout.id, name)).text() : null;
  return h("section.panel", { "aria-label": name, "data-reveal": "" },
    h("h2", name),
    h("form.speaker", { "data-action": "download" }, h("button", "Download"), h("a", { href: linkWith({ artifact: null }) }, "Close")),
    text === null || /[\0\ufffd]/.test(text) ? note("It is not text, or too large to show.") : h("div.code", written(text)));
}

export async function downloadArtifact() {
  const { name: id, parameters: { artifact } } = currentView();
  const href = URL.createObjectURL(await (await fetchArtifact(id, artifact)).blob());
  h("a", { href, download: artifact.split("/").at(-1) }).click();
  URL.revokeObjectURL(href);
}
