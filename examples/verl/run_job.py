"""Create the job on the server at $ROLLYARD_URL, and run its attempts on this machine until it is closed.

`rollyard run` would want the model first, and verl registers that only when it starts.
"""

import os
from pathlib import Path

import yaml

from rollyard import RolloutStore

HERE = Path(__file__).parent

manifest = yaml.safe_load((HERE / "job.yaml").read_text())
with RolloutStore.connect(os.environ["ROLLYARD_URL"]) as store:
    name = manifest["metadata"]["name"]
    # When a run is resumed, its job is already there.
    if not any(job.name == name and not job.finished for job in store.list_jobs()):
        store.create_job(name, manifest["spec"])
    with store.running_here(name, HERE):
        print(f"Job {name} is waiting for verl's tasks.", flush=True)
        store.wait_for_job(name)
