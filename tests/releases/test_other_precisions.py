"""`auto` and `int8` go on using what they stored before they came to our own kernels."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from prefill_pool.cache.disk import DiskTier
from prefill_pool.configs.settings import needs_kernels
from prefill_pool.engine.costs import DecoderCosts
from prefill_pool.engine.devices import native_precisions
from prefill_pool.jobs import dry_run
from prefill_pool.workers import local
from tests.releases.test_stored import command, open_pool, sample_has, whole_rows
from tests.support.samples import chat, encoded, image, read_rows, write_pictures
from tests.support.server import ThreadServer

OFFERED = native_precisions()["CPU"]
pytestmark = pytest.mark.skipif("int16" not in OFFERED, reason="needs our kernels")


@pytest.fixture(autouse=True)
def own_kernels_first(monkeypatch):
    """As on a CPU without AMX."""
    offered = tuple(sorted(OFFERED, key=lambda precision: not needs_kernels(precision)))
    monkeypatch.setattr(local, "native_precisions", lambda: {"CPU": offered})


def with_stats(*arguments, model, precision="auto", status=0):
    flags = ["--config", "settings.toml", "--model", model, "--precision", precision, "--stats", "stats.json"]
    command(*arguments, *flags, status=status)
    return json.loads(Path("stats.json").read_text())


def test_auto_keeps_answers_of_f32_with_and_without_their_pictures(sample, model):
    output = sample / "half.jsonl"
    kept = [row for row in whole_rows(output) if not row["error"]]
    with open_pool(model, precision="auto", cache_dir="cache") as pool:
        stats = pool.run("batch.jsonl", output).stats
        assert stats["workers"][0]["precision"] == "int16" and stats["other_precisions"]["answers"] == len(kept)
        assert stats["tiles"]["encoded"] == 0 < stats["other_precisions"]["tiles"]
        shutil.rmtree(sample / "pictures")
        result = pool.run("batch.jsonl", output)
    assert result.progress.unverified > 0 == result.progress.answered
    assert result.stats["other_precisions"]["answers"] == len(kept)
    assert [read_rows(output)[row["line"] - 1] for row in kept] == kept


def test_auto_keeps_an_answer_that_a_release_ran_with_its_own_limit(sample, model):
    output = sample_has("open-ended-rows.jsonl")
    Path("first.jsonl").write_text(Path("open-ended.jsonl").read_text().splitlines()[0])
    with open_pool(model, precision="auto") as pool:
        assert pool.run("first.jsonl", output).progress.kept == 1


def test_a_dry_run_warming_and_an_export_find_the_tiles_of_f32(sample, model, monkeypatch):
    def tiles():
        return {key for key, _ in DiskTier(sample / "cache", 10**9).sizes() if key.startswith(("tile", "item"))}

    monkeypatch.setattr(dry_run, "measure_decoder", lambda *_: DecoderCosts())
    before, cache = tiles(), ["--cache-dir", "cache"]
    foreseen = with_stats("run", "batch.jsonl", "-o", "new.jsonl", "--dry-run", *cache, model=model)
    assert foreseen["tiles_cached"] == foreseen["tiles"] > 0
    warmed = with_stats("cache", "warm", "pictures/a.png", *cache, model=model)
    assert warmed["other_precisions"]["tiles"] == warmed["tiles"]["total"] > 0
    with_stats("cache", "export", "pictures/a.png", "-o", "new.safetensors", *cache, model=model)
    [old], [new] = (load_file(name).values() for name in ("export.safetensors", "new.safetensors"))
    np.testing.assert_array_equal(new, old.astype(np.float16).astype(np.float32), strict=True)
    assert tiles() == before


@pytest.mark.skipif("int8-int16" not in OFFERED, reason="needs VNNI")
def test_int8_uses_the_tiles_of_int8_and_auto_does_not(sample, model):
    for precision, cache, hits in [
        ("int8", "int8-cache", True),
        ("auto", "int8-cache", False),
        ("int8", "cache", False),
    ]:
        with open_pool(model, precision=precision, cache_dir=sample_has(cache)) as pool:
            assert (encoded(pool.answer(chat(image("pictures/a.png"), max_tokens=1))) == 0) == hits


def test_ask_keeps_what_a_server_in_f32_answered_once_that_runs_in_auto(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "pictures", "a.png")

    def kept_and_asked(precision):
        server = ThreadServer(tiny_model, tmp_path / precision)
        server._settings["precision"] = precision
        with server:
            flags = ["--max-tokens", 2, "-o", "asked.csv", "--stats", "stats.json", *server.flags]
            command("ask", "pictures/a.png", "What?", *flags)
        stats = json.loads(Path("stats.json").read_text())
        return stats["other_precisions"]["answers"], stats["requests"]["completed"]

    assert [kept_and_asked("f32"), kept_and_asked("auto")] == [(0, 1), (1, 0)]
