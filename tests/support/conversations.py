"""Random conversations, as token ids, and what must hold of their sequences."""

from collections import Counter
from typing import NamedTuple

from rollyard import ModelCall, Rollout

MOVES = ["continue"] * 4 + ["branch", "rewrite", "truncate", "sub-agent", "again", "identical"]


class Call(NamedTuple):
    prompt: list
    completion: list
    logprobs: list
    trainable: bool = True
    version: int | None = None


def conversation(random, rounds):
    """Rounds of calls made at once, each in the order of finishing. Three token ids make chance matches common."""

    def tokens(least):
        return random.choices([1, 2, 3], k=random.randint(least, 3))

    done, made = [], 0
    for version in range(rounds):
        calls = []
        for _ in range(random.choice([1, 1, 1, 2, 3])):
            move = random.choice(MOVES) if done else "sub-agent"
            earlier = random.choice(done[-3:] if move == "continue" else done + calls) if done else None
            history = earlier.prompt + earlier.completion if earlier else []
            completion = tokens(1)
            if move == "sub-agent":
                prompt = tokens(1)
            elif move in ("again", "identical"):
                prompt, completion = earlier.prompt, earlier.completion if move == "identical" else completion
            elif move == "truncate":
                prompt = history[: random.randint(1, len(history))]
            else:
                if move == "rewrite":
                    history[random.randrange(len(history))] = 4
                prompt = history + tokens(0)
            # No two sampled tokens share a logprob, so each can be traced to its call.
            logprobs = [-(made := made + 1) / 997 for _ in completion]
            calls.append(Call(prompt, completion, logprobs, random.random() > 0.15, version))
        random.shuffle(calls)
        done += calls
        yield calls


def rollout_of(calls, **fields):
    steps = [
        ModelCall(
            request={},
            response={},
            prompt_token_ids=call.prompt,
            completion_token_ids=call.completion,
            logprobs=call.logprobs,
            trainable=call.trainable,
            untrainable_reason=None if call.trainable else "a logprob is missing",
            policy_version=call.version,
        )
        for call in calls
    ]
    identity = {"id": "r", "job": "j", "job_id": "i", "task_id": "t", "group_id": "g", "sample": 2, "split": "train"}
    outcome = {"state": "succeeded", "attempt": 1, "stop_reason": "completed", "error": None, "reward": 0.5}
    return Rollout(**identity | outcome | {"input": {}, "output": None, "metrics": {}, "steps": steps} | fields)


def trained(token_ids, loss_mask, logprobs):
    """Each token with mask 1: the tokens up to and including it, and its logprob."""
    rows = enumerate(zip(token_ids, loss_mask, logprobs, strict=True))
    return [(tuple(token_ids[: i + 1]), logprob) for i, (_, mask, logprob) in rows if mask]


def assert_masks_rightly(sequences, calls):
    sampled = [
        (tuple(call.prompt + call.completion[: i + 1]), logprob)
        for call in calls
        if call.trainable
        for i, logprob in enumerate(call.logprobs)
    ]
    assert Counter(row for s in sequences for row in trained(s.token_ids, s.loss_mask, s.logprobs)) == Counter(sampled)
