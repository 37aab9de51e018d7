"""Start agents/NAME.sh in the task's repository with the issue as its argument, and keep its changes as patch.diff."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SAVE_SECONDS = 5
AUTHOR = ["-c", "user.name=agent", "-c", "user.email=agent@localhost"]


def commit_all(git: list[str]) -> None:
    for command in (["init", "--quiet"], ["add", "--all"], [*AUTHOR, "commit", "--quiet", "--message=Initial commit"]):
        subprocess.run([*git, *command], check=True)


def save_patch(git: list[str]) -> None:
    # Not checked, since a file may vanish as git reads it. The others are still added.
    subprocess.run([*git, "add", "--all", "--ignore-errors", "--", ":!*.pyc"])
    draft = Path(os.environ["ROLLYARD_ARTIFACTS"], "patch.draft")
    draft.write_bytes(subprocess.check_output([*git, "diff", "--cached", "--binary"]))
    draft.replace(draft.with_suffix(".diff"))


def main(name: str) -> int:
    script = Path(__file__).absolute().parent / "agents" / f"{name}.sh"
    task = json.loads(Path(os.environ["ROLLYARD_INPUT_FILE"]).read_bytes())
    os.chdir(task["id"])
    with tempfile.TemporaryDirectory() as history:
        # The patch comes from a history of its own, so the agent can do what it likes with the repository's.
        our_git = ["git", f"--git-dir={history}", "--work-tree=."]
        commit_all(our_git)
        commit_all(["git"])
        agent = subprocess.Popen(["sh", script, task["issue"]], stdin=subprocess.DEVNULL)
        while agent.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                agent.wait(SAVE_SECONDS)
            # Also while it runs, so that an episode that times out is scored as it stands.
            save_patch(our_git)
    return agent.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
