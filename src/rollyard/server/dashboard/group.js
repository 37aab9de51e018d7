// A group's samples, side by side.

import { conversations, looseSteps, toolList, turns } from "./conversation.js";
import { h } from "./dom.js";
import { briefId, count, figure, plural, sameReward } from "./format.js";
import { link } from "./links.js";
import { badge, crumbs, fields, isOver, jobsCrumbs, note, paged, panel, rowLink } from "./parts.js";
import { agentReport, cutMark, exclusion, failure, verifierReport } from "./verdict.js";

export async function groupView(get, id) {
  const read = (member) => get(["rollouts", member, "transcript"]);
  const named = await read(id);
  const { rollout, group } = named;
  const [members, pager] = paged(group, 8, "samples");
  const samples = await Promise.all(members.map((member) => (member.id === id ? named : read(member.id))));
  // A trainer is not given the excluded ones, so they are no part of its baseline either.
  const counted = group.filter(({ excluded }) => excluded === null);
  const leftOut = counted.length < group.length && ` without the ${count(group.length - counted.length)} excluded`;
  const rewards = counted.map(({ reward }) => reward).filter((reward) => reward !== null);
  const mean = rewards.length ? rewards.reduce((sum, reward) => sum + reward, 0) / rewards.length : null;
  const openings = samples.map((sample) => sample.conversations[0]).filter(Boolean);
  const shared = sharedTurns(openings);
  const title = `Task ${briefId(rollout.task_id)}`;
  const content = [
    crumbs(...jobsCrumbs(rollout.namespace), [rollout.job, link("jobs", rollout.job_id)]),
    h("div.heading", h("h1.text", title), note(`${plural(group.length, "sample")}, mean reward ${figure(mean)}`, leftOut)),
    h("div.reading",
      h("div", shared.length > 0 && panel("Shared prompt", toolList(openings[0].tools), turns(shared, []))),
      panel("Input", fields(rollout.input))),
    pager,
    h("div.samples", samples.map((sample) => column(sample, mean, shared.length))),
  ];
  return { title: `${title} · ${rollout.job}`, live: !group.every(isOver), content };
}

/** The context that all of them start with. None if they were offered different tools. */
function sharedTurns(openings) {
  if (new Set(openings.map(({ tools }) => JSON.stringify(tools))).size > 1) return [];
  const first = openings[0]?.turns ?? [];
  const same = (turn, at) => openings.every(({ turns: theirs }) => JSON.stringify(theirs[at]) === JSON.stringify(turn));
  return first.slice(0, first.findIndex((turn, at) => turn.step !== null || !same(turn, at)));
}

function fromMean({ reward, excluded }, mean) {
  if (excluded !== null) return "not in the mean";
  const difference = sameReward(reward, mean) ? 0 : reward - mean;
  return `${difference < 0 ? "" : "+"}${figure(difference)} from the mean`;
}

function column(transcript, mean, shared) {
  const { rollout } = transcript;
  const { reward } = rollout;
  const others = looseSteps(transcript).length;
  const reported = agentReport(transcript);
  const name = `Sample ${rollout.sample}`;
  return h("section.panel", { "aria-label": name },
    h("div.speaker",
      h("h2", rowLink(link("rollouts", rollout.id), name)),
      badge(rollout.state),
      rollout.excluded !== null && badge("excluded"),
      reward !== null && [h("strong", figure(reward)), h("span.note", fromMean(rollout, mean))]),
    exclusion(rollout),
    cutMark(rollout),
    rollout.error && failure(rollout.error),
    verifierReport(transcript),
    conversations(transcript, shared),
    others > 0 && note(plural(others, "other step")),
    Object.keys(reported).length > 0 && fields(reported));
}
