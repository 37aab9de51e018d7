"""What a verifier reads of the agent's conversations."""

import json

from rollyard import ModelCall
from rollyard.schemas.runner import VerifierTranscript
from rollyard.server.verifier_transcript import to_transcript
from tests.support.compact import as_stored
from tests.support.conversations import rollout_of
from tests.support.jobs import VERIFIER, http
from tests.support.upstream import HELLO, sdk, start


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(prompt, reply, status=200, **request):
    response = {"choices": [{"message": reply, "finish_reason": "stop"}]}
    return ModelCall(request={"messages": prompt, **request}, response=response, status=status, trainable=False)


def transcript_of(*calls):
    transcript = to_transcript(as_stored(rollout_of([], steps=list(calls))))
    assert VerifierTranscript.model_validate(transcript).model_dump() == transcript
    return transcript


def conversations(transcript):
    return [[transcript["messages"][at] for at in each["positions"]] for each in transcript["conversations"]]


def test_one_conversation_is_the_messages_even_where_it_repeats_itself():
    said = [user("go"), assistant("ok")] * 3
    transcript = transcript_of(call(said[:3], said[3]), call(said[:5], {}, status=400), call(said[:5], said[5]))
    assert conversations(transcript) == [transcript["messages"]] == [said]
    assert transcript["left_out"] == ["the call failed with status 400"]


def test_an_agent_that_never_called_has_no_messages():
    assert transcript_of() == {"messages": [], "conversations": [], "left_out": []}


def test_several_conversations_share_their_history_and_can_each_be_read_whole():
    tools = [{"type": "function", "function": {"name": "look"}}]
    first = [user("go"), assistant("one", reasoning_content="hm")]
    transcript = transcript_of(
        call(first[:1], first[1]),
        call([user("a summary"), assistant("one"), user("go")], assistant("one"), tools=tools),
    )
    second = [user("a summary"), first[1], user("go"), assistant("one")]
    assert conversations(transcript) == [first, second]
    assert transcript["messages"] == [*first, second[0], *second[2:]]
    assert [each["tools"] for each in transcript["conversations"]] == [[], tools]


def test_a_history_that_is_edited_at_every_turn_is_still_written_once():
    history, calls = [], []
    for turn in range(50):
        history += [user(f"{turn} " * 1000), assistant(str(turn))]
        calls.append(call([{"role": "system", "content": f"turn {turn}"}, *history[:-1]], history[-1]))
    transcript = transcript_of(*calls)
    assert conversations(transcript)[-1][1:] == history
    assert len(json.dumps(transcript)) < 1.2 * len(json.dumps(history))


async def test_it_is_the_last_agent_attempts_and_only_for_the_verifier(admin, model):
    async def fetch(lease):
        return await http("GET", f"{job.runner.url}/v1/attempt/transcript", lease.token)

    job, lease, chat = await start(admin, model, job={"verifier": VERIFIER | {"transcript": True}})
    await chat.create(model="any", messages=[user("a try that crashes")])
    await job.finish(lease, exit_code=1)
    lease = await job.next()
    await sdk(job.runner.url, lease).chat.completions.create(model="any", messages=HELLO)
    assert (lease.transcript, (await fetch(lease))[0]) == (False, 403)
    await job.finish(lease)

    verifier = await job.next()
    await sdk(job.runner.url, verifier).chat.completions.create(model="any", messages=[user("the judge's own")])
    assert (await fetch(verifier))[1]["messages"] == [*HELLO, assistant("hi")]
    assert (verifier.transcript, "hello" in verifier.model_dump_json()) == (True, False)


async def test_a_verifier_that_did_not_ask_for_it_is_told_how_to(admin, model):
    job, lease, _ = await start(admin, model, job={"verifier": VERIFIER})
    await job.finish(lease)
    status, reply = await http("GET", f"{job.runner.url}/v1/attempt/transcript", (await job.next()).token)
    assert (status, "set verifier.transcript" in reply["error"]["message"]) == (403, True)
