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
PUBLISHED = [name for name in SUITES if name not in SEEDED]
GRANITE = [name for name in SUITES if name.startswith("granite")]
ALL = SEEDED + [
    pytest.param(name, marks=pytest.mark.thorough if name in GRANITE else pytest.mark.real_model) for name in PUBLISHED
]
TOLERANCES = {"f32": 0.01, "int16": 0.05}


class StaticShapes(Device):
    needs_static_shapes = True


class Comparison:
    def __init__(self, name, folder):
        model, bodies = suite(name, folder)
        self.settings = {
            "model": str(model),
            "precision": "f32",
            "kv_cache_bytes": "64MB" if name in SEEDED else "200MB",
        }
        self.bodies = [body | {"return_token_ids": True} for body in bodies.values()]
        self._expected = read_rows(Path(__file__).with_name(f"{name}.jsonl"))
        assert [row["case"] for row in self._expected] == list(bodies)

    def new_rig(self, redis=None, **settings):
        return Rig(redis=redis, **self.settings | settings)

    def check(self, rig):
        return self.check_responses(rig.together(*self.bodies), TOLERANCES[rig.settings.precision])

    def check_responses(self, responses, tolerance=TOLERANCES["f32"]):
        for response, row in zip(responses, self._expected, strict=True):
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
@pytest.mark.parametrize("name", ALL)
def test_on_our_own_kernels(compare, name):
    compare(name).check(compare(name).new_rig(precision="int16"))


@pytest.mark.real_model
def test_granite_docling_writes_the_same_tags(compare):
    comparison = compare("granite-docling-258m")
    [response] = comparison.check(comparison.new_rig())
    assert words(response)[0][0].startswith("<doctag>")


@pytest.mark.parametrize("name", ALL)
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
@pytest.mark.parametrize("name", SEEDED + [pytest.param(name, marks=pytest.mark.thorough) for name in PUBLISHED])
def test_on_two_ray_workers(compare, name, tmp_path):
    comparison = compare(name)
    run(write_batch(tmp_path / "in", comparison.bodies), tmp_path / "out", workers=2, **comparison.settings)
    comparison.check_responses(read_bodies(tmp_path / "out"))
