import subprocess
import sys

import pytest

from prefill_pool.configs.errors import SetupError
from prefill_pool.configs.settings import Settings
from prefill_pool.engine.attention import PagedBackend
from prefill_pool.engine.devices import Device
from prefill_pool.engine.language_model import LanguageModel
from prefill_pool.models.registry import load_model
from tests.support.tiny_model import write_tiny_model


def test_attention_that_forgets_its_kv_is_found_out_at_start_up(tiny_model, monkeypatch):
    def attention_chosen():
        settings = Settings(kv_cache_bytes=1 << 20)
        return LanguageModel(load_model(str(tiny_model)), Device("CPU", "f32"), settings).attention

    assert attention_chosen() == "paged"
    real = PagedBackend.run
    monkeypatch.setattr(PagedBackend, "run", lambda self, *given: self.kv.fill(0) or real(self, *given))
    assert attention_chosen() == "plain"


def test_a_damaged_tokenizer_is_named(tmp_path):
    (write_tiny_model(tmp_path) / "tokenizer.json").write_text("{")
    with pytest.raises(SetupError, match=r"tokenizer\.json"):
        load_model(str(tmp_path)).tokenizer.encode_text("a")


def test_the_engine_and_the_pipeline_load_no_library_that_local_pictures_do_without():
    script = "import sys, prefill_pool.engine.engine, prefill_pool.pipeline.answering; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "openvino" in loaded and not {"redis", "httpx", "av", "huggingface_hub.hf_api"} & loaded
