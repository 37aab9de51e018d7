// Why a rollout has its reward, and whether it counts. A rollout's page and its group's show the same.

import { h } from "./dom.js";
import { firstLine } from "./format.js";
import { fields, log, note } from "./parts.js";

export function failure(error) {
  const rest = error.message.slice(firstLine(error).length + 1);
  return h("section.panel.alert", { "aria-label": "Why it failed" },
    h("h2", `Why it failed: ${error.kind}`), h("p.text", firstLine(error)), rest && log(rest));
}

export const exclusion = ({ excluded }) => excluded !== null && h("p.warning.text", `Excluded from training: ${excluded}`);

export const cutMark = ({ truncated }) => truncated && h("p.warning", "A length limit cut one of its replies.");

/** The attempt that judged the agent's last, if there is one. */
const lastVerifier = ({ attempts }) => (attempts.at(-1)?.stage === "verifier" ? attempts.at(-1) : null);

/** From the agent's last attempt, since among a rollout's metrics the verifier's replace the agent's of the same name. */
export function agentReport({ attempts }) {
  const { output = null, metrics = {} } = attempts.findLast(({ stage }) => stage === "agent")?.result ?? {};
  return { ...(output !== null && { output }), ...(Object.keys(metrics).length > 0 && { metrics }) };
}

export function verifierReport(transcript) {
  const attempt = lastVerifier(transcript);
  if (!attempt) return null;
  const { output = null, metrics = {} } = attempt.result ?? {};
  const parts = [
    output !== null && [note("Output"), fields(output)],
    Object.keys(metrics).length > 0 && [note("Metrics"), fields(metrics)],
    attempt.log && [note("Log"), log(attempt.log)],
  ].filter(Boolean);
  return h("section.verifier", { "aria-label": "Verifier" },
    h("h3", attempt.attempt > 1 ? `Verifier, attempt ${attempt.attempt}` : "Verifier"),
    attempt.error && h("p.bad.text", firstLine(attempt.error)),
    attempt.notes.map((text) => h("p.warning.text", text)),
    parts.length > 0 ? parts : note(attempt.ended_at ? "It gave no output, metrics or log." : "It has not ended."));
}
