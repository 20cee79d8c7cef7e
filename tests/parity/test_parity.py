from pathlib import Path

import numpy as np
import pytest

from tests.parity.cases import cases
from tests.support.rig import Rig
from tests.support.samples import REAL_MODEL, numbers, read_rows


def assert_parity(rig, name, tolerance):
    bodies = cases(len(rig.model.family.blank_tile()))
    expected = read_rows(Path(__file__).with_name(f"{name}.jsonl"))
    assert [row["case"] for row in expected] == list(bodies)
    responses = rig.together(*(body | {"return_token_ids": True} for body in bodies.values()))
    for response, row in zip(responses, expected, strict=True):
        assert response["prompt_token_ids"] == row["prompt_token_ids"], row["case"]
        allowed = tolerance / 20 if "data" in response else tolerance
        np.testing.assert_allclose(numbers(response), row["numbers"], atol=allowed, rtol=0, err_msg=row["case"])


@pytest.mark.parametrize("chunk_tokens", [7, 1024])
def test_the_tiny_model_answers_as_in_transformers(new_rig, chunk_tokens):
    assert_parity(new_rig(chunk_tokens=chunk_tokens), "tiny", 1e-3)


@pytest.mark.real_model
def test_the_real_model_answers_as_in_transformers():
    assert_parity(Rig(REAL_MODEL, chunk_tokens=100, kv_cache_bytes="200MB"), "smolvlm-256m", 0.01)
