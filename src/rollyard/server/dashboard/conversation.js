// An attempt's messages, and its steps that are not messages.

import { h } from "./dom.js";
import { asText, count, duration, figure, plural } from "./format.js";
import { fields, folded, note, paged, table, written } from "./parts.js";

const ROLES = new Set(["system", "user", "assistant", "tool"]);

/** Leaves out the first `shared` turns, which the caller has shown. */
export function conversations({ conversations: all, steps }, shared = 0) {
  return all.map(({ tools, turns: said, auxiliary }, index) => h("div.conversation",
    all.length > 1 && h("h3", `Conversation ${index + 1} of ${all.length}`, auxiliary && `, with the auxiliary model ${auxiliary}`),
    shared === 0 && toolList(tools),
    turns(said.slice(index === 0 ? shared : 0), steps)));
}

export const toolList = (tools) =>
  tools.length > 0 && folded(`${plural(tools.length, "tool")} offered`, written(tools));

export function turns(said, steps) {
  const toolNames = new Map();
  return said.map(({ message, step }) => {
    for (const call of message.tool_calls ?? []) toolNames.set(call.id, asText(call.function.name));
    const name = toolNames.get(message.tool_call_id) ?? message.name;
    return h(ROLES.has(message.role) ? `article.turn.${message.role}` : "article.turn",
      h("div.speaker", h("strong", asText(message.role)), name && h("code", asText(name)), step !== null && callFacts(steps[step])),
      message.reasoning_content && h("details.reasoning", { open: "" }, h("summary", "Reasoning"), written(message.reasoning_content)),
      [message.content].flat().filter(Boolean).map(contentPart),
      message.tool_calls?.map(({ function: called }) =>
        h("div.call", h("div", "Calls ", h("code", asText(called.name))), fields(called.arguments))));
  });
}

// An image's address is shown, and never fetched.
const contentPart = (part) =>
  typeof part === "string" || part.text ? written(part.text ?? part) : folded(asText(part.type ?? "other"), written(part));

export function callFacts(call) {
  const said = [
    call.completion_tokens !== null && `${count(call.prompt_tokens ?? 0)} + ${plural(call.completion_tokens, "token")}`,
    call.policy_version !== null && `version ${call.policy_version}`,
    call.seconds !== null && duration(call.seconds),
  ];
  return [
    h("span.note", said.filter(Boolean).join(" · ")),
    call.untrainable_reason && h("span.warning", `not trainable: ${call.untrainable_reason}`),
  ];
}

export const looseSteps = ({ steps }) =>
  steps.map((step, index) => [index + 1, step]).filter(([, step]) => step.kind !== "model_call" || step.response);

export function otherSteps(transcript) {
  const [steps, pager] = paged(looseSteps(transcript), 100, "steps");
  if (!steps.length) return !transcript.steps.length && note("This attempt has recorded no model call or other step.");
  return [transcript.conversations.length > 0 && h("h3", "Other steps"), table(["#Step", "What", "Details"], steps.map(stepRow)), pager];
}

function stepRow([number, { kind, ...step }]) {
  if (kind === "event") return [number, h("span.text", step.name), fields(step.data ?? "")];
  if (kind === "model_call") {
    const details = [fields(step.response), folded("What was asked", fields(step.request))];
    return [number, h("span.bad", `model call, status ${step.status}`), details];
  }
  const { observation, action, next_observation, info } = step;
  const ending = (step.terminated ? ", terminated" : "") + (step.truncated ? ", truncated" : "");
  const details = { observation, action, "next observation": next_observation, ...(Object.keys(info).length && { info }) };
  return [number, `reward ${figure(step.reward)}${ending}`, fields(details)];
}
