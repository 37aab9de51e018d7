// One job: how it is going, why rollouts fail, and the rollouts.

import { rewardByVersion, rewardHistogram, throughput, timeSpent } from "./charts.js";
import { h } from "./dom.js";
import { failurePanels } from "./failures.js";
import { fitnessPanel } from "./fitness.js";
import { brief, count, elapsed, figure, firstLine, moment, plural } from "./format.js";
import { link } from "./links.js";
import * as parts from "./parts.js";
import { phaseBadge, phaseWarnings } from "./phase.js";
import { findRollouts, rolloutTable } from "./table.js";

const { note, panel } = parts;

/** `given` is an id, a name, or `namespace/name`. */
export async function jobView(get, given, parameters) {
  const [, namespace, name] = given.match(/^(?:(.+)\/)?(.+)$/s);
  const job = await get(["jobs", name], { namespace });
  const [summary, found] = await Promise.all([get(["jobs", job.job_id, "summary"]), findRollouts(get, job, parameters)]);
  const finished = parts.finishedOf(job.counts);
  const behind = summary.rollouts < finished;
  const filtered = (filters) => link("jobs", job.job_id, filters);
  const content = [
    parts.crumbs(...parts.jobsCrumbs(job.namespace)),
    h("div.heading", h("h1", job.name), phaseBadge(job), h("code.note", job.job_id),
      h("nav.views", { "aria-label": "Other views of this job" },
        h("a", { href: link("tasks", job.job_id) }, "By task"),
        h("a", { href: link("compare", job.job_id) }, "Compare with another job"))),
    h("section.panel", parts.progress(job.counts), headline(job, summary), remarks(job, summary)),
    h("div", behind && note(`What follows covers ${count(summary.rollouts)} of ${count(finished)} rollouts so far.`)),
    h("div.charts",
      panel("Reward by policy version", rewardByVersion(summary.reward_by_version, filtered)),
      panel("Rewards", rewardHistogram(summary.rewards, filtered)),
      panel("Throughput", throughput(summary.throughput)),
      panel("Where the time goes", timeSpent(summary.time_spent))),
    failurePanels(summary, filtered),
    fitnessPanel(job, summary),
    panel("Rollouts", rolloutTable(found, summary.splits, parameters)),
    h("section.panel", parts.folded("Spec", parts.fields(job.spec))),
  ];
  return { title: job.name, canonicalName: job.job_id, live: !job.finished_at, behind, content };
}

function headline(job, summary) {
  const { counts, usage } = job;
  const untrainable = usage.untrainable_calls ? `, ${count(usage.untrainable_calls)} not trainable` : "";
  const solved = Object.entries(summary.pass_at_k).slice(0, 3).map(([split, passAtK]) => {
    const [first, ...rest] = Object.entries(passAtK).map(([k, rate]) => [`pass@${k}`, rate.toFixed(3)]);
    const name = summary.splits.length > 1 ? `${first[0]}, ${brief(split, 24)}` : first[0];
    return [name, first[1], rest.at(-1)?.join(" ")];
  });
  return parts.facts(
    ["Finished", `${count(parts.finishedOf(counts))} of ${count(counts.total)}`, parts.countsText(counts)],
    ["Mean reward", figure(job.mean_reward), `over ${plural(job.rewarded, "rollout")}`],
    ...solved,
    usage.model_calls && ["Sampled tokens", count(usage.completion_tokens), `in ${plural(usage.model_calls, "call")}${untrainable}`],
    ["Time", elapsed(job.created_at, job.finished_at), `from ${moment(job.created_at)}`],
  );
}

function remarks(job, summary) {
  const consumers = Object.entries(job.consumers).map(([name, consumer]) => {
    const { acknowledged, held, ready, dropped, rerun, given_up, at_cap } = consumer;
    const byReason = (counts, what) =>
      Object.entries(counts).map(([reason, groups]) => `, ${count(groups)} ${what} (${reason})`).join("");
    const drops = byReason(dropped, "dropped") + byReason(rerun, "run again") + byReason(given_up, "given up");
    const groups = `${plural(acknowledged, "group")} acknowledged, ${count(held)} held, ${count(ready)} ready${drops}`;
    return note(`Consumer ${name}: ${groups}.`, at_cap && " Its cap holds collection back.");
  });
  const source = job.spec.rescoreOf;
  return h("div.remarks",
    phaseWarnings(job),
    job.message && h("p.alert.text", job.message),
    source && note("It scores again the episodes of job ", h("a", { href: link("jobs", source) }, source), "."),
    !job.closed && !job.finished_at && note(source ? "It is still copying them." : "It is open for more tasks."),
    job.last_error && !summary.failures.length && !(job.finished_at && summary.retries.length) &&
      parts.folded(`An attempt failed: ${brief(firstLine(job.last_error))}`, parts.log(job.last_error.message)),
    consumers);
}
