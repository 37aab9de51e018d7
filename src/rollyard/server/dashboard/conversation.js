// An attempt's messages, and its steps that are not messages.

import { h } from "./dom.js";
import { asText, brief, count, duration, figure, plural } from "./format.js";
import { fields, folded, note, paged, table, written } from "./parts.js";

const ROLES = new Set(["system", "user", "assistant", "tool"]);

/** Leaves out the first conversation's tools and first `shared` turns, if the caller has shown any. */
export function conversations({ conversations: all, steps }, shared = 0) {
  return all.map(({ tools, turns: said, auxiliary }, index) => h("div.conversation",
    all.length > 1 && h("h3", `Conversation ${index + 1} of ${all.length}`, auxiliary && `, with the auxiliary model ${auxiliary}`),
    (index > 0 || shared === 0) && toolList(tools),
    turns(said, steps, index === 0 ? shared : 0)));
}

export const toolList = (tools) =>
  tools.length > 0 && folded(`${plural(tools.length, "tool")} offered`, written(tools));

/** The turns from `from` on. A tool's result goes under its call, unless the model spoke again in between. */
export function turns(said, steps, from = 0) {
  const elements = [];
  let latestReply = null;
  for (const [number, turn] of said.entries()) {
    if (number < from) continue;
    const { message, step, answers, dropped, inserted } = turn;
    const calls = toolCalls(message);
    const name = answers ? said[answers.turn].message.tool_calls[answers.call].function.name : message.name;
    const remarks = [
      h("span.note", `turn ${count(number + 1)}`),
      step !== null && callFacts(steps[step]),
      inserted && h("span.warning", "inserted among the earlier turns"),
    ];
    const element = bubble(message, name, remarks, calls);
    if (dropped.length) elements.push(droppedMark(dropped, said));
    if (answers && answers.turn === latestReply?.number) latestReply.calls[answers.call].append(element);
    else elements.push(element);
    if (message.role === "assistant") latestReply = { number, calls };
  }
  return elements;
}

/** One message of a prompt. Its reasoning is left out, since the agent or the chat template may have dropped that. */
export const contextTurn = ({ message }) => bubble({ ...message, reasoning_content: null }, message.name, null, toolCalls(message));

const bubble = (message, name, remarks, calls) =>
  h(ROLES.has(message.role) ? `article.turn.${message.role}` : "article.turn",
    h("div.speaker", h("strong", asText(message.role)), name && h("code", asText(name)), remarks),
    message.reasoning_content && h("details.reasoning", { open: "" }, h("summary", "Reasoning"), written(message.reasoning_content)),
    [message.content].flat().filter(Boolean).map(contentPart),
    calls);

const toolCalls = ({ tool_calls = [] }) => tool_calls.map(({ function: called }) =>
  h("div.call", h("div", "Calls ", h("code", asText(called.name))), fields(called.arguments)));

function droppedMark(numbers, said) {
  const lines = numbers.map((number) => {
    const { role, content, tool_calls = [] } = said[number].message;
    const text = asText(content) || `calls ${tool_calls.map((call) => call.function.name).join(", ")}`;
    return h("li", `Turn ${count(number + 1)}, ${role}: ${brief(text, 80)}`);
  });
  return h("details.dropped", h("summary", `Dropped from the context before the next reply: ${turnRanges(numbers)}`), h("ul", lines));
}

/** Such as "turns 3 to 6, 9", from rising places. */
function turnRanges(numbers) {
  const ranges = [];
  for (const number of numbers) {
    if (ranges.at(-1)?.last === number - 1) ranges.at(-1).last = number;
    else ranges.push({ first: number, last: number });
  }
  const texts = ranges.map(({ first, last }) => (first === last ? count(first + 1) : `${count(first + 1)} to ${count(last + 1)}`));
  return `${numbers.length > 1 ? "turns" : "turn"} ${texts.join(", ")}`;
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
    call.truncated && h("span.badge.cut", "cut by a length limit"),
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
