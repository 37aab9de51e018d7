"""The commands, on shards that the real `datasets` wrote."""

import asyncio
import base64
import json
import random
import sys

import pyarrow.parquet
import pytest

from tests.support.manual import ROOT, blocks
from tests.support.upstream import ScriptedModel

IMAGES = [b"\x89PNG\r\n\x1a\n" + random.Random(size).randbytes(size) for size in (10, 1_000_000)]
TASKS = {"file": "hub", "idField": "extra_info.index", "hiddenFields": ["reward_model.ground_truth"]}
VERIFIER = 'grep -q the-secret "$ROLLYARD_INPUT_FILE" && echo \'{"reward": 1}\' > "$ROLLYARD_RESULT_FILE"'


def write_shards(folder):
    import datasets

    rows = [
        {
            "question": "What is this?",
            "image": {"bytes": image, "path": "a.png"},
            "reward_model": {"style": "rule", "ground_truth": "the-secret"},
            "extra_info": {"index": 70 + number},
        }
        for number, image in enumerate(IMAGES)
    ]
    data = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    (folder / "data").mkdir(parents=True)
    data.info.write_to_directory(str(folder))
    for number in range(2):
        data.shard(2, number).to_parquet(folder / f"data/train-0000{number}-of-00002.parquet")


@pytest.mark.heavy
async def test_images_reach_the_manuals_agent_its_model_and_exports_intact(shell):
    write_shards(shell.folder / "hub")
    (agent,) = [block.text for block in blocks(ROOT / "docs/environments.md") if "def look(" in block.text]
    (shell.folder / "look.py").write_text(agent)
    script = f'! grep -q the-secret "$ROLLYARD_INPUT_FILE" && exec {sys.executable} look.py'
    shell.write_job(script, tasks=TASKS, model={"name": "policy"}, verifier={"command": ["sh", "-c", VERIFIER]})
    async with ScriptedModel().serving() as model:
        model.listed = ["policy"]
        await asyncio.to_thread(shell.run, "run", "job.yaml", "--model-url", model.url, "--out", "out.jsonl")
    shell.run("export", "j", "--format", "parquet", "--out", "out.parquet")

    urls = ["data:image/png;base64," + base64.b64encode(image).decode() for image in IMAGES]
    assert {request["messages"][0]["content"][1]["image_url"]["url"] for request in model.requests} == set(urls)
    records = shell.records("out.jsonl")
    assert [(record["task_id"], record["reward"]) for record in records] == [("70", 1), ("71", 1)]
    assert [record["output"]["image_size"] for record in records] == [len(image) for image in IMAGES]
    assert [record["input"]["image"]["bytes"] for record in records] == urls
    exported = pyarrow.parquet.read_table(shell.folder / "out.parquet")["input"].to_pylist()
    assert [json.loads(row)["image"]["bytes"] for row in exported] == urls
