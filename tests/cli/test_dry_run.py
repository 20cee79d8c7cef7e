import json
import re

import pytest
from typer.testing import CliRunner

from prefill_pool.cache.disk import DiskTier
from prefill_pool.cli.main import app
from prefill_pool.configs.settings import load_settings
from prefill_pool.engine.costs import DecoderCosts, EncoderCosts
from prefill_pool.jobs import dry_run, workload
from prefill_pool.pipeline.progress import Pace
from tests.support.samples import chat, encoded, image, read_bodies, write_batch, write_pictures


def about(pictures, questions=("What?", "Why?")):
    return [chat(image(picture), question) for picture in pictures for question in questions]


@pytest.fixture
def run(tmp_path, tiny_model):
    def invoke(bodies, *flags, output="out.jsonl", status=0, cache=("--cache-dir", tmp_path / "cache")):
        files = [write_batch(tmp_path / "in.jsonl", bodies), "-o", tmp_path / output, "--stats", tmp_path / "stats"]
        pool = ["--model", tiny_model, "--precision", "f32", *cache, *["--in-process"] * ("--dry-run" not in flags)]
        result = CliRunner().invoke(app, list(map(str, ["run", *files, *pool, *flags])))
        assert result.exit_code == status, result.output
        return result.output, json.loads((tmp_path / "stats").read_text())

    return invoke


@pytest.fixture
def a_minute_a_tile(monkeypatch):
    def measure_encoder(model, device, items):
        return EncoderCosts(token_s=60 / items[0].span.layout.tile_tokens)

    monkeypatch.setattr(dry_run, "measure_encoder", measure_encoder)
    monkeypatch.setattr(dry_run, "measure_decoder", lambda *_: DecoderCosts())


def test_a_dry_run_writes_nothing_and_counts_what_the_run_then_does(run, tmp_path):
    bodies = [*about(range(3)), chat(image("gone.png"))]
    said, foreseen = run(bodies, "--dry-run", output="new/out.jsonl")
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "stats"}
    assert re.search(r"items +3\n", said) and re.search(r"failing +1. The first: line 7: .*gone.png", said)
    _, stats = run(bodies, status=1)
    assert list(foreseen) == ["requests", "tiles", "tiles_cached", "cache_bytes", "seconds"] and foreseen["seconds"] > 0
    assert (foreseen["requests"], foreseen["tiles"]) == (stats["requests"]["completed"], stats["tiles"]["encoded"])
    stored = sum(size for key, size in DiskTier(tmp_path / "cache", 10**9).sizes() if key.startswith("tile:"))
    assert 0 < stored - foreseen["cache_bytes"] < 200 * foreseen["tiles"]  # Each entry has a header.


@pytest.mark.parametrize("tier", ["disk", pytest.param("redis", marks=pytest.mark.redis_server)])
def test_a_dry_run_leaves_out_kept_answers_and_cached_tiles(run, tmp_path, request, tier, a_minute_a_tile):
    cache = ("--cache-dir", tmp_path / "cache")
    if tier == "redis":
        cache = ("--redis", request.getfixturevalue("redis_server").url)
    run(about([0, 1]), cache=cache)
    (output := tmp_path / "out.jsonl").write_bytes(before := output.read_bytes() + b'{"id": "batch_req_torn')
    bodies = about([0]) + about([1], ["What?", "Changed?"]) + about([2])
    said, foreseen = run(bodies, "--dry-run", cache=cache)
    assert output.read_bytes() == before and "3 to answer, and 3 kept" in said
    _, stats = run(bodies, cache=cache)
    assert foreseen["requests"] == stats["requests"]["completed"]
    assert foreseen["tiles_cached"] == foreseen["tiles"] - stats["tiles"]["encoded"] > 0


def test_a_limit_estimates_the_tiles_that_are_left_though_its_own_were_cached(run, tmp_path, a_minute_a_tile):
    run(about([0]), output="other.jsonl")
    said, stats = run(about(range(3)), "--limit", 2)
    assert stats["tiles"]["encoded"] == 0
    run(about(range(3)))
    tiles = encoded(*read_bodies(tmp_path / "out.jsonl"))
    assert f"4 to answer, with {tiles} tiles to encode: about 0:{tiles:02}:" in said


def test_a_limit_on_a_resume_does_not_take_kept_lines_for_work(run, a_minute_a_tile):
    bodies = [chat(f"Line {line}") for line in range(20)]
    run(bodies)
    said, _ = run([chat("New"), chat("Newer"), *bodies[2:]], "--limit", 1)
    assert "The rest is 1 to answer" in said


def test_ask_foresees_its_own_work_and_leaves_no_file(tmp_path, tiny_model, monkeypatch, a_minute_a_tile):
    def ask(*arguments):
        files = [photos, *arguments, "-o", tmp_path / "out.csv", "--stats", tmp_path / "stats"]
        result = CliRunner().invoke(app, list(map(str, ["ask", *files, "--model", tiny_model, "--max-tokens", 2])))
        assert result.exit_code == 0, result.output
        return result.output, json.loads((tmp_path / "stats").read_text())

    monkeypatch.setenv("PREFILL_POOL_CACHE_DIR", str(tmp_path / "cache"))
    photos = write_pictures(tmp_path / "photos", "a.png", "b.png", "c.png")
    _, cold = ask("What?", "--dry-run")
    assert {path.name for path in tmp_path.iterdir()} == {"photos", "stats"}
    said, first = ask("What?", "--limit", 1)
    _, warm = ask("What?", "Why?", "--dry-run")
    _, rest = ask("What?", "Why?")
    assert f"2 to answer, with {rest['tiles']['encoded']} tiles to encode" in said
    assert cold["tiles"] == warm["tiles"] == first["tiles"]["encoded"] + rest["tiles"]["encoded"]
    assert (warm["requests"], warm["tiles_cached"]) == (rest["requests"]["completed"], first["tiles"]["encoded"])


def test_a_sample_counts_nearly_what_all_lines_do(tmp_path, tiny_model, monkeypatch, a_minute_a_tile):
    monkeypatch.setattr(workload, "_STRETCH_LINES", 8)
    batch = write_batch(tmp_path / "in.jsonl", about(range(100), ["A?", "B?", "C?"]))
    files, settings = (batch, tmp_path / "out"), load_settings(model=str(tiny_model))
    whole, part = (dry_run.estimate(files, settings, None, sample).work for sample in (False, True))
    assert part.is_sampled and not whole.is_sampled
    for name in ("requests", "tiles", "prefill_tokens"):
        assert getattr(part, name) == pytest.approx(getattr(whole, name), rel=0.15)


@pytest.mark.parametrize(
    "lines, done",  # A line is its seconds, and whether an earlier answer stands.
    [
        ([(0.01, True)] * 1000 + [(5, False)] * 20, 1002),
        ([(5, False)] * 3 + [(0.01, True)] * 1000 + [(5, False)] * 3, 5),
        ([(0.01, False)] * 1000 + [(5, False)] * 100, 1030),
    ],
    ids=["kept lines first", "kept lines later", "a cached start"],
)
def test_the_time_left_goes_by_recent_answers_and_not_by_kept_lines(lines, done):
    pace, seconds, whole_s = Pace(len(lines), sum(kept for _, kept in lines)), 0, sum(cost for cost, _ in lines)
    for cost, kept in lines[:done]:
        pace.observe(seconds := seconds + cost, kept, kept, not kept)
    assert pace.seconds_left == pytest.approx(whole_s - seconds, rel=0.05)
