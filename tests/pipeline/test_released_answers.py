"""Saved answers to literal choices stay, wherever reading the choices as they are meant could not change them."""

import json
import math

import pytest

from prefill_pool.api import Pool
from tests.releases.rewriting import as_second_release
from tests.support.samples import choose, classify, image, read_rows, write_batch, write_pictures


@pytest.mark.parametrize("picture_is_gone", [False, True])
def test_only_an_answer_whose_choices_held_nearly_all_the_mass_is_kept(tiny_model, tmp_path, picture_is_gone):
    picture = write_pictures(tmp_path, "a.png") / "a.png"
    saved_masses = [(0.9, 0.09), (0.0002, 0.00001), (0.48, 0.47)]
    batch, output, parts = tmp_path / "in.jsonl", tmp_path / "out.jsonl", [image(picture), "Red?"]
    with Pool(model=str(tiny_model), in_process=True) as pool:
        pool.run(write_batch(batch, [choose(*parts, choices=["Yes", "No"])] * 3), output)
        as_second_release(output, batch, pool._workers.session.pipeline)
        saved = read_rows(output)
        for row, masses in zip(saved, saved_masses, strict=True):
            for score, mass in zip(row["response"]["body"]["choices"][0]["choice_logprobs"], masses, strict=True):
                score["logprob"] = math.log(mass)
        output.write_text("".join(json.dumps(row) + "\n" for row in saved))
        if picture_is_gone:
            picture.unlink()
        progress = pool.run(write_batch(batch, [classify(*parts, choices=["Yes", "No"])] * 3), output).progress
    assert (progress.kept, progress.failed) == (1, 2 * picture_is_gone)
    assert read_rows(output)[0]["response"] == saved[0]["response"]
