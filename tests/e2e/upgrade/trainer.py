"""A release's client. It adds tasks and takes their groups all through the upgrade, and prints what it does as JSON."""

import itertools
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gate

import rollyard


def report(**fields):
    os.write(1, json.dumps(fields).encode() + b"\n")


def train(job):
    numbers = itertools.count()

    def add(held=None):
        number = next(numbers)
        (group,) = store.add_tasks(job, [{"number": number, "worth": 1000 * number, "held": held}])
        report(job=job, added=group.rollout_ids)

    def take():
        batch = store.take_groups(job, "trainer", 1, on_failure="keep")
        for group in batch.groups:
            report(job=job, given=[rollout.model_dump(mode="json") for rollout in group.rollouts])
        return batch

    add()
    add()
    store.acknowledge(take())
    kept_through_the_upgrade = take()
    add(held="verifier")
    add(held="agent")
    while not gate.is_open():
        add()
        store.acknowledge(take())
        time.sleep(2)
    store.acknowledge(kept_through_the_upgrade)
    add()
    store.close_job(job)
    while (batch := take()).groups:
        store.acknowledge(batch)


with rollyard.RolloutStore.connect("http://rollyard-server:8000", key=os.environ["KEY"]) as store:
    store.add_model(rollyard.Model(name="added", endpoints=["http://rollyard-stub-model:8000/v1"]))
    with store.updating_weights("added", version=7):
        report(registered=True)
    while len(store.list_jobs()) < len(sys.argv[1:]):
        time.sleep(1)
    with ThreadPoolExecutor() as threads:
        list(threads.map(train, sys.argv[1:]))
