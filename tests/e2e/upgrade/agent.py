"""Does sums with the model, and records an event after each. Its output is every reply that it got."""

import time

import gate

import rollyard


def solve(attempt):
    replies = []

    def turn():
        question = f"{attempt.input['number']} + {len(replies)}"
        messages = [{"role": "user", "content": question}]
        reply = attempt.openai.chat.completions.create(model=attempt.model, messages=messages)
        attempt.record(rollyard.Event(name="turn", data=len(replies)))
        replies.append(reply.choices[0].message.content)

    turn()
    while attempt.input["held"] == "agent" and not gate.is_open():
        # One sample keeps calling during the upgrade, and the other is silent.
        if attempt.sample == 0:
            turn()
        time.sleep(1)
    turn()
    return rollyard.Result(output=replies)


rollyard.run_agent(solve)
