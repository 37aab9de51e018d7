// An attempt as a trainer sees it: sequences of tokens, with their loss mask and logprobs.

import { callFacts } from "./conversation.js";
import { h } from "./dom.js";
import { count, figure, plural } from "./format.js";
import { folded, note } from "./parts.js";

// A token's shade is how many of these its probability is below.
const PROBABILITIES = [0.9, 0.5, 0.1, 0.01];

export function tokens({ sequences, steps }) {
  const reasons = steps.map((step) => step.untrainable_reason).filter(Boolean);
  return [
    sequences.length ? legend() : note("This attempt has no tokens to train on."),
    reasons.length > 0 && h("p.warning", `${plural(reasons.length, "call")} left out: ${[...new Set(reasons)].join("; ")}`),
    sequences.map((runs, index) => sequence(runs, index, steps)),
  ];
}

const legend = () => h("p.legend",
  "Mask 1, by probability",
  [...PROBABILITIES.map((least) => `≥ ${least}`), `< ${PROBABILITIES.at(-1)}`].map((text, shade) => h(`span.token.shade-${shade}`, text)),
  h("span.token.masked", "Mask 0"));

function sequence(runs, index, steps) {
  let length = 0;
  let sampled = 0;
  const blocks = runs.map((run) => {
    const start = length;
    length += run.token_ids.length;
    sampled += run.logprobs?.length ?? 0;
    return run.logprobs ? sampledRun(run, start, steps[run.step]) : contextRun(run);
  });
  return [h("h3", `Sequence ${index + 1}: ${plural(length, "token")}, ${count(sampled)} with mask 1`), blocks];
}

// Engines spell only the tokens that they sample.
const contextRun = ({ token_ids }) =>
  h("div.run.masked", folded(`${plural(token_ids.length, "token")} of context, mask 0`, h("div.text.code", token_ids.join(" "))));

function sampledRun({ token_ids, texts, logprobs }, start, call) {
  const spans = token_ids.map((id, at) => {
    const probability = Math.exp(logprobs[at]);
    const shade = PROBABILITIES.filter((least) => probability < least).length;
    const tip = `id ${id} at ${start + at} · logprob ${figure(logprobs[at])} · probability ${figure(probability)} · mask 1`;
    return h(`span.token.shade-${shade}`, { "data-tip": tip }, texts?.[at] ? texts[at].replaceAll("\n", "↵\n") : `⟨${id}⟩`);
  });
  const mean = logprobs.reduce((sum, logprob) => sum + logprob, 0) / logprobs.length;
  return h("div.run",
    h("div.speaker", h("strong", "sampled"), callFacts(call), h("span.note", `mean logprob ${figure(mean)}`)),
    h("div.text.code", { tabindex: 0, role: "group", "aria-label": "Sampled tokens", "data-roving": "" }, spans));
}
