"""The trivial agent under Agent Lightning, with its limits lifted."""

import json
import time
from typing import Any

from benchmarks import peer
from benchmarks.rollouts.cluster import AGENT, IMAGE_SOURCE, NODE_ADDRESS, Namespace, job_manifest
from benchmarks.rollouts.rewards import check_rewards


def on_kubernetes(namespace: Namespace, count: int) -> float:
    """Seconds to run `count` rollouts, each as a Job."""
    template = json.dumps(job_manifest("{{ job_name }}", AGENT, {"TASK_NUMBER": "{{ input.number }}"}))
    limits = "k8s_runner.max_jobs_per_minute=100000", "k8s_runner.poll_interval=1"
    settings = "runner_type=k8s", f"k8s_runner.namespace={namespace.name}", *limits
    with peer.server(host=NODE_ADDRESS) as server, peer.controller(server, *settings) as controller:
        seconds = _time_rollouts(server, controller, {"k8s": {"job_template": template}}, count)
    namespace.clear_jobs()
    return seconds


def as_local_processes(count: int, parallelism: int) -> float:
    """Seconds to run `count` rollouts, each as a process beside the controller, with no pod."""
    config = {"local": {"agent_class": "agent:Agent", "env_map": {"TASK_NUMBER": "input.number"}}}
    settings = "runner_type=local", f"local_runner.maximum_size={parallelism}", "local_runner.poll_interval=0.1"
    with peer.server() as server, peer.controller(server, *settings, python_path=IMAGE_SOURCE) as controller:
        return _time_rollouts(server, controller, config, count)


def _time_rollouts(server: peer.Server, controller: peer.Program, config: dict[str, Any], count: int) -> float:
    def finished() -> bool:
        return bool(server.call(f"/api/rollouts/terminal?after={count}")["total_terminal"] == count)

    started = time.time()
    server.call("/api/rollouts", [{"input": {"number": number}, "config": config} for number in range(count)])
    controller.wait_until(finished, "finish the rollouts", every=1)
    succeeded = server.call(f"/api/rollouts?state_in=succeeded&limit={count}")
    rewards = [
        (rollout["input"]["number"], event["data"]["value"])
        for rollout in succeeded
        for event in server.call(f"/api/rollouts/{rollout['rollout_id']}/events?event_type=reward")
    ]
    check_rewards(peer.NAME, rewards, count)
    # By its own record, so that it does not pay for our polling interval.
    return float(max(rollout["status"]["updated_at"] for rollout in succeeded)) - started
