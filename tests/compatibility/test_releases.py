"""The working tree against every release, and against a doctored release to show that the comparison can fail."""

import pytest

from tests.compatibility.compare import findings
from tests.compatibility.doctoring import ADDITIONS, BREAKS
from tests.compatibility.releases import ACCEPTED, FIRST_RELEASE, RELEASES
from tests.compatibility.trees import ROOT, describe, unpack


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return {commit: describe(unpack(commit, tmp_path_factory.mktemp("release"))) for commit in RELEASES}


def test_nothing_that_was_released_is_removed_or_narrowed(released):
    current = describe(ROOT)
    found = {finding: commit for commit in RELEASES for finding in findings(released[commit], current)}
    breaks = [f"{finding}  (since {found[finding]:.7})" for finding in sorted(found) if finding not in ACCEPTED]
    if breaks:
        advice = "These would break programs written for a release. See Compatibility in docs/contributing.md."
        pytest.fail("\n".join([advice, *breaks]), pytrace=False)
    assert ACCEPTED.keys() <= found.keys(), "remove from ACCEPTED what is no longer found"


@pytest.mark.heavy
def test_every_doctored_break_is_found_and_no_addition_is(released, tmp_path):
    tree = unpack(FIRST_RELEASE, tmp_path)
    for edit in ADDITIONS + BREAKS:
        text = (tree / edit.file).read_text()
        assert edit.old in text, edit.file
        (tree / edit.file).write_text(text.replace(edit.old, edit.new, 1))
    expected = {finding for edit in BREAKS for finding in edit.findings}
    assert findings(released[FIRST_RELEASE], describe(tree)) == expected


def test_a_release_that_is_not_in_the_clone_fails_with_the_cure(tmp_path):
    with pytest.raises(pytest.fail.Exception, match=r"not in this clone.*git fetch --unshallow"):
        unpack("0" * 40, tmp_path)
