// A job's phase, and what the phase alone would hide: that many rollouts failed, or that nothing is running it.

import { h } from "./dom.js";
import { count, moment, plural } from "./format.js";
import { link } from "./links.js";
import { badge } from "./parts.js";

// store/summaries/fitness.py has the first share too.
const MANY_FAILED = 0.2;
const MOST_FAILED = 0.5;

const failedShare = ({ failed, succeeded }) => failed / (failed + succeeded || 1);

export function phaseBadge({ phase, counts, unattended_since }) {
  if (unattended_since) return h("span.badge.cancelled", "Nothing is running it");
  const share = failedShare(counts);
  if (share < MANY_FAILED || phase === "Failed") return badge(phase);
  // Rounded down, so that 100% means all.
  const percent = Math.floor((100 * counts.failed) / (counts.failed + counts.succeeded));
  return h(`span.badge.${share >= MOST_FAILED ? "failed" : "cancelled"}`, `${phase}, ${percent}% failed`);
}

export function phaseWarnings(job) {
  const { failed, succeeded } = job.counts;
  return [
    job.unattended_since && howToResume(job),
    failedShare(job.counts) >= MANY_FAILED && h("p.alert",
      h("strong", `${count(failed)} of ${plural(failed + succeeded, "rollout")} failed.`),
      " The rewards on this page leave them out. ",
      h("a", { href: link("jobs", job.job_id, { state: "failed" }) }, "List them")),
  ];
}

function howToResume({ name, spec, unattended_since }) {
  const command = spec.rescoreOf ? `rollyard rescore ${spec.rescoreOf} JOB.yaml` : "rollyard run JOB.yaml";
  return h("p.alert",
    h("strong", "Nothing is running this job."),
    ` No runner has been heard from since ${moment(unattended_since)}. Finished rollouts are kept.`,
    " To go on, repeat the command that started it, as in ", h("code.text", `${command} --resume`),
    `, which continues the newest job named ${name}. Or start your own runner again.`);
}
