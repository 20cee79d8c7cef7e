"""`/v1/encode` gives the tensors that a release exported."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.rig import Rig
from tests.support.samples import encode, encoded, image, tensor_of


@pytest.mark.parametrize(("cache", "tolerance"), [("cache", 0), ("empty", 1e-4)])
def test_an_encoding_is_what_a_release_exported(sample, model, cache, tolerance):
    response = Rig(model, cache_dir=sample / cache).answer(encode(image("pictures/a.png")))
    [exported] = load_file("export.safetensors").values()
    np.testing.assert_allclose(tensor_of(response["data"][0]), exported, atol=tolerance, rtol=0, strict=True)
    assert bool(encoded(response)) == (cache == "empty")
