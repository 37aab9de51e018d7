"""What a sequence carries beside its tokens, and how that reaches each kind of trainer."""

import base64
import io
import json
from random import Random

import numpy as np
import pytest

from rollyard import ModelCall, RolloutGroup, RollyardError, to_sequences
from rollyard.cli.transcript import say_rollout
from rollyard.dialects.images import media_problem
from rollyard.exports import FORMATS
from rollyard.schemas.columns import to_row
from rollyard.training import TokenPipeline
from rollyard.training.trl_rows import episode_row
from rollyard.training.usable import why_left_out
from tests.support.conversations import rollout_of
from tests.support.jobs import http
from tests.support.upstream import ScriptedModel, start, vllm_reply

CAT, DOG, OWL = (f"data:image/png;base64,{base64.b64encode(Random(n).randbytes(900)).decode()}" for n in range(3))
LOOK = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def call(prompt, completion, images=(), finish="stop", **fields):
    """Each digit is a token."""
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in images]
    return ModelCall(
        request={"messages": [{"role": "user", "content": parts or prompt}]},
        response={"choices": [{"message": {"content": completion}, "finish_reason": finish}]},
        prompt_token_ids=[*map(int, prompt)],
        completion_token_ids=[*map(int, completion)],
        logprobs=[-1.0] * len(completion),
        **{"trainable": True} | fields,
    )


def rollout(*steps):
    return rollout_of([], steps=list(steps))


def batch_of(*rollouts, **options):
    return TokenPipeline(**options)([RolloutGroup(group_id="g", task_id="t", split="train", rollouts=list(rollouts))])


def exported(name, *rollouts):
    written = FORMATS[name](rollouts, file := io.BytesIO())
    return [json.loads(line) for line in file.getvalue().splitlines()], written


def spans(*triples):
    return [{"start": start, "end": end, "version": version} for start, end, version in triples]


def dumped(models):
    return [model.model_dump() for model in models]


def experts(start, numbers, dtype="uint8"):
    """Two layers, which both chose the given expert for each token."""
    array = np.repeat(np.array(numbers, dtype), 2)
    return {"start": start, "shape": (len(numbers), 2, 1), "dtype": dtype, "data": base64.b64encode(array).decode()}


def test_an_interrupted_call_has_a_span_for_each_version_and_is_still_one_call(capsys):
    interrupted = call("123", "456", policy_version=1, policy_versions=spans((0, 1, 1), (1, 1, 2), (1, 3, 3)))
    whole = rollout(call("1", "2", policy_version=1), interrupted)
    [line], written = exported("sequences", whole)
    assert line["policy_versions"] == spans((1, 2, 1), (3, 4, 1), (4, 6, 3))
    assert [(each["step"], each["start"], each["end"]) for each in line["calls"]] == [(0, 1, 2), (1, 3, 6)]
    assert (written.figures["calls"], written.figures["break_rate"]) == (2, 0)
    assert dumped(batch_of(whole, max_length=5).policy_versions[0]) == spans((1, 2, 1), (3, 4, 1), (4, 5, 3))
    assert exported("atif", whole)[0][1]["steps"][1]["extra"]["policy_versions"] == dumped(interrupted.policy_versions)
    say_rollout(whole, [])
    assert "3 + 3 tokens, policy version 1 then 2 then 3" in capsys.readouterr().out
    with pytest.raises(RollyardError, match="do not cover"):
        to_sequences(rollout(call("1", "23", policy_versions=spans((0, 1, 1)))))


@pytest.mark.parametrize(
    ("response", "truncated"),
    [
        ({"choices": [{"finish_reason": "stop"}, {"finish_reason": "length"}]}, True),
        ({"choices": [{"finish_reason": "length"}, {"finish_reason": "stop"}]}, False),
        ({"stop_reason": "max_tokens"}, True),
        ({"stop_reason": "end_turn"}, False),
        ({"incomplete_details": {"reason": "max_output_tokens"}}, True),
        ({"incomplete_details": {"reason": "content_filter"}}, False),
        ({"choices": "nonsense"}, False),
    ],
)
def test_a_step_stored_without_the_flag_is_judged_by_its_reply(response, truncated):
    step = {"kind": "model_call", "request": {}, "response": response, "choice": 1, "trainable": False}
    read = rollout(step)
    row = to_row({"steps": [step]})
    [step_row] = row["steps"].to_pylist()
    assert [read.truncated, read.steps[0].truncated, row["truncated"], step_row["truncated"]] == [truncated] * 4


def test_a_cut_reply_marks_its_own_sequence(capsys):
    cut = rollout(call("1", "2", finish="length"), call("123", "4"), call("5", "6"))
    assert batch_of(cut).truncated.tolist() == [True, False]
    lines, written = exported("sft", cut)
    assert ([line["truncated"] for line in lines], written.figures["rollouts_truncated"]) == ([True, False, False], 1)
    assert episode_row(cut, to_sequences(cut)).env_mask == [1, 0, 1, 1]
    assert episode_row(cut, to_sequences(cut), mask_truncated=True).env_mask == [0, 0, 0, 0]
    say_rollout(cut, [])
    assert capsys.readouterr().out.count("[assistant] cut by a length limit") == 1


def test_experts_are_joined_and_the_earlier_call_wins():
    first = call("12", "3", routed_experts=experts(0, [10, 11]))
    second = call("1234", "5", routed_experts=experts(1, [99, 12, 300], "uint16"))
    branch = call("1236", "7", routed_experts=experts(2, [22, 23]))
    stranger = call("8936", "7", routed_experts=experts(2, [32, 33]))
    batch = batch_of(rollout(first, second, branch, stranger))
    assert (batch.routed_experts.shape, batch.routed_experts.dtype) == ((3, 5, 2, 1), "uint16")
    assert batch.routed_experts[:, :, 1, 0].tolist() == [[10, 11, 12, 300, 0], [10, 11, 22, 23, 0], [0] * 5]
    assert batch.routed_experts_mask.sum(axis=1).tolist() == [4, 4, 0]
    assert batch_of(rollout(first, second), max_length=3).routed_experts[0, :, 0, 0].tolist() == [10, 11, 12]

    untrainable = second.model_copy(update={"trainable": False})
    last = call("12345", "6", routed_experts=experts(4, [14]))
    assert batch_of(rollout(first, untrainable, last)).routed_experts[0, :, 0, 0].tolist() == [10, 11, 12, 300, 14, 0]
    assert batch_of(rollout(first, last)).routed_experts is None
    assert batch_of(rollout(first, call("1234", "5"))).routed_experts is None


def asking(dialect, asked, result):
    """A request with one image from the user and, if there is a `result`, another from a tool."""
    if dialect == "chat/completions":
        parts = [[{"type": "image_url", "image_url": {"url": url}}] for url in (asked, result)]
        later = [
            {"role": "assistant", "tool_calls": [LOOK]},
            {"role": "tool", "tool_call_id": "c", "content": parts[1]},
        ]
    elif dialect == "responses":
        parts = [[{"type": "input_image", "image_url": url}] for url in (asked, result)]
        used = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
        later = [used, {"type": "function_call_output", "call_id": "c", "output": parts[1]}]
    else:
        source = {"type": "base64", "media_type": "image/png"}
        parts = [[{"type": "image", "source": source | {"data": url.partition(",")[2]}}] for url in (asked, result)]
        later = [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": parts[1]}]},
        ]
    messages = [{"role": "user", "content": parts[0]}, *(later if result else [])]
    return {"model": "any", "input" if dialect == "responses" else "messages": messages}


@pytest.mark.parametrize("dialect", ["chat/completions", "responses", "messages"])
async def test_images_reach_the_sequences_and_keep_calls_with_the_same_ids_apart(admin, dialect):
    async def answer(request):
        if len(request["messages"]) > 1:
            return vllm_reply(prompt=[1, 1, 4, 5, 1, 1])
        reply = vllm_reply(None, prompt=[1, 1])
        reply["choices"][0]["message"]["tool_calls"] = [LOOK]
        return reply

    requests = [asking(dialect, CAT, ""), asking(dialect, OWL, DOG), asking(dialect, CAT, DOG)]
    async with ScriptedModel().serving() as model:
        model.answer = answer
        job, lease, _ = await start(admin, model)
        for request in requests:
            assert (await http("POST", f"{job.runner.url}/v1/{dialect}", lease.model_key, request))[0] == 200
    await job.finish(lease, {"reward": 1})

    [recorded] = await job.rollouts()
    assert [step.request for step in recorded.steps] == requests
    assert [len(step.image_digests) for step in recorded.steps] == [1, 2, 2]
    assert (await admin.get_job(job.id)).breaks == {"history_edited": 1}
    assert [[each.step for each in sequence.calls] for sequence in to_sequences(recorded)] == [[0, 2], [1]]
    assert batch_of(recorded).images == [[CAT, DOG], [OWL, DOG]]
    # The cut falls inside the second image's placeholders.
    cut = batch_of(recorded, max_length=5)
    assert (cut.token_ids.tolist(), cut.images) == ([[1, 1, 4, 5]], [[CAT]])


def test_what_cannot_carry_images_says_so():
    seen = rollout(call("1", "2", [CAT]))
    assert "has images" in why_left_out(seen, to_sequences(seen))
    assert "would train without them" in exported("sft", seen)[1].remarks[-1]

    (carried, unknown), written = exported("atif", seen, rollout(call("1", "2", ["https://images.test/17"])))
    assert carried["steps"][0]["message"] == [{"type": "image", "source": {"media_type": "image/png", "path": CAT}}]
    assert ("metrics" in carried["steps"][1], "metrics" in unknown["steps"][1]) == (True, False)
    assert "an image that ATIF cannot carry" in written.remarks[-1]

    assert media_problem(seen.steps[0].request) is None
    video = {"type": "video_url", "video_url": {"url": "https://images.test/a.mp4"}}
    assert "`video_url`" in media_problem({"messages": [{"role": "user", "content": [video]}]})


@pytest.mark.heavy
def test_other_libraries_read_calls_with_images(tmp_path):
    import atif
    import lance_context

    seen = rollout(call("1", "2", [CAT]))
    assert atif.Trajectory.model_validate(exported("atif", seen)[0][0]).steps[0].message[0].source.path == CAT
    assert "has images" in FORMATS["lance"].export([seen], tmp_path / "store").remarks[-1]
    rows = lance_context.RolloutStore.open(str(tmp_path / "store")).get_trajectory("r")
    assert [row["include_in_training"] for row in rows] == [False] * 3


def test_every_break_has_a_cause_in_the_summary_and_the_transcript(capsys):
    broken = rollout(
        call("0", "0", trainable=False),
        call("1", "2", [CAT], break_cause="new_conversation"),
        call("123", "4", [DOG]),
        call("5", "6", break_cause="retokenized"),
        call("7", "8", break_cause="retokenized"),
        call("9", "8"),
    )
    lines, written = exported("sequences", broken)
    assert [line["break_cause"] for line in lines] == [None, "history_edited", "retokenized", "retokenized", "unknown"]
    assert written.figures["break_causes"] == {"retokenized": 2, "history_edited": 1, "unknown": 1}
    assert written.remarks[-3].startswith("  2 x retokenized: ")
    say_rollout(broken, [])
    shown = capsys.readouterr().out
    assert "5, with breaks: 2 x retokenized, 1 x history_edited, 1 x unknown" in shown
    assert shown.count("\nBreak (") == 4
    assert "--tokenizer.\n\n[assistant] 1 + 1 tokens, policy version None\n  6" in shown
