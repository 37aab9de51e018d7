// Two jobs side by side, on the tasks that they share.

import { h } from "./dom.js";
import { briefId, count, figure, moment, plural } from "./format.js";
import { link, linkWith } from "./links.js";
import { facts, note, paged, panel, rowLink, table } from "./parts.js";
import { ROWS, catchingUp, countTabs, groupLinks, jobCrumbs, pager, pick, signed, splitLinks, taskCell, toned, unrewardedText } from "./task_parts.js";

const CHANGES = { better: "Better", worse: "Worse", same: "The same" };
const GROUPS_SHOWN = 3;

export async function compareView(get, id, parameters) {
  const job = await get(["jobs", id]);
  if (!parameters.with) return chooser(job, await get(["jobs"]));
  const other = await get(["jobs", parameters.with]);
  // A name may pass to a newer job, so a copied link must hold the id.
  if (parameters.with !== other.job_id) history.replaceState(history.state, "", linkWith({ with: other.job_id }));
  const query = { ...pick(parameters, "split", "match", "change", "offset"), other: other.job_id, limit: ROWS };
  const found = await get(["jobs", job.job_id, "comparison"], query);
  const behind = [catchingUp(job, found.rollouts), catchingUp(other, found.other_rollouts)].filter(Boolean);
  const live = !job.finished_at || !other.finished_at;
  // Running a job again gives another of the same name.
  const names = [job, other].map(({ name, job_id }) => (job.name === other.name ? `${name} (${job_id.slice(0, 8)})` : name));
  const compared = found.changes.better + found.changes.worse + found.changes.same;
  const choices = Object.entries(CHANGES).map(([change, text]) => [change, text, found.changes[change]]);
  const title = `${names[0]} against ${names[1]}`;
  const content = [
    jobCrumbs(job),
    h("div.heading",
      h("h1.text", names[0], " against ", h("a", { href: link("jobs", other.job_id) }, names[1])),
      h("a", { href: link("compare", other.job_id, { ...pick(parameters, "split", "match"), with: job.job_id }) }, "Swap"),
      h("a", { href: link("compare", job.job_id) }, "Choose another")),
    h("div", behind),
    h("section.panel.by-task", { "aria-label": "Difference" },
      h("div", splitLinks(found)),
      headline(found, compared, names),
      h("p.text", verdict(found, compared, names)),
      h("div", live && note("A job has not finished. Tasks that finish early may not be like the rest.")),
      h("div", differentInputs(found, parameters.match === "id")),
      leftOut(found, names),
      method(found)),
    h("section.panel.by-task", { "aria-label": "Shared tasks" },
      countTabs("change", "Tasks by change", [[null, "All", compared], ...choices]),
      found.pairs.length ? pairTable(job, other, found, names) : note("No tasks match."),
      pager(found.matching, "tasks")),
  ];
  return { title, canonicalName: job.job_id, live, behind: behind.length > 0, content };
}

function chooser(job, jobs) {
  const [others, more] = paged(jobs.filter(({ job_id }) => job_id !== job.job_id), 100, "jobs");
  const rows = others.map((other) => [
    [rowLink(linkWith({ with: other.job_id, from: null }), other.name), other.namespace !== job.namespace && note(other.namespace)],
    count(other.rewarded),
    figure(other.mean_reward),
    moment(other.created_at),
  ]);
  const list = rows.length ? table(["Job", "#Rewarded rollouts", "#Mean reward", "Created"], rows) : note("There is no other job yet.");
  const title = `Compare ${job.name}`;
  const content = [jobCrumbs(job), h("h1.text", title), panel("Choose the job to compare it with", list, more)];
  return { title, canonicalName: job.job_id, live: true, content };
}

function headline({ mean_reward, other_mean_reward, difference, interval }, compared, names) {
  return facts(
    [names[0], figure(mean_reward), "mean reward"],
    [names[1], figure(other_mean_reward), "mean reward"],
    ["Difference", signed(difference), `over ${plural(compared, "shared task")}`],
    ["95% interval", interval ? `${signed(interval.low)} to ${signed(interval.high)}` : "–", "paired by task"]);
}

function verdict({ interval }, compared, [name, otherName]) {
  if (compared === 0) return "No task of this split has a reward in both jobs, so there is nothing to compare.";
  if (compared === 1) return "One task gives no interval: it says nothing of how tasks vary.";
  if (!interval) {
    const share = Number((100 * (1 - 0.05 ** (1 / compared))).toPrecision(2));
    return `No task differs, so there is no interval. At 95% confidence, up to ${share}% of tasks like these could still differ.`;
  }
  if (interval.low > 0) return `${name} scores higher than ${otherName}: the whole interval is above 0.`;
  if (interval.high < 0) return `${name} scores lower than ${otherName}: the whole interval is below 0.`;
  return "The interval includes 0, so these tasks do not show which job is better.";
}

function differentInputs({ different_input }, byId) {
  const [consequence, match, offer] = byId
    ? ["They are paired by id all the same, which is wrong if the ids are only positions in different files.", null, "Pair by input"]
    : ["Tasks are paired only if their inputs are the same, since a default id is only a position in a file.", "id", "Pair by id instead"];
  return different_input > 0 && h("p.warning",
    `The jobs have different inputs for ${plural(different_input, "task id")}. ${consequence} `,
    h("a", { href: linkWith({ match, offset: null }) }, offer));
}

const leftOut = ({ only_here, only_other, unrewarded }, names) =>
  h("p.note.text", `Left out: ${plural(only_here, "task")} only in ${names[0]}, ${count(only_other)} only in ${names[1]}, `,
    `and ${count(unrewarded)} in both that lack a reward in one or both.`);

const method = ({ interval }) =>
  note("Each task counts once, with the mean reward of all its groups. Failed, cancelled, unscored and excluded rollouts are not counted. ",
    interval?.widened && "Few tasks stand apart from the rest, so the interval may be wider than Student's paired interval.");

function pairTable(job, other, { pairs, split }, names) {
  const side = (owner, task, remark) =>
    [groupLinks(owner, split, task, GROUPS_SHOWN), h("div.note", [remark, unrewardedText(task)].filter(Boolean).join(", "))];
  const rows = pairs.map((pair) => [
    taskCell(job, split, pair.task),
    toned(pair.difference),
    figure(pair.task.mean_reward),
    figure(pair.other.mean_reward),
    side(job, pair.task),
    side(other, pair.other, pair.other.task_id !== pair.task.task_id && `as task ${briefId(pair.other.task_id, 40)}`),
  ]);
  return table(["Task", "#Difference", ...names.map((name) => `#${name}`), ...names.map((name) => `Groups of ${name}`)], rows);
}
