from functools import cache
from pathlib import Path

import numpy as np
import pytest

from prefill_pool.api import run
from prefill_pool.engine.devices import Device
from tests.parity.cases import SUITES, suite
from tests.support.rig import Rig
from tests.support.samples import cached_tokens, encoded, numbers, read_bodies, read_rows, words, write_batch

SEEDED = [name for name in SUITES if name.startswith("tiny")]
# A published encoder takes seconds for a tile, so these are the cases with the fewest. `thorough` runs them all.
SHORT_CASES = {
    "smolvlm-256m": ["text", "conversation", "choices", "embedding"],
    "smolvlm2-256m": ["video, an odd count"],
    "granite-docling-258m": ["a page at low detail"],
}
TOLERANCES = {"f32": 0.01, "int16": 0.05}


def thorough_except(names):
    return [name if name in names else pytest.param(name, marks=pytest.mark.thorough) for name in SUITES]


class StaticShapes(Device):
    needs_static_shapes = True


class Comparison:
    def __init__(self, name, folder, cases=None):
        model, bodies = suite(name, folder)
        self.settings = {
            "model": str(model),
            "precision": "f32",
            "kv_cache_bytes": "64MB" if name in SEEDED else "400MB",
        }
        rows = read_rows(Path(__file__).with_name(f"{name}.jsonl"))
        assert [row["case"] for row in rows] == list(bodies)
        self.expected = [row for row in rows if cases is None or row["case"] in cases]
        self.bodies = [bodies[row["case"]] | {"return_token_ids": True} for row in self.expected]
        assert cases is None or len(self.bodies) == len(cases)

    def new_rig(self, redis=None, **settings):
        return Rig(redis=redis, **self.settings | settings)

    def check(self, rig):
        return self.check_responses(rig.together(*self.bodies), TOLERANCES[rig.settings.precision])

    def check_responses(self, responses, tolerance=TOLERANCES["f32"]):
        for response, row in zip(responses, self.expected, strict=True):
            assert response["prompt_token_ids"] == row["prompt_token_ids"], row["case"]
            allowed = tolerance / 20 if "data" in response else tolerance
            np.testing.assert_allclose(numbers(response), row["numbers"], atol=allowed, rtol=0, err_msg=row["case"])
            if "text" in row:
                assert words(response) == [(row["text"], row["finish_reason"])], row["case"]
        return responses


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    return cache(lambda name: Comparison(name, tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize("attention", ["paged", "plain"])
@pytest.mark.parametrize("chunk_tokens", [7, 4096])
@pytest.mark.parametrize("name", SEEDED)
def test_whole_or_in_chunks(compare, name, chunk_tokens, attention):
    compare(name).check(compare(name).new_rig(chunk_tokens=chunk_tokens, attention=attention))


@pytest.mark.kernels
@pytest.mark.parametrize("chunk_tokens", [1, 7, 64])
def test_recurrent_layers_in_any_chunks(compare, chunk_tokens):
    comparison = compare("tiny-qwen3.5")
    comparison.check(comparison.new_rig(precision="int16", chunk_tokens=chunk_tokens))


@pytest.mark.kernels
@pytest.mark.parametrize("name", thorough_except(SEEDED))
def test_on_our_own_kernels(compare, name):
    compare(name).check(compare(name).new_rig(precision="int16"))


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("name", "precision"),
    [(name, "f32") for name in SHORT_CASES]
    + [pytest.param(name, "int16", marks=pytest.mark.kernels) for name in ("smolvlm-256m", "smolvlm2-256m")],
)
def test_with_published_weights(compare, name, precision, tmp_path):
    """The prompts of all cases are compared too, since that needs no arithmetic."""
    short, whole = Comparison(name, tmp_path, SHORT_CASES[name]), compare(name)
    short.check(rig := short.new_rig(precision=precision, chunk_tokens=100))
    for body, row in zip(whole.bodies, whole.expected, strict=True):
        assert rig.prepare(body).tasks[0].prompt.token_ids == row["prompt_token_ids"], row["case"]


@pytest.mark.parametrize("name", thorough_except(SEEDED))
def test_from_what_another_worker_left_in_redis(compare, name, redis_server):
    comparison, client = compare(name), redis_server.client
    assert encoded(*comparison.check(comparison.new_rig(client, chunk_tokens=100)))

    from_kv = comparison.check(comparison.new_rig(client, attention="plain"))
    assert not encoded(*from_kv)
    assert all(cached_tokens(one) for one in from_kv if "choices" in one and one["usage"]["prompt_tokens"] > 64)

    client.delete(*client.keys("prefill-pool:kv*"))
    assert not encoded(*comparison.check(comparison.new_rig(client, chunk_tokens=4096)))


@pytest.mark.parametrize("name", SEEDED)
def test_with_an_encoder_that_needs_static_shapes(compare, name):
    compare(name).check(compare(name).new_rig(encoder=StaticShapes("CPU", "f32")))


@pytest.mark.ray
@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize("name", thorough_except(["tiny", "tiny-qwen3-vl"]))
def test_on_two_ray_workers(compare, name, tmp_path):
    comparison = compare(name)
    run(write_batch(tmp_path / "in", comparison.bodies), tmp_path / "out", workers=2, **comparison.settings)
    comparison.check_responses(read_bodies(tmp_path / "out"))
