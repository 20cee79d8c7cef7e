"""`verify` passes a sound model, and fails one whose checkpoint or arithmetic is not."""

import hashlib
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401 (NumPy needs it for bf16)
import pytest
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

from prefill_pool.configs.settings import Settings
from prefill_pool.engine.states import StateCache
from prefill_pool.jobs.verify import _as_published, verify
from prefill_pool.models.checkpoint import Checkpoint
from tests.support.processes import cli
from tests.support.random_qwen3_5 import write_qwen3_5
from tests.support.samples import REAL_MODEL


def failed(model):
    return [check.name for check in verify(Settings(model=str(model), kv_cache_bytes="64MB")) if not check.has_passed]


def test_random_weights_compute_rightly_and_know_nothing_and_a_spoilt_state_shows(tmp_path, monkeypatch):
    assert failed(write_qwen3_5(tmp_path)) == ["drawn pictures"]

    def restore(self, state, rightly=StateCache.restore):
        if (source := self._runs[state].source) and source.tail is not None:
            source.floats[:] = 0
        return rightly(self, state)

    monkeypatch.setattr(StateCache, "restore", restore)
    assert "cached equals cold" in failed(tmp_path)


def test_a_download_that_has_changed_is_named(tmp_path, tiny_model):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    checkpoint = Checkpoint(tmp_path, "a" * 40)
    assert not list(_as_published(checkpoint))  # There is no checksum to pass.
    for path in list(tmp_path.glob("*.safetensors")):
        path.symlink_to(blob := path.rename(tmp_path / hashlib.sha256(path.read_bytes()).hexdigest()))
    assert [check.has_passed for check in _as_published(checkpoint)] == [True]
    blob.write_bytes(blob.read_bytes()[:-4] + b"oops")
    [check] = _as_published(checkpoint)
    assert not check.has_passed and blob.name in check.finding


@pytest.mark.real_model
def test_swapped_tensors_fail(tmp_path):
    assert cli("verify", REAL_MODEL).returncode == 0
    folder = Path(snapshot_download(REAL_MODEL, allow_patterns=["*.json", "model.safetensors"]))
    for path in folder.glob("*.json"):
        shutil.copy(path, tmp_path)
    tensors = load_file(folder / "model.safetensors")
    for gate in [name for name in tensors if "gate_proj" in name]:
        up = gate.replace("gate_proj", "up_proj")
        tensors[gate], tensors[up] = tensors[up], tensors[gate]
    save_file(tensors, tmp_path / "model.safetensors")
    assert (result := cli("verify", tmp_path)).returncode == 1 and "FAILED drawn pictures" in result.stdout
