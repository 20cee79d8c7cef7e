"""A release's answers outlast a resume without their pictures."""

import shutil

from tests.releases.test_stored import open_pool, whole_rows
from tests.support.samples import read_rows


def test_answers_about_pictures_that_are_gone_stay_unverified(sample, model):
    output = sample / "half.jsonl"
    kept = [row for row in whole_rows(output) if not row["error"]]
    shutil.rmtree(sample / "pictures")
    with open_pool(model) as pool:
        progress = pool.run("batch.jsonl", output).progress
    assert [read_rows(output)[row["line"] - 1] for row in kept] == kept and progress.unverified > 0
