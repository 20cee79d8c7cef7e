"""What is remembered about a model from one run to the next never changes which model it is taken for."""

import json
import os
import shutil
import time
from types import SimpleNamespace

import pytest

from prefill_pool.api import Pool
from prefill_pool.cache.disk import DiskTier
from prefill_pool.cache.inventory import clear, holdings
from prefill_pool.configs.errors import SetupError
from prefill_pool.configs.files import user_cache_folder
from prefill_pool.models import checkpoint, hub, weights
from prefill_pool.models.memo import recall, remember
from prefill_pool.models.registry import load_model, load_same_model
from tests.support.samples import assert_same, chat
from tests.support.tiny_model import write_tiny_model


@pytest.fixture(autouse=True)
def memos(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return user_cache_folder() / "memos"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "first").mkdir()
    return write_tiny_model(tmp_path / "first")


@pytest.fixture
def hashed(monkeypatch):
    """Grows with each digest that is worked out. Files count as settled at once."""
    calls, real = [], weights.weights_digest
    monkeypatch.setattr(weights, "weights_digest", lambda *given: calls.append(given) or real(*given))
    monkeypatch.setattr("prefill_pool.cache.file_identity._SETTLED_NS", 0)
    return calls


def digests(folder, weight_format="stored"):
    found = load_model(str(folder), weight_format).id
    return found.vision_digest, found.language_digest


def overwrite_keeping_size_and_mtime(path):
    before = path.stat()
    time.sleep(0.02)  # a tick of the clock that stamps files
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes([1, 2, 3, 4]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_remembered_digests_equal_those_worked_out(folder, hashed):
    assert digests(folder) == digests(folder) and len(hashed) == 2


def test_a_digest_follows_the_bytes_the_config_and_the_weight_format(folder, hashed):
    seen = [digests(folder), digests(folder, "int8")]
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["rope_theta"] = 5.0
    (folder / "config.json").write_text(json.dumps(config))
    seen.append(digests(folder))
    overwrite_keeping_size_and_mtime(folder / "model.safetensors")
    seen.append(digests(folder))
    assert len(set(seen)) == 4


def test_a_file_that_was_just_written_is_not_remembered(folder, hashed, monkeypatch):
    monkeypatch.setattr("prefill_pool.cache.file_identity._SETTLED_NS", 3600 * 10**9)
    assert digests(folder) == digests(folder) and len(hashed) == 4


def test_a_file_that_changes_once_it_is_mapped_is_not_remembered(folder, hashed, memos):
    mapped = weights.Weights([folder / "model.safetensors"], "stored")
    overwrite_keeping_size_and_mtime(folder / "model.safetensors")
    assert mapped.digest(("model.",), {}) and not memos.exists()


def test_a_cache_folder_that_cannot_be_made_only_costs_time(folder, hashed, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    assert digests(folder) == digests(folder) and len(hashed) == 4


def test_a_memo_that_is_cut_altered_or_under_another_key_is_absent(memos):
    remember("key", "abc")
    [path] = memos.iterdir()
    whole = path.read_bytes()
    remember("other", "xyz")
    [other] = set(memos.iterdir()) - {path}
    assert recall("key") == "abc"
    cuts = [whole[:size] for size in range(len(whole))]
    for damaged in [*cuts, whole.replace(b'"abc"', b'"abd"'), b"\xff" + whole, other.read_bytes()]:
        path.write_bytes(damaged)
        assert recall("key") is None


def test_the_cache_commands_neither_count_nor_clear_memos():
    remember("key", "abc")
    tier = DiskTier(user_cache_folder(), 10**6)
    assert (holdings(tier), clear(tier), recall("key")) == ([], 0, "abc")


@pytest.fixture
def fake_hub(folder, monkeypatch):
    """Its commits are folders, and it counts how often it is asked."""
    state = SimpleNamespace(newest=folder, asked=0)

    def snapshot_download(name, revision, **_):
        state.asked += 1
        return folder.with_name(revision) if revision else state.newest

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    return state


def test_the_hub_is_asked_for_the_newest_commit_only_now_and_then(fake_hub, folder, monkeypatch):
    first, asked = load_model("some/model").id, fake_hub.asked
    fake_hub.newest = shutil.copytree(folder, folder.with_name("second"))
    assert load_model("some/model").id == load_same_model(first).id == first and fake_hub.asked == asked
    with monkeypatch.context() as later:
        later.setattr(checkpoint, "_NEWEST_FOR_S", 0)
        assert load_model("some/model").id.commit == "second"
    assert load_same_model(first).id == first
    assert load_model("some/model").id.commit == "second"


@pytest.mark.parametrize("lost", ["model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("loaded_before", [False, True])
def test_half_a_download_sends_each_run_to_the_hub(fake_hub, folder, lost, loaded_before):
    if loaded_before:
        load_model("some/model")
    (folder / lost).unlink()
    for _ in range(2):
        asked = fake_hub.asked
        with pytest.raises(SetupError, match=lost):
            load_model("some/model")
        assert fake_hub.asked > asked


def test_a_folder_beats_a_remembered_hub_id(fake_hub, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    load_model("some/model")
    own = shutil.copytree(folder, tmp_path / "some" / "model")
    assert load_model("some/model").checkpoint.folder == own


def test_a_revision_answers_as_its_files_do_and_is_not_taken_for_the_newest(fake_hub, folder):
    def answer(**settings):
        with Pool(in_process=True, precision="f32", **settings) as pool:
            return pool.answer(chat("Hi"))

    tagged = write_tiny_model(folder.with_name("v1"), seed=1)
    assert load_model("some/model").id.commit == "first"
    assert_same([answer(model="some/model", revision="v1")], [answer(model=str(tagged))])
    assert load_model("some/model").id.commit == "first"
    with pytest.raises(SetupError, match="is a folder"):
        answer(model=str(tagged), revision="v1")
