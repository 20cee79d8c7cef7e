"""What a release stored opens whole."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
from safetensors import safe_open
from typer.testing import CliRunner

from prefill_pool.api import Pool
from prefill_pool.cli.main import app
from prefill_pool.storage.bucket_output import BucketOutput
from tests.releases.inputs import AGREEING, CONVERTING, OTHER_MODELS, TO_BUCKET, WIDE
from tests.releases.redis_dump import restore_redis
from tests.support.mock_s3 import MockS3
from tests.support.samples import assert_same, cached_tokens, chat, encoded, image, read_rows, words
from tests.support.server import Server


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def open_pool(model, **settings):
    return Pool("settings.toml", model=str(model), in_process=True, **settings)


def answers(rows):
    return [row["response"]["body"] for row in rows if not row["error"]]


def uncached(model, batch_name):
    with open_pool(model, prefix_cache=False, memory_cache_bytes=0) as pool:
        pool.run(batch_name, "uncached.jsonl")
    return answers(read_rows(Path("uncached.jsonl")))


def whole_rows(path):
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]


def test_a_half_finished_output_keeps_its_answers_and_gets_the_rest(sample, model):
    output = sample / "half.jsonl"
    assert not output.read_bytes().endswith(b"\n")
    kept = [row for row in whole_rows(output) if not row["error"]]
    with open_pool(model) as pool:
        result = pool.run("batch.jsonl", output)
    rows = read_rows(output)
    assert [row["custom_id"] for row in rows] == [line["custom_id"] for line in read_rows(sample / "batch.jsonl")]
    assert [rows[row["line"] - 1] for row in kept] == kept
    assert result.progress.kept == len(kept) > 0
    assert result.stats["requests"]["completed"] == len(answers(rows)) - len(kept) > 0
    assert_same(answers(rows), uncached(model, "batch.jsonl"))


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_answers_about_video_and_of_other_families_are_kept(sample, write_model, name):
    output = sample / f"{name}.jsonl"
    before = read_rows(output)
    with open_pool(write_model(name)) as pool:
        assert pool.run("with-video.jsonl", output).progress.kept == len(before) > 0
    assert read_rows(output) == before


def sample_has(name):
    if not Path(name).exists():
        pytest.skip(f"this release could not make {name}")
    return Path(name)


def has_choices(row):
    """The tiny model gives its choices next to none of its probability, so those answers are retired."""
    return "choice_logprobs" in row["response"]["body"]["choices"][0]


@pytest.mark.parametrize("name", ["table.csv", "wide.csv", "wide.parquet"])
def test_ask_goes_on_with_its_table(sample, model, is_early, name):
    table, journal = sample_has(name), Path(f".{name}.ask/rows.jsonl")
    before = read_rows(journal)
    flags = [*(WIDE if "wide" in name else WIDE[:2] + WIDE[-1:]), "--model", model]
    command("ask", *flags, "-o", table, "--stats", "stats.json")
    command("ask", *flags, "-o", anew := table.with_stem("anew"))
    kept, now = [row for row in before if not (is_early and has_choices(row))], read_rows(journal)
    assert all(row in now for row in before if row not in kept) and kept
    assert answers(row for old in kept for row in now if row["id"] == old["id"]) == answers(kept)
    assert json.loads(Path("stats.json").read_text())["requests"]["completed"] == len(now) - len(before)
    assert len(now) - len(before) == len(read_rows(Path(f".{anew.name}.ask/rows.jsonl"))) - len(kept)
    read = pandas.read_parquet if table.suffix == ".parquet" else pandas.read_csv
    pandas.testing.assert_frame_equal(read(table), read(anew), atol=1e-3)


def test_ask_with_agree_loses_no_answer_at_any_detail(sample, model, is_early):
    state = sample_has(".agreed.csv.ask")
    before = [row for path in state.glob("rows*.jsonl") for row in read_rows(path)]
    assert len(list(state.glob("rows*.jsonl"))) == (3 if is_early else 1) and before
    command("ask", *AGREEING, "--model", model)
    now = [row for path in state.glob("rows*") for row in read_rows(path)]
    # An early release's rows are retired whole. A row that stands notes where its picture lies now.
    moved = {} if is_early else {"line_fingerprint": None, "file_status": None}
    assert all(row | moved in [it | moved for it in now] for row in before)


def test_an_answer_without_a_limit_stays_unless_the_release_cut_it(sample, model, is_early):
    whole, cut = read_rows(output := sample_has("open-ended-rows.jsonl"))
    with open_pool(model) as pool:
        assert pool.run("open-ended.jsonl", output).progress.kept == (1 if is_early else 2)
        assert pool.run("open-ended.jsonl", output).progress.kept == 2
    kept, longer = read_rows(output)
    [(start, _)], [(text, _)] = map(words, answers([cut, longer]))
    assert kept == whole and text.startswith(start[:-1]) and (len(text) > 2 * len(start)) == is_early


def test_the_journal_of_an_output_in_a_bucket_is_uploaded_without_asking_again(sample, model, monkeypatch):
    [journal] = sample_has("user-state").rglob("out.jsonl")
    before = read_rows(journal)
    monkeypatch.setenv("XDG_STATE_HOME", str(sample / "user-state"))
    with MockS3(monkeypatch) as store:
        command("run", *TO_BUCKET, "--model", model)
    assert list(map(json.loads, store.objects["out.jsonl"].splitlines())) == before != []


def test_int8_entries_are_listed_and_the_record_explains_a_miss(sample, model, is_early):
    precision = "int8-bf16" if is_early else "int8-int16"
    assert precision in command("cache", "info", "--cache-dir", sample_has("int8-cache"))
    with open_pool(model, cache_dir="int8-cache") as pool:
        pool.answer(chat(image("pictures/a.png")))
        assert pool.stats()["misses"]["other_settings"] == pool.stats()["tiles"]["encoded"] > 0


def test_convert_keeps_its_pages(sample, model):
    journal = sample_has("converted/.convert/rows.jsonl")
    before = {answer["id"]: answer for answer in answers(read_rows(journal))}
    assert "was edited" not in command("convert", *CONVERTING, "--model", model, status=1)
    assert {answer["id"]: answer for answer in answers(read_rows(journal))} == before != {}


def test_the_journal_of_an_output_in_a_bucket_stays_where_it_was(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    assert BucketOutput("s3://jobs/out.jsonl").path == Path("/state/prefill-pool/outputs/3e7f43b5f8454a16/out.jsonl")


def test_the_disk_cache_hits(sample, model):
    assert "sample/tiny (f32)" in command("cache", "info", "--cache-dir", "cache")
    with open_pool(model, cache_dir="cache") as pool:
        stats = pool.run("batch.jsonl", "new.jsonl").stats
    got = answers(read_rows(sample / "new.jsonl"))
    assert encoded(*got) == stats["disk"]["errors"] == 0 < stats["tiles"]["disk_hits"]
    assert_same(got, uncached(model, "batch.jsonl"))


def test_embeddings_in_redis_hit(sample, model, redis_server):
    restore_redis(redis_server.client, sample / "redis.safetensors")
    with open_pool(model, redis=redis_server.url, prefix_cache=False) as pool:
        stats = pool.run("batch.jsonl", "new.jsonl").stats
    got = answers(read_rows(sample / "new.jsonl"))
    assert encoded(*got) == stats["redis"]["errors"] == 0 < stats["tiles"]["redis_hits"]
    assert_same(got, uncached(model, "batch.jsonl"))


def test_every_kv_block_in_redis_hits_and_counts_against_the_budget(sample, model, redis_server):
    redis = redis_server.client
    restore_redis(redis, sample / "redis.safetensors")
    keys, blocks, written = set(redis.keys()), redis.keys("prefill-pool:kv:*"), redis.get("prefill-pool:kv-written")
    with open_pool(model, redis=redis_server.url, redis_kv_bytes=int(written)) as pool:
        stats = pool.run("batch.jsonl", "new.jsonl").stats
        assert set(redis.keys()) - set(redis.keys("*:label:*")) == keys - set(redis.keys("*:label:*"))
        assert stats["prompt_tokens"]["redis_hits"] >= 32 * len(blocks) > 0
        for letter in "abcdefgh":
            pool.answer(chat(letter * 100))
    assert not redis.exists(*blocks)
    got = answers(read_rows(sample / "new.jsonl"))
    assert encoded(*got) == 0 < cached_tokens(got[0])
    assert_same(got, uncached(model, "batch.jsonl"))


@pytest.mark.parametrize(("cache", "tolerance"), [("cache", 0), ("empty", 1e-4)])
def test_an_export_has_the_same_names_and_tensors(sample, model, cache, tolerance):
    flags = ["--config", "settings.toml", "--model", model, "--cache-dir", cache]
    command("cache", "export", "pictures/a.png", "-o", "new.safetensors", *flags)
    with safe_open("export.safetensors", "numpy") as old, safe_open("new.safetensors", "numpy") as new:
        assert new.metadata().items() >= (old.metadata() | {"model": str(model)}).items()
        assert {*new.keys()} >= {*old.keys()} != set()
        for name, tensor in old.get_tensors().items():
            np.testing.assert_allclose(new.get_tensor(name), tensor, atol=tolerance, rtol=0, strict=True)


def test_a_folder_of_shards_is_written_again_with_the_same_index_and_tensors(sample, model):
    def read():
        index = json.loads(Path("shards/embeddings.safetensors.index.json").read_text())
        assert {path.name for path in Path("shards").glob("*.safetensors")} == {*index["weight_map"].values()}
        places = index["weight_map"].items()
        return {name: safe_open(Path("shards", shard), "numpy").get_tensor(name).tobytes() for name, shard in places}

    # A release from before shards has the same tensors in its one file.
    one_file = safe_open("export.safetensors", "numpy").get_tensors()
    old = read() if Path("shards").exists() else {name: tensor.tobytes() for name, tensor in one_file.items()}
    flags = ["--config", "settings.toml", "--model", model, "--cache-dir", "cache"]
    command("cache", "export", "pictures/a.png", "-o", "shards", *flags)
    assert read().items() >= old.items() != set()


def test_a_server_takes_up_its_state_and_submit_finds_its_batch(sample, model):
    state = sample / "state"
    files = [json.loads(path.read_text()) for path in state.glob("files/*.json")]
    contents = [(state / "files" / file["id"]).read_bytes() for file in files]
    records = [json.loads(path.read_text()) for path in state.glob("batches/*/batch.json")]
    finished, unfinished = sorted(records, key=lambda record: record["status"] != "completed")
    kept = whole_rows(state / "batches" / unfinished["id"] / "rows.jsonl")

    with Server(model, state, in_process=True) as server:
        command("submit", "unfinished.jsonl", "-o", "unfinished-rows.jsonl", *server.flags)
        batches = {batch["id"]: batch for batch in server.http.get("/v1/batches").json()["data"]}
        assert batches.keys() == {finished["id"], unfinished["id"]}, "submit did not follow its note"
        assert batches[finished["id"]].items() >= finished.items()
        assert batches[unfinished["id"]]["status"] == "completed"
        for file, content in zip(files, contents, strict=True):
            assert server.http.get(f"/v1/files/{file['id']}").json().items() >= file.items()
            assert server.openai.files.content(file["id"]).content == content
        computed = server.stats()["requests"]["completed"]

    assert {file["purpose"] for file in files} == {"vision", "batch", "batch_output"}
    rows = read_rows(sample / "unfinished-rows.jsonl")
    assert [rows[row["line"] - 1] for row in kept] == kept != []
    assert computed == len(rows) - len(kept) > 0
    assert_same(answers(rows), uncached(model, "unfinished.jsonl"))
    assert not (sample / "unfinished-rows.jsonl.batch").exists()
