"""An agent that swallows every error unless its task says to crash, and a verifier that gives 0 for no output."""

import json
import sys
import threading
import time
import urllib.request

import rollyard

# The cluster tests take a traceback in the operator's log for the operator's own.
sys.tracebacklimit = 0


def ask(attempt, model_does, timeout=600, body=None):
    wiring = attempt._wiring
    body = body or json.dumps({"messages": [{"role": "user", "content": f"{model_does} {attempt.rollout_id}"}]})
    headers = {"authorization": f"Bearer {wiring.model_key}"}
    request = urllib.request.Request(f"{wiring.model_url}/chat/completions", body.encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=timeout) as response:
            return json.load(response)["choices"][0]["message"]["content"]
    except OSError:
        return None


def act(attempt):
    output = None
    for action in attempt.input["does"]:
        if action == "crash":
            import missing_module  # noqa: F401
        elif action == "sleep":
            time.sleep(600)
        elif action == "send nonsense":
            output = ask(attempt, "answer", body="nonsense")
        elif action == "leave a call running":
            threading.Thread(target=ask, args=[attempt, "hang"], daemon=True).start()
            time.sleep(1)
        elif action.startswith("briefly "):
            output = ask(attempt, action.removeprefix("briefly "), timeout=0.5)
        else:
            output = ask(attempt, action)
    return {"output": output}


def verify(attempt):
    return 1.0 if attempt.input["output"] else 0.0


rollyard.run_agent(verify if sys.argv[1:] else act)
