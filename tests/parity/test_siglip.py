import json

import numpy as np
import pytest

from prefill_pool.api import Pool
from tests.parity.siglip_cases import TEXTS, VECTORS, pictures, source
from tests.support.samples import image

KERNELS, REAL, THOROUGH = pytest.mark.kernels, pytest.mark.real_model, pytest.mark.thorough


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("tiny", "f32"),
        pytest.param("tiny", "int16", marks=KERNELS),
        pytest.param("siglip2", "auto", marks=REAL),
        pytest.param("siglip2", "f32", marks=[REAL, THOROUGH]),
        pytest.param("siglip", "auto", marks=[REAL, THOROUGH]),
    ],
)
def test_both_towers_match_transformers(name, precision, tiny_model, tmp_path):
    model = source(name, tmp_path)
    with Pool(model=str(tiny_model), embedding_model=model, precision=precision, in_process=True) as pool:
        response = pool.answer({"model": model, "input": [*TEXTS, *map(image, pictures())]}, "/v1/embeddings")
    ours, theirs = np.array([row["embedding"] for row in response["data"]]), json.loads(VECTORS.read_text())[name]
    np.testing.assert_allclose(np.linalg.norm(ours, axis=1), 1, atol=1e-5)
    assert np.einsum("rd,rd->r", ours, theirs).min() > 0.999
    if precision == "f32":
        np.testing.assert_allclose(ours[:-1], theirs[:-1], atol=1e-4)
