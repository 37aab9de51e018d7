"""A release of the chart in a namespace of its own, driven by kubectl and helm as a user would."""

import json
import subprocess
import time

from rollyard.client.blocking import RolloutStore

# Holds no Rollyard code.
PLAIN_IMAGE = "python:3.12-slim"


def manifest(name, script="true", *, config=None, **spec):
    spec = {"image": PLAIN_IMAGE, "tasks": {"inline": [{}]}} | spec
    spec["config"] = {"command": ["sh", "-c", script]} | (config or {})
    return {"apiVersion": "rollyard.dev/v1alpha1", "kind": "RolloutJob", "metadata": {"name": name}, "spec": spec}


def eventually(check, what, seconds=150):
    deadline = time.monotonic() + seconds
    while not (found := check()):
        assert time.monotonic() < deadline, f"still waiting for {what() if callable(what) else what}"
        time.sleep(0.5)
    return found


class Release:
    store: RolloutStore

    def __init__(self, context, namespace):
        self.context = context
        self.namespace = namespace

    def kubectl(self, *arguments, stdin=None, check=True):
        command = ["kubectl", "--context", self.context, "--namespace", self.namespace, *map(str, arguments)]
        text = None if stdin is None else json.dumps(stdin)
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stderr
        return done

    def helm(self, *arguments):
        command = ["helm", "--kube-context", self.context, "--namespace", self.namespace, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr + self.kubectl("get", "pods").stdout

    def create(self, *items):
        # Not `apply`, whose annotation cannot hold a big row.
        self.kubectl("create", "-f", "-", stdin={"apiVersion": "v1", "kind": "List", "items": items})

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "-o", "json").stdout)

    def patch(self, name, check=True, **spec):
        return self.kubectl("patch", "rolloutjob", name, "--type=merge", "-p", json.dumps({"spec": spec}), check=check)

    def status(self, name):
        return self.get("rolloutjob", name).get("status", {})

    def wait(self, name, seconds=150, **wanted):
        """The job's status, once it has these values."""

        def check():
            status = self.status(name)
            if wanted.items() <= status.items():
                return status
            assert "completionTime" not in status, f"{name} ended as {status}"
            return None

        return eventually(check, lambda: f"{name} to have {wanted}: {self.status(name)}", seconds)

    def pods(self, name):
        return self.get("pods", "-l", f"rollyard.dev/job={name}")["items"]

    def running_pods(self, name, count):
        def check():
            running = [pod for pod in self.pods(name) if pod["status"]["phase"] == "Running"]
            return len(running) == count and running

        return eventually(check, f"{count} running pods of {name}")

    def no_pods(self, name):
        eventually(lambda: not self.pods(name), f"the pods of {name} to go")

    def describes(self, name, *, reason, text):
        """`kubectl describe` shows a warning Event with this reason and text."""

        def shown():
            return self.kubectl("describe", "rolloutjob", name).stdout

        def check():
            events = shown().partition("\nEvents:")[2]
            return any(event.split()[0] == reason and text in event for event in events.split("  Warning ")[1:])

        eventually(check, lambda: f"{reason} with {text!r} in {shown()}")

    def rollouts(self, name):
        return list(self.store.iter_rollouts(name))
