"""What a replica keeps between an attempt's calls only saves time. One that kept nothing must decide the same."""

import json
import random
import re

import pytest

from rollyard.common import jsontext
from rollyard.common.ids import TokenIds
from rollyard.gateway.conversation.memory import Context
from rollyard.gateway.conversation.past import Past
from rollyard.gateway.engines import Tokens


def written(messages):
    """By a template that leaves out the ids of tool calls, which an agent is free to change."""
    text = "".join(json.dumps(message, sort_keys=True) for message in messages)
    return list(re.sub(r"call_\d+", "", text).encode())


def prompt_of(context):
    """As `TokenIn` makes it, with a token for each byte."""
    conversation = context.conversation
    if previous := context.previous_ids():
        return context.extended(previous[0], written(conversation.messages[conversation.first_new :]))
    return TokenIds.of(written(conversation.messages))


def running(command, call_id):
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    calls = [{"id": call_id, "type": "function", "function": function}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def changed(messages, chance):
    """As they are, or cut short, or with one edited or dropped, or those of a new sub-agent."""
    at = chance.randrange(len(messages))
    edited = {"role": "user", "content": f"Note {chance.randrange(3)}."}
    before, after = messages[:at], messages[at + 1 :]
    others = [messages[: at + 1], [*before, edited, *after], before + after or messages, [edited]]
    return chance.choice(others) if chance.random() < 0.3 else messages


@pytest.mark.parametrize("seed", range(5))
def test_a_replica_that_kept_nothing_makes_the_same_prompts_and_links(seed):
    chance, kept, notes = random.Random(seed), Past(), []
    conversations, continued = [[{"role": "user", "content": "Fix it."}]], 0
    for entry in range(1, 40):
        messages = changed(chance.choice(conversations[-2:]), chance)
        request = {"messages": messages, "tools": [{"name": "bash"}] if chance.random() < 0.9 else []}
        fresh = Past()
        fresh.read(notes)
        context, other = Context(request, kept), Context(request, fresh)
        assert context.conversation == other.conversation
        prompt = prompt_of(context)
        assert prompt.tolist() == json.loads(jsontext.dumps(prompt)) == written(context.conversation.messages)
        # The other is not told how the prompt was made, and so compares its ids.
        link = context.link(prompt)
        assert link == other.link(prompt)
        continued += bool(link.continues)

        command, call_id = chance.choice(["ls", "pwd"]), f"call_{entry}"
        choice = {"message": running(chance.choice(["", "cd /repo && "]) + command, call_id)}
        reply = context.to_keep(Tokens(), choice, link, with_ids=False).reply
        call = context.to_keep(Tokens(prompt, written([reply])), choice, link, with_ids=True)
        notes.append(b"%06d|%b" % (entry, jsontext.dumps([call])))
        kept.read(notes[-1:])
        result = {"role": "tool", "tool_call_id": call_id, "content": "a.py"}
        conversations.append([*messages, running(command, call_id), result])
    assert 0 < continued < len(notes) - 1
