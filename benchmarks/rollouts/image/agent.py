"""The trivial agent: it posts its task's number as its reward. Only the address and the envelope vary."""

import json
import os
import urllib.request


def main() -> None:
    env = os.environ
    body: dict[str, object]
    if "ROLLYARD_URL" in env:
        url = env["ROLLYARD_URL"] + "/v1/attempt/result"
        key = env["ROLLYARD_TOKEN"]
        body = {"reward": json.loads(env["ROLLYARD_INPUT"])["number"]}
    elif "AGL_EVENT_URL" in env:
        url = env["AGL_EVENT_URL"]
        key = env["AGL_KEY"]
        body = {"event_type": "reward", "data": {"value": int(env["TASK_NUMBER"])}}
    else:
        url = env["SINK_URL"]
        key = "none"
        body = {"reward": int(env["JOB_COMPLETION_INDEX"])}
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=120).close()


class Agent:
    """Agent Lightning's local runner takes a class."""

    run = staticmethod(main)


if __name__ == "__main__":
    main()
