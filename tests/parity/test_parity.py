from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

from prefill_pool.engine.devices import Device
from tests.parity.cases import SUITES, suite
from tests.support.rig import Rig
from tests.support.samples import cached_tokens, encoded, numbers, read_rows

SEEDED = [name for name in SUITES if name.startswith("tiny")]
PUBLISHED = [name for name in SUITES if name not in SEEDED]
TOLERANCE = 0.01


class StaticShapes(Device):
    needs_static_shapes = True


class Comparison:
    def __init__(self, name, folder):
        model, self._bodies = suite(name, folder)
        self.new_rig = partial(Rig, model, kv_cache_bytes="64MB" if name in SEEDED else "200MB")
        self._expected = read_rows(Path(__file__).with_name(f"{name}.jsonl"))
        assert [row["case"] for row in self._expected] == list(self._bodies)

    def check(self, rig, tolerance=TOLERANCE):
        responses = rig.together(*(body | {"return_token_ids": True} for body in self._bodies.values()))
        for response, row in zip(responses, self._expected, strict=True):
            assert response["prompt_token_ids"] == row["prompt_token_ids"], row["case"]
            allowed = tolerance / 20 if "data" in response else tolerance
            np.testing.assert_allclose(numbers(response), row["numbers"], atol=allowed, rtol=0, err_msg=row["case"])
        return responses


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    return cache(lambda name: Comparison(name, tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize("attention", ["paged", "plain"])
@pytest.mark.parametrize("chunk_tokens", [7, 4096])
@pytest.mark.parametrize("name", SEEDED)
def test_whole_or_in_chunks(compare, name, chunk_tokens, attention):
    compare(name).check(compare(name).new_rig(chunk_tokens=chunk_tokens, attention=attention))


@pytest.mark.parametrize("name", SEEDED + [pytest.param(name, marks=pytest.mark.real_model) for name in PUBLISHED])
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
