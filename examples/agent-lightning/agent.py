"""An agent written to Agent Lightning's contract. It knows nothing of Rollyard, and needs only the standard library."""

import json
import os
import urllib.request


def post(url: str, body: dict) -> dict:
    headers = {"Authorization": f"Bearer {os.environ['AGL_KEY']}", "Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
        return json.load(reply)


def ask(messages: list[dict]) -> dict:
    url = f"{os.environ['AGL_OPENAI_BASE_URL']}/chat/completions"
    return post(url, {"model": "auto", "messages": messages, "max_tokens": 64})["choices"][0]["message"]


class SumAgent:
    def run(self) -> None:
        messages = [{"role": "user", "content": os.environ["QUESTION"]}]
        messages += [ask(messages), {"role": "user", "content": "Check that, and reply with only the number."}]
        is_right = (ask(messages)["content"] or "").strip() == os.environ["ANSWER"]
        post(os.environ["AGL_EVENT_URL"], {"event_type": "reward", "data": {"value": float(is_right)}})


if __name__ == "__main__":
    SumAgent().run()
