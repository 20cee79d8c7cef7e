"""The engine on our own kernels, where equal means every bit."""

import gc
import weakref

import numpy as np
import pytest

from prefill_pool.engine.devices import Device
from prefill_pool.engine.encoder import Encoder
from prefill_pool.models.registry import load_model
from tests.support.random_qwen import write_qwen2_5_vl, write_qwen3_vl
from tests.support.rig import Rig
from tests.support.samples import assert_same, cached_tokens, chat, choose, classify, drawing, encoded, image
from tests.support.tiny_model import write_tiny_model

pytestmark = pytest.mark.kernels

FAMILIES = [write_tiny_model, write_qwen2_5_vl, write_qwen3_vl]
BODIES = [
    chat("Before ", image(1), " between ", image(drawing(2, (200, 150))), " after", max_tokens=40, n=2, seed=1),
    chat("Before ", image(1), " and no more", max_tokens=40),
    choose(image(1), "Which?", choices=["cat", "a rather longer choice that runs into the next block"]),
    classify(image(3), "Which?", choices=["cat", "dog", "other"]),
]


@pytest.mark.parametrize("write", FAMILIES)
def test_neither_chunks_nor_neighbours_nor_caches_change_a_bit(write, tmp_path):
    model, settings = write(tmp_path), {"precision": "int16", "kv_cache_bytes": "16MB"}
    alone = Rig(model, prefix_cache=False, **settings)
    wanted, chunked = [alone.answer(body) for body in BODIES], Rig(model, chunk_tokens=7, **settings)
    assert_same(chunked.together(*BODIES), wanted, tolerance=0)
    from_redis = Rig(model, chunked.redis, **settings).together(*BODIES)
    assert_same(from_redis, wanted, tolerance=0)
    assert not encoded(*from_redis) and cached_tokens(from_redis[0]) >= 32


@pytest.mark.parametrize("write", FAMILIES)
def test_an_embedding_is_near_f32s_and_the_same_on_any_number_of_threads(write, tmp_path):
    model = load_model(str(write(tmp_path)))
    blank = model.family.blank_tile()
    shape = blank.shape if blank.ndim == 3 else (2, 7 * blank.shape[1], 5 * blank.shape[2], 3)
    tile = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    devices = Device("CPU", "f32", 1), Device("CPU", "int16", 1), Device("CPU", "int16", 5)
    exact, one, five = (Encoder(model, device).encode(tile).astype("f4") for device in devices)
    assert np.linalg.norm(one - exact) < 0.002 * np.linalg.norm(exact)
    np.testing.assert_array_equal(five, one)


def test_packed_weights_and_kv_go_with_their_engine(tiny_model):
    rig = Rig(tiny_model, precision="int16")
    rig.answer(BODIES[1])
    backend = rig.engine.language_model.backend
    held = [weakref.ref(each) for each in (backend.kv, backend._kernels, rig.engine.tiles.encoder._kernels)]
    del rig, backend
    gc.collect()
    assert [each() is None for each in held] == [True] * 3
