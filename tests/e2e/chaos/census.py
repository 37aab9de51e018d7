"""Counts each job's live pods at every change that the API server shows."""

import json
import subprocess
import threading
from collections import Counter


def is_live(pod):
    """A warm pod is replaced while it drains, so it counts only until its deletion."""
    metadata, status = pod["metadata"], pod["status"]
    if status["phase"] in ("Succeeded", "Failed"):
        return False
    if "rollyard.dev/warm" in metadata["labels"] and "deletionTimestamp" in metadata:
        return False
    return not any("terminated" in container["state"] for container in status.get("containerStatuses", []))


class Census:
    def __init__(self, release):
        self.peaks = Counter()
        self.seen = set()
        route = f"/api/v1/namespaces/{release.namespace}/pods?watch=true&labelSelector=rollyard.dev/job"
        self._command = ["kubectl", "--context", release.context, "get", "--raw", route]
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._follow)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        while self._thread.is_alive():
            self._watch.kill()
            self._thread.join(0.2)

    def _follow(self):
        # A new watch begins with the pods that there are.
        while not self._stopped.is_set():
            self._watch = subprocess.Popen(self._command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            with self._watch:
                self._count(json.loads(line) for line in self._watch.stdout if line.endswith(b"\n"))
            self._stopped.wait(0.5)

    def _count(self, events):
        live = {}
        for event in events:
            if event["type"] == "ERROR":
                return
            metadata = event["object"]["metadata"]
            name, job = metadata["name"], metadata["labels"]["rollyard.dev/job"]
            self.seen.add((job, name))
            live.pop(name, None)
            if event["type"] != "DELETED" and is_live(event["object"]):
                live[name] = job
            self.peaks |= Counter(live.values())
