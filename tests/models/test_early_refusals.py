"""A model that cannot run is refused from its config. None of these folders has weights, as before a download."""

import json

import pytest

from prefill_pool.api import Pool
from prefill_pool.configs.errors import SetupError
from prefill_pool.models.footprint import WeightCounts
from prefill_pool.models.registry import load_model
from tests.support.random_qwen import write_qwen2_5_vl, write_qwen3_vl
from tests.support.random_qwen3_5 import write_qwen3_5
from tests.support.tiny_model import write_tiny_model


@pytest.fixture
def changed(tmp_path):
    for path in write_qwen3_5(tmp_path).glob("*.safetensors"):
        path.unlink()

    def change(text={}, **fields):  # noqa: B006
        config = json.loads((path := tmp_path / "config.json").read_text())
        path.write_text(json.dumps(config | fields | {"text_config": config["text_config"] | text}))
        return str(tmp_path)

    return change


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "qwen3_5_moe"}, "unsupported type 'qwen3_5_moe'.*qwen3_5"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "is quantised.*--weights int4"),
        ({"quantization_config": {"quant_method": "awq"}}, "is quantised.*--weights int4"),
        ({"text": {"hidden_act": "gelu"}}, "unsupported config.*hidden_act"),
        ({}, "no model.safetensors"),
    ],
)
def test_the_cause_is_named_with_what_would_work(changed, fields, cause):
    with pytest.raises(SetupError, match=cause):
        load_model(changed(**fields))


def test_gguf_is_told_to_name_the_original(tmp_path):
    (tmp_path / "Qwen3.5-4B-Q4_K_M.gguf").write_bytes(b"GGUF")
    with pytest.raises(SetupError, match=r"GGUF.*--weights int4"):
        load_model(str(tmp_path))


@pytest.mark.parametrize(("memory_gb", "advice"), [(8, r"\. --weights int4 needs 5\.\d GB\.$"), (4, "a smaller model")])
def test_a_model_that_is_too_large_is_told_what_fits(changed, monkeypatch, memory_gb, advice):
    monkeypatch.setattr("prefill_pool.models.registry.memory_here", lambda: memory_gb * 10**9)
    with pytest.raises(SetupError, match=f"needs at least 16.*{advice}"):
        Pool(model=changed({"hidden_size": 8192, "intermediate_size": 39936}), in_process=True)


@pytest.mark.parametrize("write", [write_tiny_model, write_qwen2_5_vl, write_qwen3_vl, write_qwen3_5])
def test_no_model_is_taken_for_larger_than_it_is(write, tmp_path):
    weights = load_model(str(write(tmp_path))).weights
    counted = sum(WeightCounts.of(json.loads((tmp_path / "config.json").read_text())))
    assert 0 < counted * 2 <= weights.loaded_bytes
