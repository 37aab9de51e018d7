// Every job, or those of a namespace, newest first.

import { h } from "./dom.js";
import { count, elapsed, figure, moment } from "./format.js";
import { link } from "./links.js";
import { crumbs, finishedOf, note, paged, progress, rowLink, table } from "./parts.js";
import { phaseBadge } from "./phase.js";

export async function jobsView(get, namespace) {
  const all = await get(["jobs"], { namespace });
  const [jobs, pager] = paged(all, 100, "jobs");
  const withNamespaces = !namespace && jobs.some((job) => job.namespace);
  const headings = ["Job", "Phase", "Progress", "#Finished", "#Failed", "#Mean reward", "#Time", "Created"];
  if (withNamespaces) headings.splice(1, 0, "Namespace");
  const list = jobs.length
    ? table(headings, jobs.map((job) => row(job, all, withNamespaces)))
    : note("No jobs yet. Start one with ", h("code", "rollyard run"), " or ", h("code", "kubectl apply"), ".");
  const title = namespace ? `Jobs in ${namespace}` : "Jobs";
  const content = [namespace ? crumbs(["Jobs", link()]) : null, h("h1", title), h("section.panel", list, pager)];
  return { title, live: true, content };
}

const namespaceLink = ({ namespace }) => (namespace ? h("a", { href: link("namespaces", namespace) }, namespace) : "");

/** `--resume` takes the newest job of a name. */
function resumeHint(job, all) {
  const newest = all.find(({ name, namespace }) => name === job.name && namespace === job.namespace);
  return h("div.note", newest === job ? ["Resume it with ", h("code", "--resume")] : "A newer job has its name");
}

function row(job, all, withNamespace) {
  const { counts } = job;
  const failures = link("jobs", job.job_id, { state: "failed" });
  return [
    rowLink(link("jobs", job.job_id), job.name),
    ...(withNamespace ? [namespaceLink(job)] : []),
    [phaseBadge(job), job.unattended_since && resumeHint(job, all)],
    progress(counts),
    `${count(finishedOf(counts))} of ${count(counts.total)}`,
    counts.failed ? h("a.bad", { href: failures }, count(counts.failed)) : "0",
    figure(job.mean_reward),
    elapsed(job.created_at, job.finished_at),
    moment(job.created_at),
  ];
}
