"""The working tree against every release, and against a doctored release to show that the comparison can fail."""

import pytest
import yaml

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
        advice = "These would break programs written for a release. See Compatibility in docs/architecture.md."
        pytest.fail("\n".join([advice, *breaks]), pytrace=False)
    assert ACCEPTED.keys() <= found.keys(), "remove from ACCEPTED what is no longer found"


def new_defaults(old, new, where="spec"):
    """The fields that the `new` schema would add to an object of the `old` one."""
    if "items" in old:
        yield from new_defaults(old["items"], new["items"], f"{where}[]")
    for name, field in new.get("properties", {}).items():
        if name in old.get("properties", {}):
            yield from new_defaults(old["properties"][name], field, f"{where}.{name}")
        elif "default" in field:
            yield f"{where}.{name}"


@pytest.mark.parametrize("commit", RELEASES)
def test_the_crd_adds_no_field_to_a_released_job(commit, tmp_path):
    """An upgrade applies the CRD first, and the old operator fails any job with a field that it does not know."""

    def spec_of(tree):
        crd = yaml.safe_load((tree / "charts/rollyard/crds/rolloutjobs.yaml").read_text())
        return crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]

    assert list(new_defaults(spec_of(unpack(commit, tmp_path)), spec_of(ROOT))) == []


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
