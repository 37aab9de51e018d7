// What went wrong in a job, by cause: failed rollouts, attempts that were retried, and exclusions.

import { h } from "./dom.js";
import { brief, count, plural } from "./format.js";
import { link } from "./links.js";
import { folded, note, panel, rowLink, table } from "./parts.js";

const SHOWN = 8;
const OTHER_CAUSES = "other causes";

/** `filtered` makes a link to the job's rollouts. */
export function failurePanels({ failures, retries, exclusions }, filtered) {
  const failedBy = (cause) => filtered({ state: "failed", cause: cause === OTHER_CAUSES ? null : cause });
  const headings = ["Kind", "Cause", "For example", "Read"];
  return [
    causePanel("Failures", ["#Rollouts", ...headings],
      failures.map((each) => failureRow(each, h("a.text", { href: failedBy(each.cause) }, each.cause)))),
    causePanel("Retried attempts", ["#Attempts", ...headings],
      retries.map((each) => failureRow(each, h("span.text", each.cause))),
      note(`${plural(sum(retries), "attempt")} of the finished rollouts failed or got lost, and had to be made again.`)),
    causePanel("Exclusions", ["#Rollouts", "Reason", "For example", "Read"],
      exclusions.map(exclusionRow),
      note(`Consumers and the formats for training leave out ${plural(sum(exclusions), "rollout")}. The figures on this page do not.`)),
  ];
}

const sum = (causes) => causes.reduce((total, each) => total + each.count, 0);

const quoted = (lines) => lines.filter(Boolean).map((line) => h("div.text.code", brief(line, 240)));

function failureRow({ kind, cause, count: times, example, attempt, message, log_line }, shownCause) {
  const details = quoted([!cause.includes(message) && message, !message.includes(log_line) && log_line]);
  return [count(times), kind, shownCause, details, rowLink(link("rollouts", example, { attempt }), "Example")];
}

function exclusionRow({ reason, count: times, example, message }) {
  const details = quoted([message !== reason && message]);
  return [count(times), h("span.text", reason), details, rowLink(link("rollouts", example), "Example")];
}

function causePanel(title, headings, rows, remark) {
  const rest = rows.slice(SHOWN);
  return h("div.causes", rows.length > 0 && panel(title,
    remark,
    table(headings, rows.slice(0, SHOWN)),
    rest.length > 0 && folded(plural(rest.length, "more cause"), table(headings, rest))));
}
