"""A decoder in int4, in every family."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from prefill_pool.configs.files import user_cache_folder
from prefill_pool.models import int4
from tests.parity.cases import SUITES
from tests.support.rig import Rig
from tests.support.samples import assert_same, cached_tokens, chat, choose, encoded, image, numbers
from tests.support.tiny_model import write_tiny_model

LETTERS = choose(image(1), "Which letter?", choices=[*"abcdefghijklmnopqrstuvwxyz", "abc"])


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["tiny", "tiny-qwen2.5-vl", "tiny-qwen3-vl", "tiny-qwen3.5"])
def test_it_is_near_the_stored_weights_and_the_same_on_both_kinds_of_kernels(name, tmp_path):
    model = SUITES[name][0](tmp_path / "model")
    variants = [("stored", "f32"), ("int4", "f32"), ("int4", "int16")]
    rigs = (Rig(model, weights=weights, precision=precision, kv_cache_bytes="32MB") for weights, precision in variants)
    stored, stock, own = (np.array(numbers(rig.answer(LETTERS))) for rig in rigs)
    np.testing.assert_allclose(own, stock, atol=0.05)
    assert (
        0.6 < np.corrcoef(stock[:26], stored[:26])[0, 1] < 0.9999
    )  # Random layers magnify an error as trained ones do not.


@pytest.mark.parametrize(
    ("norm", "readers"),
    [
        ("input_layernorm", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
        ("post_attention_layernorm", ["mlp.gate_proj", "mlp.up_proj"]),
    ],
)
def test_a_huge_channel_that_is_read_through_tiny_weights_does_little_harm(norm, readers, tmp_path):
    """Trained models have such channels. Here both models compute the same before they are rounded."""
    plain, uneven = (write_tiny_model(tmp_path / name) for name in ("plain", "uneven"))
    tensors = load_file(uneven / "model.safetensors")
    for layer in (name.removesuffix(f"{norm}.weight") for name in tensors if name.endswith(f".{norm}.weight")):
        tensors[f"{layer}{norm}.weight"][::32] *= 64
        for reader in readers:
            tensors[f"{layer}{reader}.weight"][:, ::32] /= 64
    save_file(tensors, uneven / "model.safetensors")
    variants = [(plain, "stored"), (plain, "int4"), (uneven, "int4")]
    stored, *rounded = (np.array(numbers(Rig(model, weights=it).answer(LETTERS)))[:26] for model, it in variants)
    usual_error, error = (np.linalg.norm(it - stored) for it in rounded)
    assert error < 2 * usual_error


def test_it_shares_the_encoders_entries_and_nothing_of_the_decoders(new_rig):
    stored, body = new_rig(), chat(image(1), "What is this?")
    first, rig = stored.answer(body), new_rig(stored.redis, weights="int4")
    assert encoded(first) and not encoded(second := rig.answer(body)) and not cached_tokens(second)
    assert stored.prepare(body).fingerprint != rig.prepare(body).fingerprint
    assert cached_tokens(new_rig(stored.redis, weights="int4").answer(body))


def test_it_is_converted_once_and_again_only_if_the_file_is_damaged(new_rig, monkeypatch):
    written, write = [], int4._write
    monkeypatch.setattr(int4, "_write", lambda *given: written.append(1) or write(*given))
    wanted = [new_rig(weights="int4").answer(LETTERS) for _ in range(2)]
    [path] = (user_cache_folder() / "int4").glob("*-*")
    whole = path.read_bytes()
    path.unlink()
    path.write_bytes(bytes([whole[0] ^ 1]) + whole[1:])
    assert len(written) == 1
    assert_same([new_rig(weights="int4").answer(LETTERS)] * 2, wanted, tolerance=0)
    assert len(written) == 2 and path.read_bytes() == whole
