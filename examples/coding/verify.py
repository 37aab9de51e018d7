"""The verifier: apply patch.diff to the untouched repository, and give 1 if every hidden test then passes."""

import contextlib
import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

TEST_SECONDS = 60
PR_SET_CHILD_SUBREAPER = 36
# The repository comes last on the path, so that no file in a patch can stand in for unittest or the tests.
RUN_TESTS = """
import sys, unittest
sys.path += sys.argv[1:]
unittest.main("hidden_tests", argv=["tests"], verbosity=2, buffer=True, warnings="ignore")
"""


def apply(patch: Path) -> bool:
    # In a folder of some other repository, git would skip every file and report success.
    env = os.environ | {"GIT_CEILING_DIRECTORIES": str(Path.cwd().parent)}
    return patch.exists() and subprocess.run(["git", "apply", "--allow-empty", patch], env=env).returncode == 0


def passing_tests(source: str) -> set[str]:
    """Those that report a pass by name. An exit code proves nothing, since patched code can exit with 0."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        Path(folder, "hidden_tests.py").write_text(source)
        command = [sys.executable, "-I", "-B", "-c", RUN_TESTS, folder, Path.cwd()]
        tests = subprocess.Popen(command, env={}, stdout=output, stderr=output, start_new_session=True)
        with contextlib.suppress(subprocess.TimeoutExpired):
            tests.wait(TEST_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(tests.pid, signal.SIGKILL)
        tests.wait()
        output.seek(0)
        log = output.read(1 << 20).decode(errors="replace")
    print(log)
    return set(re.findall(r"^(test\w*) \(hidden_tests\.\S+\)(?:\n.*)?? \.\.\. ok$", log, re.MULTILINE))


def grade(patch: Path, source: str) -> dict[str, object]:
    wanted = set(re.findall(r"^ +def (test\w*)\(self", source, re.MULTILINE))
    if not wanted:
        raise ValueError("the task's `tests` holds no unittest test method, so it cannot be graded")
    applied = apply(patch)
    passed = passing_tests(source) & wanted if applied else set()
    metrics = {"patch_applied": 1 if applied else 0, "tests_passed": len(passed)}
    return {"reward": 1.0 if passed == wanted else 0.0, "metrics": metrics}


def end_descendants() -> None:
    """A daemon that patched code left behind could otherwise overwrite the result."""
    while children := [pid for file in Path("/proc/self/task").glob("*/children") for pid in file.read_text().split()]:
        for pid in map(int, children):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def main() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    given = json.loads(Path(os.environ["ROLLYARD_INPUT_FILE"]).read_bytes())
    result = grade(Path(os.environ["ROLLYARD_ARTIFACTS"], "patch.diff"), given["task"]["tests"])
    end_descendants()
    Path(os.environ["ROLLYARD_RESULT_FILE"]).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
