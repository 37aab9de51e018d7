"""The agent and verifier of a chaos job, under any isolation. It needs only `rollyard`.

It notes what the server has acknowledged to it, a JSON line each: in the file $CHAOS_JOURNAL, or else in its log
and its output. `checker.tasks` describes a row.
"""

import http.client
import json
import os
import random
import time
from types import SimpleNamespace
from urllib.parse import urlsplit

import rollyard

# The retries of OpenAI's SDK, which takes a second of CPU to import.
RETRY_PAUSES = (0.5, 1, None)
IMPATIENT_SECONDS = 1
SWALLOWERS_SERVERS = os.environ.get("CHAOS_SWALLOWERS_SERVERS", "").split()
JOURNAL = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT) if (path := os.environ.get("CHAOS_JOURNAL")) else 1


class Episode:
    def __init__(self, attempt, stage):
        self.attempt = attempt
        self.run = int.from_bytes(os.urandom(6))
        self.identity = {"rollout": attempt.rollout_id, "stage": stage, "attempt": attempt.attempt, "run": self.run}
        self.started = time.time()
        self.lines = []

    def note(self, sent, **what):
        line = json.dumps({"chaos": self.identity, "started": self.started, "sent": sent, **what})
        os.write(JOURNAL, f"{line}\n".encode())
        self.lines.append(line)

    def step(self, index):
        sent, steps = time.time(), self.attempt._wiring.steps
        # Not `rollyard.Event`, since importing pydantic would be most of a process's cost.
        self.attempt.record(Step(kind="event", name="chaos", data={"by": self.identity, "index": index}))
        steps.flush()
        if steps.problem:
            raise RuntimeError(steps.problem)
        self.note(sent, step=index)

    def call(self, index, *, servers=(), pauses=RETRY_PAUSES, timeout=600):
        sent, wiring = time.time(), self.attempt._wiring
        message = {"role": "user", "content": json.dumps({"by": self.identity, "index": index})}
        body = json.dumps({"model": wiring.model, "messages": [message], "max_tokens": 4})
        address = urlsplit(wiring.model_url)
        for retry, pause in enumerate(pauses):
            try:
                connection = connect(servers or [address.netloc], timeout)
                reply = post(connection, address.path, wiring.model_key, body, retry)
                break
            except (OSError, http.client.HTTPException):
                if pause is None:
                    raise
                time.sleep(pause)
        self.note(sent, call=reply["id"])

    def call_and_swallow(self, index, **patience):
        """False if the call failed, which the server is not told."""
        sent = time.time()
        try:
            self.call(index, servers=SWALLOWERS_SERVERS, **patience)
        except Exception as error:
            self.note(sent, swallowed=repr(error))
            return False
        return True

    def use_sandbox(self, seconds):
        """Its command waits while the file $CHAOS_HOLD exists. A failure is hidden from the server."""
        sent = time.time()
        try:
            with self.attempt.sandbox("tools") as sandbox:
                self.note(sent, sandbox=sandbox.id)
                wait = f'sleep {seconds:.2f}; while [ -e "$HOLD" ]; do sleep 0.1; done'
                sandbox.exec(f"echo {self.run} >> runs; {wait}", env={"HOLD": os.environ["CHAOS_HOLD"]})
                self.note(sent, runs=sandbox.download("runs").decode().split())
        except rollyard.RollyardError as error:
            self.note(sent, swallowed=repr(error))


class Step(SimpleNamespace):
    def __iter__(self):
        return iter(vars(self).items())


def connect(servers, timeout):
    """To any that is up, as through a Kubernetes Service."""
    for server in random.sample(servers, len(servers)):
        connection = http.client.HTTPConnection(server, timeout=timeout)
        try:
            connection.connect()
        except ConnectionRefusedError:
            continue
        return connection
    raise ConnectionRefusedError("no server is up")


def post(connection, base_path, key, body, retry):
    try:
        headers = {"authorization": f"Bearer {key}", "x-stainless-retry-count": retry}
        headers["x-stainless-read-timeout"] = connection.timeout
        connection.request("POST", f"{base_path}/chat/completions", body, headers)
        response = connection.getresponse()
        content = response.read()
    finally:
        connection.close()
    if response.status != 200:
        raise (ConnectionError if response.status >= 500 else RuntimeError)(f"{response.status}: {content!r}")
    return json.loads(content)


def act(attempt):
    task, episode = attempt.input, Episode(attempt, "agent")
    given_up = False
    for index in range(task["steps"]):
        episode.step(index)
        if index == 0 and task.get("sandbox"):
            episode.use_sandbox(task["seconds"])
        elif index == 0:
            time.sleep(task["seconds"])
        if index >= task["calls"] or given_up:
            continue
        if task["swallows"] == "and stops":
            # Longer each time, or on a busy machine its attempts would be lost for ever.
            given_up = not episode.call_and_swallow(index, pauses=[None], timeout=IMPATIENT_SECONDS * attempt.attempt)
        elif task["swallows"] == "and goes on":
            episode.call_and_swallow(index)
        else:
            episode.call(index)
    if task["crash"]:
        raise RuntimeError("this task crashes its agent")
    notes = {"notes": "\n".join(episode.lines)} if JOURNAL == 1 else {}
    return {"output": {"n": task["n"], "sample": attempt.sample, "run": episode.run, **notes}}


def verify(attempt):
    task, output = attempt.input["task"], attempt.input["output"]
    if task["steps"] > 1:
        Episode(attempt, "verifier").step(0)
    return {"reward": output["n"] + output["sample"] / 64, "metrics": {"scored_run": output["run"]}}


if __name__ == "__main__":
    rollyard.run_agent(lambda attempt: (verify if "task" in attempt.input else act)(attempt))
