"""Messages, and an agent's calls made of them."""

from rollyard import ModelCall
from tests.support.upstream import sdk, vllm_reply


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, *calls):
    """Each call is an id and a tool's name."""
    tool_calls = [{"id": id_, "type": "function", "function": {"name": name, "arguments": "{}"}} for id_, name in calls]
    return {"role": "assistant", "content": text} | ({"tool_calls": tool_calls} if calls else {})


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def call(*messages, **request):
    """A step whose reply is the last of the messages."""
    *prompt, reply = messages
    response = {"choices": [{"message": reply, "finish_reason": "stop"}]}
    return ModelCall(request={"messages": prompt} | request, response=response, trainable=False)


async def exchange(model, job, lease, messages, prompt=(1, 2, 3), completion=(4, 5), finish_reason="stop"):
    """Makes a call through the gateway, to which the model replies with the last of the messages."""

    async def answer(_):
        reply = vllm_reply("", prompt, completion)
        reply["choices"][0] |= {"message": messages[-1], "finish_reason": finish_reason}
        return reply

    model.answer = answer
    await sdk(job.runner.url, lease).chat.completions.create(model="any", messages=messages[:-1])
