"""The manual's commands that need no cluster, and its links."""

import re
import shutil
import subprocess
from urllib.parse import urlsplit

import pytest

from tests.support.manual import PAGES, ROOT, Reader, blocks

# The cluster's test of the manual follows the whole tutorial as well.
RUNNABLE = [
    pytest.param(page, id=page.stem, marks=[pytest.mark.long] if page.stem == "tutorial" else [])
    for page in PAGES
    if any(block.runs_here for block in blocks(page))
]


@pytest.fixture(scope="module")
def math_data(tmp_path_factory):
    """The guides speak of a job named math."""
    reader = Reader(tmp_path_factory.mktemp("math"))
    reader.type("rollyard init math && rollyard run math/job.yaml --local-model stub")
    return reader.folder / ".rollyard"


@pytest.mark.heavy
@pytest.mark.parametrize("page", RUNNABLE)
def test_a_pages_commands_work_in_order(page, math_data, tmp_path):
    if page.stem not in ("README", "tutorial"):
        shutil.copytree(math_data, tmp_path / ".rollyard")
    reader = Reader(tmp_path)
    for block in blocks(page):
        if block.runs_here:
            reader.follow(block)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_mark_is_known_and_on_a_block(page):
    marks = [block.mark for block in blocks(page) if block.mark]
    assert len(marks) == page.read_text().count("<!-- test")
    assert [mark for mark in marks if not re.fullmatch(r"cluster|save \S+|skip, since .+", mark)] == []


def test_every_link_leads_somewhere_and_the_readme_leads_to_every_page():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken, from_readme = [], set()
    tracked = subprocess.run(["git", "ls-files", "*.md"], cwd=ROOT, capture_output=True, text=True, check=True)
    for page in {*PAGES, *(ROOT / name for name in tracked.stdout.splitlines())}:
        for link in map(urlsplit, re.findall(r"\]\(([^)\s]+)\)", page.read_text())):
            target = (page.parent / link.path).resolve() if link.path else page
            if not link.scheme and not (target.exists() and (not link.fragment or link.fragment in anchors(target))):
                broken.append((page.name, link.geturl()))
            if page == PAGES[0]:
                from_readme.add(target)
    assert (broken, set(PAGES[1:]) - from_readme) == ([], set())
