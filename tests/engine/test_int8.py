import logging
from dataclasses import replace

import numpy as np
import pytest

from prefill_pool.api import Pool, Progress
from prefill_pool.configs.settings import Precisions, Settings
from prefill_pool.engine.devices import Device, native_precisions
from prefill_pool.engine.encoder import Encoder
from prefill_pool.kernels import library
from prefill_pool.models.registry import load_model
from prefill_pool.pipeline.backends.notices import Int8Hint
from prefill_pool.workers.protocol import PoolConfig
from tests.support.random_qwen import write_qwen2_5_vl, write_qwen3_vl
from tests.support.samples import REAL_MODEL, assert_same, cached_tokens, choose, drawing, encoded, image, numbers
from tests.support.tiny_model import write_tiny_model

pytestmark = pytest.mark.usefixtures("unsaturated_int8")

# Every CPU can run the first, if slowly.
INT8 = ["int8-f32", *(each for each in ("int8-bf16", "int8-int16") if each in native_precisions()["CPU"])]
BODIES = [choose(image(seed), "Which of these is it, would you say?", choices=["A", "B", "C"]) for seed in range(3)]


def errors(model, tile):
    exact, *rounded = (Encoder(model, Device("CPU", each, 1)).encode(tile).astype("f4") for each in ["f32", *INT8])
    return [np.linalg.norm(embedding - exact) / np.linalg.norm(exact) for embedding in rounded]


@pytest.mark.parametrize("write", [write_tiny_model, write_qwen2_5_vl, write_qwen3_vl])
@pytest.mark.parametrize("weights", ["stored", "int8"])
def test_every_family_encodes_in_int8_nearly_as_in_f32(write, weights, tmp_path):
    model = load_model(str(write(tmp_path)), weights)
    blank = model.family.blank_tile()
    shape = blank.shape if blank.ndim == 3 else (2, 3 * blank.shape[1], 2 * blank.shape[2], 3)
    tile = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    bound = 0.06 if "int8-f32" in native_precisions()["CPU"] else 0.09  # Weights of 7 bits are rounded more.
    for error in errors(model, tile):
        assert 1e-3 < error < bound


@pytest.mark.real_model
def test_published_weights_with_their_huge_channels_survive_int8():
    assert max(errors(load_model(REAL_MODEL), np.array(drawing(0, (512, 512))))) < 0.1


@pytest.mark.parametrize("precision", INT8)
def test_int8_shares_no_entry_with_floats_and_no_scale_with_its_neighbours(precision, new_rig, rig):
    exact, encoder = rig.answer(BODIES[0]), Device("CPU", precision, 1)
    together = new_rig(rig.redis, encoder=encoder).together(*BODIES)
    assert (encoded(together[0]), cached_tokens(together[0])) == (encoded(exact), 0)
    np.testing.assert_allclose(numbers(together[0]), numbers(exact), atol=0.3)
    alone, cached = new_rig(encoder=encoder), new_rig(rig.redis, encoder=encoder)
    for body, answer in reversed(list(zip(BODIES, together, strict=True))):
        assert_same([alone.answer(body)], [answer])
        assert_same([hit := cached.answer(body)], [answer])
        assert encoded(hit) == 0


@pytest.mark.parametrize("hidden", [set(), {"avx512_vnni", "avx_vnni", "amx_bf16"}])
def test_int8_is_used_where_it_gains_and_otherwise_the_user_is_told(hidden, tiny_model, monkeypatch, caplog):
    flags = library.cpu_flags() - hidden
    is_used = bool(flags & {"avx512_vnni", "avx_vnni"})
    monkeypatch.setattr(library, "_all_cpu_flags", lambda: flags)
    with Pool(model=str(tiny_model), precision="int8", in_process=True) as pool:
        assert encoded(pool.answer(BODIES[0]))
        [worker] = pool.stats()["workers"]
    assert worker["encoder_precision"] == "int8-" * is_used + worker["precision"]
    assert ("int8 gains only" in caplog.text) != is_used


LONG_AND_COLD = Progress(total=1000, answered=10, tiles=130, tiles_encoded=130, seconds=60)


@pytest.mark.parametrize(
    "progress, precision, offers_int8, mentions",
    [
        (LONG_AND_COLD, "auto", True, 1),
        (LONG_AND_COLD, "auto", False, 0),
        (LONG_AND_COLD, "f32", True, 0),
        (replace(LONG_AND_COLD, total=20), "auto", True, 0),
        (replace(LONG_AND_COLD, tiles_encoded=5), "auto", True, 0),
    ],
)
def test_a_long_cold_run_mentions_int8_once_where_it_would_gain(progress, precision, offers_int8, mentions, caplog):
    hint = Int8Hint(PoolConfig(Settings(precision=precision), None, "", Precisions("f32", "f32"), offers_int8))
    with caplog.at_level(logging.WARNING):
        hint.watch(progress)
        hint.watch(progress)
    assert caplog.text.count("--precision int8") == mentions
