"""A job that stops at its failures, and the one that replaces it."""

import pytest

ROWS = [{"word": "good"}, {"word": "bad"}, {"word": "later"}]


@pytest.mark.heavy
@pytest.mark.long
def test_a_job_that_failed_is_mended_and_keeps_its_success(shell):
    run = 'echo "$ROLLYARD_INPUT" >> ran; '
    shell.write_job(run + 'echo "$ROLLYARD_INPUT" | grep -qv bad', ROWS, parallelism=1, maxFailedRollouts=0)
    old = shell.json("run", "job.yaml", code=1)
    assert (old["phase"], old["reason"]) == ("Failed", "MaxFailedRolloutsExceeded")

    shell.write_job(run, ROWS, parallelism=1, maxFailedRollouts=0, keepSuccessesOf="j")
    out, _ = shell.run("run", "job.yaml", "--out", "out.jsonl")
    assert "1 of them from the earlier job j" in out
    assert [record["kept_from"] for record in shell.records("out.jsonl")] == [f"{old['job_id']}.0", None, None]
    assert [row["word"] for row in shell.records("ran")] == ["good", "bad", "bad", "later"]
