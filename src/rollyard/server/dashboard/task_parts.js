// Pieces that the view by task and the comparison of two jobs share.

import { h } from "./dom.js";
import { briefId, count, figure, plural } from "./format.js";
import { currentView, link, linkWith } from "./links.js";
import { crumbs, finishedOf, jobsCrumbs, note, rowLink } from "./parts.js";

export const ROWS = 50;

/** Those of the link's parameters that the server knows. */
export const pick = (parameters, ...names) => Object.fromEntries(names.map((name) => [name, parameters[name]]));

export const jobCrumbs = (job) => crumbs(...jobsCrumbs(job.namespace), [job.name, link("jobs", job.job_id)]);

export const signed = (value) => (value > 0 ? `+${figure(value)}` : figure(value));

export const toned = (value) => h(value > 0 ? "span.gain" : value < 0 ? "span.bad" : "span", signed(value));

export const unrewardedText = ({ unrewarded }) =>
  Object.entries(unrewarded).map(([reason, rollouts]) => `${count(rollouts)} ${reason}`).join(", ");

/** A note if the server has yet to add up some of the job's finished rollouts, or else false. */
export function catchingUp(job, covered) {
  const finished = finishedOf(job.counts);
  return covered < finished && note(`Catching up: this covers ${count(covered)} of ${count(finished)} rollouts of ${job.name} so far.`);
}

/** Links that set one parameter, from `[value, text, count]`. The first is for no value. */
export function countTabs(name, label, choices) {
  const chosen = currentView().parameters[name] || null;
  return h("nav.tabs.counts", { "aria-label": label }, choices.map(([value, text, number]) =>
    h("a", { href: linkWith({ [name]: value, offset: null }), "aria-current": value === chosen && "true" }, `${text} ${count(number)}`)));
}

export function splitLinks({ split, splits }) {
  const others = splits.filter((name) => name !== split);
  return others.length > 0 && h("p.splits", "Split:", [...new Set([...splits, split])].map((name) =>
    (name === split ? h("strong", name) : h("a", { href: linkWith({ split: name, offset: null }) }, name))));
}

export const taskLink = (job, split, task) => link("tasks", job.job_id, { split, task_id: task.task_id });

export const taskCell = (job, split, task) =>
  h("div.task", rowLink(taskLink(job, split, task), briefId(task.task_id)), h("span.note.line", task.input));

/** A task's last groups, oldest first, after a link to the rest. */
export function groupLinks(job, split, task, most = Infinity) {
  const shown = task.latest_groups.slice(-most);
  const earlier = task.groups - shown.length;
  return h("div.groups",
    earlier > 0 && h("a", { href: taskLink(job, split, task) }, `${count(earlier)} earlier`),
    shown.map((group, at) => groupLink(group, earlier + at + 1)));
}

function groupLink(group, place) {
  const { mean_reward, policy_version, rewarded, samples } = group;
  const parts = [
    `Group ${count(place)}: ${count(rewarded)} of ${plural(samples, "rollout")} rewarded`,
    unrewardedText(group),
    policy_version !== null && `policy version ${policy_version}`,
  ];
  const attributes = { href: link("groups", group.rollout_id), "data-tip": parts.filter(Boolean).join(", ") };
  return h(rewarded < samples ? "a.group.partial" : "a.group", attributes,
    figure(mean_reward),
    policy_version !== null && h("small", ` v${policy_version}`));
}

export function pager(matching, noun) {
  const offset = Number(currentView().parameters.offset ?? 0);
  const end = Math.min(offset + ROWS, matching);
  const to = (text, start) => h("a", { href: linkWith({ offset: start > 0 ? start : null }) }, text);
  return (offset > 0 || end < matching) && h("nav.pager", { "aria-label": `More ${noun}` },
    h("span.note", offset < end && `${count(offset + 1)} to ${count(end)} of ${count(matching)} ${noun}`),
    offset > ROWS && to("First", 0),
    offset > 0 && to("Previous", Math.min(offset, matching) - ROWS),
    end < matching && to("Next", end),
    end + ROWS < matching && to("Last", matching - ROWS));
}
