// A job's tasks over all their groups, or with `task_id` the groups of one.

import { h } from "./dom.js";
import { brief, briefId, count, figure, plural } from "./format.js";
import { link, linkWith } from "./links.js";
import { facts, note, panel, rowLink, table } from "./parts.js";
import { ROWS, catchingUp, countTabs, groupLinks, jobCrumbs, pager, pick, splitLinks, taskCell, toned, unrewardedText } from "./task_parts.js";

const OUTCOMES = {
  always: { text: "Always solved", tone: "succeeded" },
  mixed: { text: "Mixed", tone: "running" },
  never: { text: "Never solved", tone: "failed" },
  no_reward: { text: "No reward", tone: "queued" },
};
const COLUMNS = {
  task_id: "Task",
  outcome: "Outcome",
  solved: "#Solved",
  mean_reward: "#Mean reward",
  change: "#Change",
  unrewarded: "Not counted",
  groups: "Groups, oldest first",
};

export async function tasksView(get, id, parameters) {
  const job = await get(["jobs", id]);
  const view = await (parameters.task_id ? oneTask : allTasks)(get, job, parameters);
  const behind = catchingUp(job, view.page.rollouts);
  const content = [
    jobCrumbs(job),
    h("div.heading",
      h("h1.text", view.title),
      parameters.task_id ? h("a", { href: link("tasks", job.job_id, { split: view.page.split }) }, "All tasks") : null),
    h("div", behind),
    view.content,
  ];
  return { title: `${view.title} · ${job.name}`, canonicalName: job.job_id, live: !job.finished_at, behind: Boolean(behind), content };
}

async function allTasks(get, job, parameters) {
  const query = pick(parameters, "split", "solved_reward", "outcome", "search", "sort", "descending", "offset");
  const page = await get(["jobs", job.job_id, "task-summaries"], { ...query, limit: ROWS });
  const total = Object.values(page.outcomes).reduce((sum, tasks) => sum + tasks);
  const choices = Object.entries(OUTCOMES).map(([outcome, { text }]) => [outcome, text, page.outcomes[outcome]]);
  const content = h("section.panel.by-task", { "aria-label": "Tasks" },
    h("div", splitLinks(page)),
    explanation(page, parameters),
    h("form.filters", { "data-action": "filter" },
      h("label", "Task id contains", h("input", { name: "search", value: parameters.search })),
      h("label", "Solved from reward",
        h("input", { name: "solved_reward", type: "number", step: "any", value: parameters.solved_reward, placeholder: page.solved_reward })),
      h("input", { name: "offset", type: "hidden" }),
      h("button", "Apply")),
    countTabs("outcome", "Tasks by outcome", [[null, "All", total], ...choices]),
    page.tasks.length
      ? table(headings(parameters), page.tasks.map((task) => taskRow(job, page.split, task)))
      : note(total ? "No tasks match." : "No rollout of this split has finished."),
    pager(page.matching, "tasks"));
  return { title: "Tasks", page, content };
}

function explanation({ solved_reward }, parameters) {
  const isHighest = !parameters.solved_reward && solved_reward !== 1;
  return note(
    h("strong", `A rollout is solved if its reward is at least ${solved_reward}`),
    isHighest ? ", the highest in this split, whose rewards go outside -1 to 1. " : ". ",
    "Rollouts that failed, were cancelled, have no reward or were excluded are not counted, as solved or as unsolved. ",
    "Each group shows its mean reward and policy version, and is dashed if some of its rollouts are not counted or not finished. ",
    "Change is the last group's mean less the first's.");
}

function taskRow(job, split, task) {
  const { text, tone } = OUTCOMES[task.outcome];
  return [
    taskCell(job, split, task),
    h(`span.badge.${tone}`, text),
    task.rewarded ? `${count(task.solved)} of ${count(task.rewarded)}` : "–",
    figure(task.mean_reward),
    toned(task.change),
    unrewardedText(task),
    groupLinks(job, split, task),
  ];
}

/** Each is a link that sorts by its column, or turns the order round. */
function headings({ sort = "task_id", descending }) {
  const order = descending === "true" ? "descending" : "ascending";
  return Object.entries(COLUMNS).map(([name, text]) => {
    const turnsRound = name === sort && order === "ascending";
    const href = linkWith({ sort: name, descending: turnsRound ? "true" : null, offset: null });
    return { text, href, order: name === sort && order };
  });
}

async function oneTask(get, job, parameters) {
  const query = pick(parameters, "split", "task_id", "offset");
  const page = await get(["jobs", job.job_id, "group-summaries"], { ...query, limit: ROWS });
  const { task, split } = page;
  const title = `Task ${briefId(parameters.task_id)}`;
  if (!task) return { title, page, content: h("section.panel", note(`No rollout of this task has finished in the split ${split}.`)) };
  const rows = page.groups.map((group, at) => [
    rowLink(link("groups", group.rollout_id), `Group ${count(Number(parameters.offset ?? 0) + at + 1)}`),
    figure(group.mean_reward),
    group.policy_version ?? "–",
    `${count(group.rewarded)} of ${count(group.samples)}`,
    unrewardedText(group),
  ]);
  const content = [
    h("section.panel",
      facts(
        ["Mean reward", figure(task.mean_reward), `over ${plural(task.rewarded, "rollout")}`],
        ["Change", toned(task.change), "from the first group to the last"],
        ["Groups", count(task.groups), `in the split ${brief(split, 24)}`]),
      h("p.note.text", task.input),
      h("a", { href: link("jobs", job.job_id, { split, task_id: task.task_id }) }, "Its rollouts")),
    panel("Groups", table(["Group", "#Mean reward", "#Policy version", "#Rewarded", "Not counted"], rows), pager(page.matching, "groups")),
  ];
  return { title, page, content };
}
