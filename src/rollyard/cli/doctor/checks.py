"""Whether a rollout is fit to train on, and the cure where it is not. Pure."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sized
from typing import Literal, NamedTuple

from rollyard.common import advice
from rollyard.common.sampling import NEUTRAL
from rollyard.dialects.wire import REFUSAL_STATUSES, code_and_message
from rollyard.exports.conversations import Conversation, Message, as_text, to_conversations
from rollyard.schemas.deferred import peek
from rollyard.schemas.records import AttemptRecord, ModelCall, Rollout, Step
from rollyard.schemas.spec import JobSpec, ModelUse
from rollyard.sequences import merge_calls
from rollyard.sequences.breaks import explain

# How the model families begin a tool call, and a call as bare JSON.
_TOOL_CALL_TEXT = re.compile(
    r"<\|?tool.call|<\uff5ctool.call|<function=|<invoke name=|\[TOOL_CALLS\]|<\|python_tag\|>|to=functions\."
    r'|\{\s*"name":\s*"[^"]+",\s*"(arguments|parameters)":'
)
_QUOTED_CHARACTERS = 40
_PRELOAD_FAILED = "config.preload failed: "


class Check(NamedTuple):
    name: str
    status: Literal["ok", "warn", "fail", "skip"]
    finding: str
    cures: tuple[str, ...] = ()


def examine(spec: JobSpec, rollout: Rollout, attempts: list[AttemptRecord]) -> list[Check]:
    if attempts and attempts[0].error and attempts[0].error.message.startswith(_PRELOAD_FAILED):
        # The agent never ran, so nothing is known of its calls.
        return [Check("preload", "fail", attempts[0].error.message.partition("\n")[0].removeprefix(_PRELOAD_FAILED))]
    every_call = [call for attempt in attempts for call in _calls(attempt.steps)]
    if spec.model is None:
        checks = [Check("engine", "skip", "the job has no model, so it has no tokens to train on")]
        if every_call:
            checks = [_engine(every_call, every_call), _refusals(every_call)]
        return [*checks, _reward(rollout, attempts, checks)]

    policy_calls = _policy_calls(rollout)
    answered = [call for call in policy_calls if call.status == 200]
    checks = [_engine(policy_calls, every_call)]
    if answered:
        conversations, _ = to_conversations(rollout.model_copy(update={"steps": answered}))
        checks += [
            _tokens(answered),
            _refusals(every_call),
            _tools(policy_calls, conversations),
            _sampling(spec.model, answered),
            _limits(rollout, every_call),
            _dropped(every_call),
            _side_calls(spec.model, rollout, conversations),
            _breaks(rollout),
        ]
    elif policy_calls:
        checks += [_refusals(every_call), _limits(rollout, every_call)]
    return [*checks, _reward(rollout, attempts, checks)]


def unusable_model(problem: str) -> Check:
    """For a model that was found wanting before the task ran. Most such errors give their cure after a semicolon."""
    finding, _, cure = problem.rpartition("; ")
    if finding and cure:
        return Check("engine", "fail", finding, (f"{cure[0].upper()}{cure[1:]}.",))
    return Check("engine", "fail", problem, ("Check that the engine is running, and the model's URL, key and flags.",))


def engine_never_answered(rollout: Rollout) -> bool:
    calls = _policy_calls(rollout)
    return bool(calls) and all(map(_is_fault, calls))


def _engine(own_calls: list[ModelCall], every_call: list[ModelCall]) -> Check:
    answered = [call for call in own_calls if call.status == 200]
    if faults := [call for call in every_call if _is_fault(call)]:
        finding = f"{_share(faults, every_call)} failed, with status {faults[0].status}: {_error(faults[0])}"
        return Check("engine", "warn" if answered else "fail", finding, (advice.FAULTED,))
    if not own_calls:
        cure = "Have the agent take its model's URL and key from its variables, such as OPENAI_BASE_URL."
        return Check("engine", "fail", "the agent made no call to the job's model", (cure,))
    if not answered:
        return Check("engine", "fail", "no call to the job's model was answered")
    first = answered[0]
    dialects = _listed(call.dialect for call in answered)
    return Check("engine", "ok", f"{first.engine} answered {_count(answered, 'call')} as {first.model} ({dialects})")


def _tokens(answered: list[ModelCall]) -> Check:
    untrainable = [call for call in answered if not call.trainable]
    if not untrainable:
        sampled = sum(len(call.completion_token_ids or ()) for call in answered)
        kinds = {"raw": "raw (before temperature)", "processed": "processed (after temperature)"}
        kind = _listed(kinds.get(call.logprobs_kind or "", "of an unknown kind") for call in answered)
        return Check("tokens", "ok", f"{sampled:,} sampled ids, with logprobs that are {kind}")
    first = untrainable[0]
    if first.engine == "openai":
        cure = "Serve the model with vLLM, SGLang or llama.cpp, and name that with --engine."
    elif first.completion_token_ids is None or not first.logprobs:
        cure = f"Check that the server is a recent {first.engine}, or name the right engine with --engine."
    else:
        cure = "Such calls are left out of training. If it recurs, check the engine's log and version."
    finding = f"{_share(untrainable, answered)} cannot be trained on: {first.untrainable_reason}"
    return Check("tokens", "fail" if len(untrainable) == len(answered) else "warn", finding, (cure,))


def _refusals(calls: list[ModelCall]) -> Check:
    errors = [call for call in calls if call.status in REFUSAL_STATUSES]
    refused = [call for call in errors if not _is_overflow(call) and not _is_malformed_tool_call(call)]
    if not refused:
        return Check("refusals", "ok", "none")
    error = _error(refused[0])
    cure = advice.for_refusal(error, otherwise="Change what the agent sends, or model.sampling.")
    return Check("refusals", "fail", f"{_share(refused, calls)} refused: {error}", (cure,))


def _tools(policy_calls: list[ModelCall], conversations: list[Conversation]) -> Check:
    replies = [reply for conversation in conversations if conversation.tools for reply in _replies(conversation)]
    if not replies:
        return Check("tools", "skip", "the agent offered none")
    parsed = [tool_call for reply in replies for tool_call in reply.chat.get("tool_calls", ())]
    unparsed = [text for reply in replies if (text := _unparsed_tool_call(reply))]
    unparsed += [_error(call) for call in policy_calls if _is_malformed_tool_call(call)]
    made = f"{_count(parsed, 'tool call')} parsed"
    parser = "Give the engine this model's tool parser: for vLLM, --tool-call-parser NAME."
    if unparsed:
        finding = f"{made}, and {len(unparsed):,} left as text: {unparsed[0][:_QUOTED_CHARACTERS]}"
        if parsed:
            return Check("tools", "warn", finding, ("The parser works, so the model probably wrote these wrongly.",))
        return Check("tools", "fail", finding, (parser,))
    if not parsed:
        cure = "Try another --task. If none has a call, check that the template shows tools."
        return Check("tools", "warn", "tools were offered, and the model called none", (cure,))
    return Check("tools", "ok", made)


def _unparsed_tool_call(reply: Message) -> str | None:
    """The text from where it begins. One that a length limit cut says nothing of the parser."""
    if reply.chat.get("tool_calls") or (reply.call and reply.call.truncated):
        return None
    text = as_text(reply.chat["content"])
    found = _TOOL_CALL_TEXT.search(text)
    return text[found.start() :] if found else None


def _sampling(model: ModelUse, answered: list[ModelCall]) -> Check:
    in_force = [setting for call in answered for setting in call.sampling.items()]
    changed = [(name, value) for name, value in in_force if name in NEUTRAL and not _is_neutral(name, value)]
    by_agent = [(name, value) for name, value in changed if name != "temperature" and name not in model.sampling]
    seeds = {as_text(value) for name, value in in_force if name == "seed" and name not in model.sampling}

    problems = []
    wanted: dict[str, float] = {}
    for name, greedy in (("temperature", 0), ("top_k", 1)):
        if (name, greedy) in changed:
            problems.append(f"{name} {greedy} makes samples alike")
            wanted[name] = NEUTRAL[name]
    if by_agent:
        problems.append(f"the agent chose {_settings(by_agent)}")
        wanted |= {name: NEUTRAL[name] for name, _ in by_agent}
    if len(seeds) == 1:
        problems.append(f"the agent fixes seed {seeds.pop()}")
        wanted["seed"] = 1
    if problems:
        fields = ", ".join(f"{name}: {value:g}" for name, value in wanted.items())
        return Check("sampling", "warn", "; ".join(problems), (f"Set model.sampling: {{{fields}}}",))
    if answered[0].engine == "openai":
        return Check("sampling", "skip", "not known: the openai engine fills in its own defaults")
    if changed:
        return Check("sampling", "ok", f"{_settings(changed)}, and otherwise neutral")
    return Check("sampling", "ok", "neutral: temperature 1, with no top_p, top_k or penalty")


def _is_neutral(name: str, value: object) -> bool:
    # Engines take either -1 or 0 for no top_k.
    return value == NEUTRAL[name] or (name, value) == ("top_k", 0)


def _limits(rollout: Rollout, every_call: list[ModelCall]) -> Check:
    policy_calls = _policy_calls(rollout)
    problems = []
    cures = []
    if truncated := [call for call in policy_calls if call.truncated]:
        longest = max(len(call.completion_token_ids or ()) for call in truncated)
        at = f", at up to {longest:,} tokens" if longest else ""
        problems.append(f"a length limit cut {_share(truncated, policy_calls)}{at}")
        cures.append("Raise max_tokens in model.sampling, or the engine's context if it was full.")
    if overflows := [call for call in every_call if _is_overflow(call)]:
        problems.append(f"{_count(overflows, 'prompt')} overflowed the context")
        cures.append("Start the engine with a longer context, or have the agent compact its history sooner.")
    if rollout.stop_reason == "limit":
        problems.append("a cap refused further calls")
        cures.append("Raise model.maxCalls or model.maxTokens, unless episodes are meant to end so.")
    if problems:
        return Check("limits", "warn", "; ".join(problems), tuple(cures))
    return Check("limits", "ok", "no reply was cut, and no prompt overflowed the context")


def _dropped(calls: list[ModelCall]) -> Check:
    names = _listed(name for call in calls for name in call.dropped_fields)
    if not names:
        return Check("dropped", "ok", "no fields")
    cure = "The record is still true. If the task needs a hosted tool, make it a function."
    return Check("dropped", "warn", f"the engine was not told of {names}", (cure,))


def _side_calls(model: ModelUse, rollout: Rollout, conversations: list[Conversation]) -> Check:
    if not conversations:
        return Check("side calls", "skip", "no call can be read as a conversation")
    main = max(conversations, key=lambda each: (_rank(model, each), len(each.messages)))
    trained_on = _side_conversations(main, conversations)
    if not trained_on:
        auxiliary = [call for call in _calls(rollout.steps) if call.auxiliary]
        left_out = f"{_count(auxiliary, 'call')} to {_listed(str(call.auxiliary) for call in auxiliary)} left out"
        return Check("side calls", "ok", f"none trained on; {left_out}" if auxiliary else "none seen")

    calls = [reply.call for conversation in trained_on for reply in _replies(conversation) if reply.call]
    main_names = _model_names(main)
    names = [name for side in trained_on for name in _model_names(side) if name not in (*main_names, model.name)]
    if names and any(_rank(model, side) == _rank(model, main) for side in trained_on):
        finding = f"calls that ask for several models are all trained on: {_listed([*main_names, *names])}"
        cure = f"For a side call's NAME, add auxiliaryModels: [{{name: {model.name}, answersTo: [NAME]}}]"
    elif names:
        finding = f"{_count(calls, 'call')} trained on beside the main conversation, asking for {_listed(names)}"
        patterns = json.dumps(list(dict.fromkeys(names)))
        cure = f"Add auxiliaryModels: [{{name: {model.name}, answersTo: {patterns}}}]"
    else:
        finding = f"{_count(calls, 'call')} trained on outside the main conversation, as for a title"
        cure = (
            "Turn them off in the agent, or have them ask for the model `side` and add "
            f"auxiliaryModels: [{{name: {model.name}, answersTo: [side]}}]"
        )
    return Check("side calls", "warn", finding, (cure,))


def _side_conversations(main: Conversation, conversations: list[Conversation]) -> list[Conversation]:
    """Those that ask for another model than the main one does, and single questions that stand apart from it."""
    main_names = set(_model_names(main))
    main_contents = [message.chat["content"] for message in main.messages]

    def stands_apart(other: Conversation) -> bool:
        turns = [message for message in other.messages if message.chat["role"] == "assistant"]
        is_lesser = len(_replies(main)) > 1 or bool(main.tools and not other.tools)
        # With the same opening, or a reply that the main one has, it is a part of that which a break cut off.
        is_part = other.messages[0].chat == main.messages[0].chat or turns[-1].chat["content"] in main_contents
        return len(turns) == 1 and is_lesser and not is_part

    others = [conversation for conversation in conversations if conversation is not main]
    return [other for other in others if set(_model_names(other)) - main_names or stands_apart(other)]


def _rank(model: ModelUse, conversation: Conversation) -> tuple[bool, int, int]:
    """The highest is taken for the main conversation."""
    return model.name in _model_names(conversation), len(conversation.tools), len(_replies(conversation))


def _model_names(conversation: Conversation) -> list[str]:
    names = (peek(reply.call, "request").get("model") for reply in _replies(conversation) if reply.call)
    return [name for name in names if isinstance(name, str)]


def _breaks(rollout: Rollout) -> Check:
    sequences = merge_calls(rollout)
    if not sequences:
        return Check("breaks", "skip", "there is no sequence to train on")
    lengths = [len(sequence.token_ids) for sequence in sequences]
    if len(sequences) == 1:
        return Check("breaks", "ok", f"none: 1 sequence of {lengths[0]:,} tokens")
    causes = Counter(sequence.outline.break_cause for sequence in sequences if sequence.outline.break_cause)
    counts = ", ".join(f"{count:,} x {cause}" for cause, count in causes.most_common())
    finding = (
        f"{counts}; {sum(lengths):,} tokens to train on, {sum(lengths) / max(lengths):.1f} times the longest sequence"
    )
    curable = [cause for cause, _ in causes.most_common() if cause != "new_conversation"]
    cures = tuple(f"{cause}: {explain(cause).cure}" for cause in curable)
    return Check("breaks", "warn" if cures else "ok", finding, cures)


def _reward(rollout: Rollout, attempts: list[AttemptRecord], earlier: list[Check]) -> Check:
    failed = next((attempt for attempt in reversed(attempts) if attempt.error), None)
    if rollout.state == "succeeded" and rollout.reward is None:
        cure = "Have the verifier report a reward, or the agent if the job has no verifier."
        return Check("reward", "fail", "the rollout succeeded, and has none", (cure,))
    if rollout.state == "succeeded":
        if failed:
            problem, _ = _failure(failed)
            cure = "onFailure: Verify scored it. Check that the failure was the policy's doing."
            return Check("reward", "warn", f"{rollout.reward:g}, though {problem}", (cure,))
        return Check("reward", "ok", f"{rollout.reward:g}")
    if not failed:
        return Check("reward", "fail", "none: the attempt was stopped")
    if failed.error and failed.error.kind == "model" and any(check.status == "fail" for check in earlier):
        return Check("reward", "fail", "none: the attempt failed with its model calls")
    problem, cure = _failure(failed)
    if failed.stage == "agent" and rollout.stop_reason == "limit":
        cure = "Have the agent catch the cap's error, or set config.onFailure: Verify."
    return Check("reward", "fail", f"none: {problem}", (cure,))


def _failure(attempt: AttemptRecord) -> tuple[str, str]:
    """What went wrong, and its cure."""
    cause, _, rest = (attempt.error.message if attempt.error else "").partition("\n")
    if log := attempt.log.strip():
        cause += f". Its log ends: {log.splitlines()[-1]}"
    # The line after the cause is advice, unless there was none and the log has begun.
    line = rest.partition("\n")[0]
    if line and line not in attempt.log and line != advice.NEVER_BEGAN:
        return cause, line
    if attempt.error and attempt.error.kind == "timeout":
        return cause, "Raise config.timeoutSeconds, or set config.onFailure: Verify to score such episodes."
    return cause, f"Fix the {attempt.stage}. With --json, doctor prints more of its log."


def _calls(steps: list[Step]) -> list[ModelCall]:
    return [step for step in steps if isinstance(step, ModelCall)]


def _policy_calls(rollout: Rollout) -> list[ModelCall]:
    return [call for call in _calls(rollout.steps) if not call.auxiliary]


def _replies(conversation: Conversation) -> list[Message]:
    return [message for message in conversation.messages if message.call]


def _error(call: ModelCall) -> str:
    _, message = code_and_message(call.response)
    return message


def _is_fault(call: ModelCall) -> bool:
    return call.status != 200 and call.status not in REFUSAL_STATUSES


def _is_overflow(call: ModelCall) -> bool:
    return call.status in REFUSAL_STATUSES and advice.is_overflow(_error(call))


def _is_malformed_tool_call(call: ModelCall) -> bool:
    return call.status == 400 and _error(call).startswith("the policy wrote a malformed tool call")


def _count(items: Sized, noun: str) -> str:
    return f"1 {noun}" if len(items) == 1 else f"{len(items):,} {noun}s"


def _share(some: list[ModelCall], calls: list[ModelCall]) -> str:
    return f"{len(some):,} of {_count(calls, 'call')}"


def _settings(settings: list[tuple[str, object]]) -> str:
    return _listed(f"{name} {as_text(value)}" for name, value in settings)


def _listed(texts: Iterable[str]) -> str:
    """Each once, in order."""
    return ", ".join(dict.fromkeys(texts))
