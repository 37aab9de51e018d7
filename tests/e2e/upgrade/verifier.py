"""Gives a reward that takes both the hidden field and the agent's output."""

import time

import gate

import rollyard


def score(attempt):
    task = attempt.input["task"]
    attempt.record(rollyard.Event(name="scoring"))
    while task["held"] == "verifier" and not gate.is_open():
        time.sleep(1)
    return task["worth"] + len(attempt.input["output"])


rollyard.run_agent(score)
