"""Sources, batch files and outputs in a real S3 server."""

import gc
import gzip
import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest

from prefill_pool import api
from prefill_pool.cli.estimates import estimator_for
from prefill_pool.configs.errors import SetupError
from prefill_pool.data.questions import Question
from prefill_pool.data.sources.find import split_arguments
from prefill_pool.storage import buckets, stores
from prefill_pool.storage.reader import ALLOW_ALL, MediaReader
from tests.support.jobs import ask_here, find
from tests.support.packed import document, write_archive
from tests.support.processes import cli, free_port, wait_for
from tests.support.s3 import SECRET, S3Server, isolated
from tests.support.samples import batch_line, chat, drawing, file_bytes, image, read_rows
from tests.support.server import Server

QUESTION = Question(text="Red?", choices=("yes", "no"))
PICTURES, SHARDS = 150, 3
READ_AHEAD = 32  # requests, in the runs that `driver` starts
WITH_A_SHORT_WINDOW = f"""
from prefill_pool.cli.main import app
from prefill_pool.pipeline.backends import pool
pool._REQUESTS_A_WORKER = {READ_AHEAD // 2}
app()
"""


@pytest.fixture
def in_a_place_of_its_own(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name, value in {"MODEL": tiny_model, "PRECISION": "f32", "DETAIL": "low", "IN_PROCESS": 1}.items():
        monkeypatch.setenv(f"PREFILL_POOL_{name}", str(value))


def put(key, data):
    Path("upload").write_bytes(data)
    buckets.upload(Path("upload"), f"s3://bucket/{key}")


def put_archive(key, files):
    put(key, write_archive(Path(f"archive{key[-4:]}"), files).read_bytes())


def get(key):
    buckets.download(f"s3://bucket/{key}", Path("download"))
    return Path("download")


def keys(prefix):
    return [url.removeprefix("s3://bucket/") for url in buckets.list_objects(f"s3://bucket/{prefix}")]


def ask(source, output, on_progress=lambda _: None, **options):
    return ask_here(source, [QUESTION], output, None, on_progress, **options)


def saved_rows():
    """Only whole ones, since a run may be writing."""
    texts = [path.read_text() for path in Path("state").glob("**/rows.jsonl")]
    return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]


@contextmanager
def driver(log):
    arguments = ["ask", "s3://bucket/shards", QUESTION.text, "--choices", "yes,no", "-o", "s3://bucket/out/a.parquet"]
    with subprocess.Popen([sys.executable, "-c", WITH_A_SHORT_WINDOW, *arguments, "--scores"], stderr=log) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.thorough
@isolated
def test_ask_goes_from_shards_to_parquet_though_the_driver_and_the_store_are_killed(
    in_a_place_of_its_own, tmp_path, monkeypatch
):
    pictures = {f"{number:04}.png": file_bytes(drawing(number, (32, 32))) for number in range(PICTURES)}
    Path("folder").mkdir()
    for name, data in pictures.items():
        Path("folder", name).write_bytes(data)
    with S3Server(tmp_path / "store") as server, Path("log").open("w") as log:
        server.use(monkeypatch)
        for shard in range(SHARDS):
            names = [*pictures][shard * PICTURES // SHARDS :][: PICTURES // SHARDS]
            put_archive(f"shards/{shard}.tar", {name: pictures[name] for name in names} | {"0000.json": b"{}"})

        with driver(log) as first:
            wait_for(lambda: first.poll() is not None or len(saved_rows()) >= 20)
        before = {row["id"] for row in saved_rows()}
        assert first.returncode == -signal.SIGKILL and before and not keys("out")

        with driver(log) as second:
            wait_for(lambda: second.poll() is not None or len(saved_rows()) > len(before))
            server.kill()
            assert len(saved_rows()) + READ_AHEAD < PICTURES, "some members must be unread when the store dies"
            server.start()
            assert second.wait(120) == 0, Path("log").read_text()
        assert keys("out") == ["out/a.parquet"]
        table = pq.read_table(get("out/a.parquet")).to_pydict()

    assert before < {row["id"] for row in saved_rows()}
    assert f"{PICTURES - len(before)} answered, {len(before)} kept" in Path("log").read_text()
    assert table["file"] == [f"{place * SHARDS // PICTURES}.tar#member={name}" for place, name in enumerate(pictures)]
    monkeypatch.setenv("PREFILL_POOL_CACHE_DIR", "an empty cache")
    ask("folder", Path("folder.parquet"), scores=True)
    wanted = pq.read_table("folder.parquet").to_pydict()
    assert table["answer"] == wanted["answer"] and not any(table["error"])
    odds, wanted_odds = (np.log(it["p_yes"]) - np.log(it["p_no"]) for it in (table, wanted))
    assert odds == pytest.approx(wanted_odds, abs=1e-2) and wanted_odds.std() > 0.5


@isolated
def test_sources_and_outputs_in_a_bucket(in_a_place_of_its_own, tmp_path, monkeypatch):
    """One test in several parts, since a store takes seconds to start."""
    with S3Server(tmp_path / "store") as server:
        server.use(monkeypatch)
        files = {"a.png": file_bytes(drawing(1)), "b/c d.png": file_bytes(drawing(2)), "fax.tif": document(2, "TIFF")}
        for name, data in (files | {".git/e.png": b"-", "@eaDir/f.png": b"-"}).items():
            put(f"in/{name}", data)
        for key in ("in/x.tar", "shards/1.tar", "shards/2.zip", "shards/old/3.tar"):
            put_archive(key, {"a.png": files["a.png"]})
        check_sources(files)
        check_batches(monkeypatch)
        check_tables(monkeypatch)


def check_sources(files):
    def names(*sources):
        return [item.name for item in find([f"s3://bucket/{source}" for source in sources])]

    assert split_arguments("s3://bucket/a", ["s3://bucket/*", "What?"]) == (
        ["s3://bucket/a", "s3://bucket/*"],
        ["What?"],
    )
    assert (
        names("in") == names("in/") == ["a.png", "b/c d.png", "fax.tif#page=1", "fax.tif#page=2", "x.tar#member=a.png"]
    )
    assert names("shards") == ["1.tar#member=a.png", "2.zip#member=a.png", "old/3.tar#member=a.png"]
    assert (
        names("shards/*.tar") == names("shards/1.tar") == names("shards/1.tar#member=a.png") == ["1.tar#member=a.png"]
    )
    assert names("in/*/") == ["b/c d.png"]
    assert names("in/a.png", "in/fax.tif#page=2") == ["s3://bucket/in/a.png", "s3://bucket/in/fax.tif#page=2"]
    put("lists/m.csv", b"photo\n../in/b/c d.png\n../in/x.tar#member=a.png\ns3://bucket/in/fax.tif#page=2")
    read = [MediaReader(ALLOW_ALL, Path()).read(item.url) for item in find(["s3://bucket/lists/m.csv"])]
    assert read == [files["b/c d.png"], files["a.png"], files["fax.tif"]]
    put("lists/bad.csv", b"photo\na.png,more")
    for source, cause in [
        ("i", "no object or prefix"),
        ("in/*.gif", "matches"),
        ("lists/bad.csv", "s3://.*bad.csv, line"),
    ]:
        with pytest.raises(SetupError, match=cause):
            names(source)
    for source in (f"s3://key:{SECRET}@bucket/in", f"s3://bucket/in/a.png?X-Amz-Signature={SECRET}"):
        with pytest.raises(SetupError, match="belong in the environment") as refusal:
            find([source])
        assert SECRET not in str(refusal.value)


def check_batches(monkeypatch):
    urls = ["a.png", "./b/c d.png", "../shards/2.zip#member=a.png", "s3://bucket/in/fax.tif#page=2", "absent.png"]
    lines = [batch_line(str(place), chat(image(url), max_tokens=2)).strip() for place, url in enumerate(urls)]
    put("in/batch.jsonl.gz", gzip.compress("\n\n".join(lines).encode()))
    batch, output = "s3://bucket/in/batch.jsonl.gz", "s3://bucket/out/rows.jsonl"
    assert api.run(batch, output, limit=2).progress.answered == 2
    begun = read_rows(get("out/rows.jsonl"))

    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another machine").absolute()))
    assert estimator_for((batch, output), {})(None, False).work.kept == 2 and not Path("another machine").exists()
    with api.Pool() as pool:
        progress = pool.run(batch, output).progress
        assert (progress.kept, progress.answered, progress.failed) == (2, 2, 1)
        rows = read_rows(get("out/rows.jsonl"))
        assert rows[:2] == begun and [row["line"] for row in rows] == [1, 3, 5, 7, 9]
        assert rows[0]["fingerprint"] == rows[2]["fingerprint"] != rows[1]["fingerprint"]
        assert "s3://bucket/in/absent.png" in rows[4]["error"]["message"]

        put("out/rows.jsonl", b"my notes\n")
        with pytest.raises(SetupError, match=f"line 1 of {output} is not an output row"):
            pool.run(batch, output)
        with pytest.raises(SetupError, match="not an output row"):
            pool.run(batch, "s3://bucket/out/late.jsonl", on_progress=lambda _: put("out/late.jsonl", b"my notes\n"))
        assert get("out/rows.jsonl").read_bytes() == get("out/late.jsonl").read_bytes() == b"my notes\n"
        with pytest.raises(SetupError, match="as a str"):
            pool.run(batch, Path(output))


def check_tables(monkeypatch):
    def never(_):
        pytest.fail("it must be refused before any answer")

    put("out/mine.csv", b"my notes")
    with pytest.raises(SetupError, match="not written by ask"):
        ask("s3://bucket/in", "s3://bucket/out/mine.csv", never)
    with monkeypatch.context() as patch, pytest.raises(SetupError, match=r"cannot write .* denied"):
        patch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        ask("s3://bucket/in", "s3://bucket/out/a.html", never)

    with monkeypatch.context() as patch, pytest.raises(SetupError, match="answers are safe"):
        patch.setattr(stores, "_PATIENCE_S", 0.2)
        lose_the_store = partial(patch.setenv, "AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
        ask("s3://bucket/in", "s3://bucket/out/a.html", lambda progress: progress.left or lose_the_store())
    assert [ask("s3://bucket/in", "s3://bucket/out/a.html").kept for _ in range(2)] == [5, 5]
    assert get("out/a.html").read_text().count("data:image/webp") == 5

    ask("s3://bucket/in", "a.csv")
    put("in/a.png", file_bytes(drawing(7)))
    gc.collect()  # An origin that an earlier run has left behind would go on with the real `fetch`.
    with mock.patch.object(buckets, "fetch", wraps=buckets.fetch) as fetch:
        assert ask("s3://bucket/in", "a.csv").answered == 1
    assert {call.args[0] for call in fetch.call_args_list} == {"s3://bucket/in/a.png"}


@pytest.mark.thorough
@isolated
def test_run_and_submit_give_equal_rows_in_a_bucket(in_a_place_of_its_own, tmp_path, monkeypatch, tiny_model):
    with S3Server(tmp_path / "store") as store:
        store.use(monkeypatch)
        put_archive("in/x.tar", {"a.png": file_bytes(drawing(1))})
        put("in/batch.jsonl", batch_line("a", chat(image("x.tar#member=a.png"), max_tokens=4)).encode())
        with Server(tiny_model, tmp_path / "server", in_process=True, media_prefixes='["s3://bucket/in"]') as server:
            for command, flags in [("run", ["--dry-run"]), ("run", []), ("submit", server.flags)]:
                done = cli(command, "s3://bucket/in/batch.jsonl", "-o", f"s3://bucket/out/{command}.jsonl", *flags)
                assert done.returncode == 0, done.stderr
        assert keys("out") == ["out/run.jsonl", "out/submit.jsonl"]
        [ran], [submitted] = (read_rows(get(key)) for key in keys("out"))
        assert ran["response"]["body"]["choices"] == submitted["response"]["body"]["choices"]
