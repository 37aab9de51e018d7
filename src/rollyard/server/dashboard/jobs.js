// Every job, newest first.

import { h } from "./dom.js";
import { count, elapsed, figure, moment } from "./format.js";
import { link } from "./links.js";
import { badge, finishedOf, note, paged, progress, rowLink, table } from "./parts.js";

export async function jobsView(get) {
  const [jobs, pager] = paged(await get(["jobs"]), 100, "jobs");
  const headings = ["Job", "Phase", "Progress", "#Finished", "#Failed", "#Mean reward", "#Time", "Created"];
  const list = jobs.length
    ? table(headings, jobs.map(row))
    : note("No jobs yet. Start one with ", h("code", "rollyard run"), " or ", h("code", "kubectl apply"), ".");
  return { title: "Jobs", live: true, content: [h("h1", "Jobs"), h("section.panel", list, pager)] };
}

function row(job) {
  const { counts } = job;
  const failures = link("jobs", job.job_id, { state: "failed" });
  return [
    rowLink(link("jobs", job.job_id), job.name),
    badge(job.phase),
    progress(counts),
    `${count(finishedOf(counts))} of ${count(counts.total)}`,
    counts.failed ? h("a.bad", { href: failures }, count(counts.failed)) : "0",
    figure(job.mean_reward),
    elapsed(job.created_at, job.finished_at),
    moment(job.created_at),
  ];
}
