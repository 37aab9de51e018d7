// An attempt as a trainer sees it: sequences of tokens, with their loss mask and logprobs.

import { callFacts, contextTurn } from "./conversation.js";
import { h } from "./dom.js";
import { count, figure, plural } from "./format.js";
import { folded, note, paged, written } from "./parts.js";
import { legend, sampledTokens, startShading } from "./shading.js";

// A longer context is the history that an earlier sequence has shown.
const UNFOLDED_MESSAGES = 8;
const TRAINER_CHOOSES = "A trainer may still leave this rollout out: if it has no reward or is of another split, "
  + "or if its group has a failure, has equal rewards, or came from weights that are stale or were rolled back.";

export function tokens(transcript) {
  const { sequences, sequence_outlines, sequences_per_page, steps, not_trained } = transcript;
  const reasons = steps.map((step) => step.untrainable_reason).filter(Boolean);
  const [shown, pager] = paged([...sequence_outlines.entries()], sequences_per_page, "sequences");
  startShading();
  return h(not_trained ? "article.untrained" : "article",
    sequences.length ? legend(!not_trained) : note("This attempt has no tokens to train on."),
    sequences.length > 0 && !not_trained && note(TRAINER_CHOOSES),
    reasons.length > 0 && h("p.warning", `${plural(reasons.length, "call")} left out: ${[...new Set(reasons)].join("; ")}`),
    pager,
    shown.map(([index, outline], at) => [heading(index, outline, !not_trained), sequence(sequences[at], transcript)]));
}

function heading(index, { tokens: length, sampled, break_cause, why, advice }, trained) {
  const masked = trained ? `${count(sampled)} with mask 1` : `${count(sampled)} sampled, none trained`;
  return [
    h("h3", `Sequence ${index + 1}: ${plural(length, "token")}, ${masked}`),
    break_cause && h("p.break", h("span.warning", `A new sequence began: ${why}`), " (", h("code", break_cause), "). ", advice),
  ];
}

function sequence(runs, transcript) {
  let length = 0;
  return runs.map((run) => {
    const start = length;
    length += run.token_ids.length;
    return run.logprobs ? sampledRun(run, start, transcript) : contextRun(run, transcript);
  });
}

const contextRun = (run, { conversations }) => h("div.run.masked",
  h("div.speaker", h("strong", `${plural(run.token_ids.length, "token")} of context, mask 0`)),
  run.text === null ? addedMessages(run.added, conversations) : h("div.code", written(run.text)),
  folded("Token ids", h("div.text.code", run.token_ids.join(" "))));

/** Engines spell only the tokens that they sample, so without a tokenizer the messages stand in for the text. */
function addedMessages(added, conversations) {
  if (!added) return note("Its text is not known without the model's tokenizer.");
  if (!added.turns.length) return note("It adds no message.");
  const label = `It adds ${plural(added.turns.length, "message")}, shown without the chat template, tool definitions or reasoning`;
  const messages = added.turns.map((number) => contextTurn(conversations[added.conversation].turns[number]));
  return messages.length > UNFOLDED_MESSAGES ? folded(label, messages) : [note(label), messages];
}

function sampledRun(run, start, { steps, not_trained }) {
  const mean = run.logprobs.reduce((sum, logprob) => sum + logprob, 0) / run.logprobs.length;
  return h("div.run",
    h("div.speaker",
      h("strong", not_trained ? "sampled, not trained" : "sampled"),
      callFacts(steps[run.step]),
      h("span.note", `mean logprob ${figure(mean)}`)),
    sampledTokens(run, start, !not_trained));
}
