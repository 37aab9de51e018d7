"""The code blocks of the README and the guides, and running them as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"^(?:<!-- test: ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_LEFT_OUT = re.compile(r"^(pip install|minikube start).*\n", re.MULTILINE)
# Stands for the reader: loads what `rollyard ui` links to, with the link's key, and presses Ctrl-C.
_BROWSER = """#!{python}
import os, signal, sys, urllib.request
page, _, key = sys.argv[1].partition("?key=")
try:
    jobs = urllib.request.Request(page.split("/ui/")[0] + "/v1/jobs", headers={{"authorization": "Bearer " + key}})
    if b"main.js" in urllib.request.urlopen(page).read() and b"job_id" in urllib.request.urlopen(jobs).read():
        print("The dashboard answered.", flush=True)
finally:
    os.kill(os.getppid(), signal.SIGINT)
"""


class Block(NamedTuple):
    mark: str
    language: str
    text: str

    @property
    def runs_here(self):
        return self.mark.startswith("save ") or (not self.mark and self.language in ("sh", "python"))


def blocks(page):
    return [Block(*found) for found in _BLOCK.findall(page.read_text())]


class Reader:
    """Someone with a checkout, who has installed the package."""

    def __init__(self, folder, **variables):
        self.folder = folder
        for name in ("charts", "scripts", "examples"):
            (folder / name).symlink_to(ROOT / name)
        (browser := folder / "browser").write_text(_BROWSER.format(python=sys.executable))
        browser.chmod(0o755)
        self._env = {name: value for name, value in os.environ.items() if not name.startswith("ROLLYARD_")}
        self._env |= {"KUBECONFIG": str(folder / "kubeconfig"), "BROWSER": str(browser), "HF_HOME": str(folder / "hf")}
        self._env |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"} | variables

    def follow(self, block):
        if block.mark.startswith("save "):
            (self.folder / block.mark.removeprefix("save ")).write_text(block.text)
        elif block.language == "python":
            self._run(sys.executable, "-c", block.text)
        else:
            self.type(block.text)

    def type(self, commands):
        printed = self._run("bash", "-euxo", "pipefail", "-c", _LEFT_OUT.sub("", commands))
        assert printed.count("The dashboard answered.") == commands.count("rollyard ui"), printed
        return printed

    def _run(self, *command):
        done = subprocess.run(command, cwd=self.folder, env=self._env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout
