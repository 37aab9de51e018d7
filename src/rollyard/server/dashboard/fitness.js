// Whether a job is fit to train on. The server counts, judges and words each check: see store/summaries/fitness.py.

import { h } from "./dom.js";
import { count, plural } from "./format.js";
import { link } from "./links.js";
import { folded, note, panel } from "./parts.js";

const DROPS_THAT_WARN = 0.1;

export function fitnessPanel(job, summary) {
  const checks = [...summary.fitness, ...Object.entries(job.consumers).map(staleDrops)].filter(({ total }) => total > 0);
  const found = checks.filter((check) => check.count > 0).sort((first, second) => second.warning - first.warning);
  const clear = checks.filter((check) => check.count === 0);
  const hasCopiedCalls = job.spec.model && (job.spec.rescoreOf || job.kept > 0);
  return panel("Fit to train on?",
    verdict(job, summary, found),
    h("div", hasCopiedCalls && note("Breaks and untrainable calls in copied episodes are counted only in the job that ran them.")),
    h("div", found.map(finding)),
    h("div", clear.length > 0 && folded(`${plural(clear.length, "check")} found nothing`,
      clear.map((check) => note(`${check.title}: ${share(check)}`)))));
}

function verdict(job, summary, found) {
  const warnings = found.filter((check) => check.warning).length;
  if (!job.spec.model) return h("p", "This job has no model, so it records no tokens to train on. Only its failures and rewards are checked.");
  if (warnings) return h("p.warning", h("strong", "Not as it is."), ` ${plural(warnings, "warning")} to look into first.`);
  if (!job.counts.succeeded || !summary.rollouts) return note("It is too early to say: no rollout has succeeded.");
  return h("p", h("strong", "Yes."), found.length ? " Nothing below is common enough for a warning." : " No check found anything.");
}

/** Of the groups that the consumer has taken or dropped. */
function staleDrops([name, { acknowledged, held, dropped }]) {
  const stale = dropped.stale ?? 0;
  const total = Object.values(dropped).reduce((sum, groups) => sum + groups, acknowledged + held);
  return {
    title: `Dropped as stale by ${name}`,
    count: stale,
    total,
    unit: "group",
    warning: stale / total >= DROPS_THAT_WARN,
    meaning: "They were more than max_staleness versions old when this consumer came to them, so their work was wasted.",
    advice: "Lower max_unconsumed, so that collection does not run so far ahead, or raise max_staleness.",
  };
}

const share = (check) => `${count(check.count)} of ${plural(check.total, check.unit)}`;

function finding(check) {
  const { title, unit, warning, meaning, advice, example, attempt } = check;
  const href = example && link(unit === "group" ? "groups" : "rollouts", example, { attempt });
  return h("div.finding",
    h("p.speaker",
      h("strong.text", title),
      h("span", share(check)),
      warning && h("span.badge.cancelled", "warning"),
      href && h("a", { href, "data-row": "", "aria-label": `Example of ${title}` }, "Example")),
    note(`${meaning} `, advice.split("`").map((part, at) => (at % 2 ? h("code", part) : part))));
}
