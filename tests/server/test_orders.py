"""`--on-server`: jobs from bucket to bucket, on a server without Ray."""

import csv
import io
import json
import shutil
import threading

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from prefill_pool.cli.main import app
from tests.support.archive_bytes import tar_bytes
from tests.support.mock_s3 import MockS3
from tests.support.packed import document
from tests.support.processes import wait_for
from tests.support.samples import drawing, file_bytes
from tests.support.server import Server

ASK = ["ask", "s3://bucket/in/photos", "Red?", "--choices", "Yes,No"]


@pytest.fixture(scope="module")
def store():
    with pytest.MonkeyPatch.context() as patch, MockS3(patch) as store:
        store.objects["in/photos/a.tar"] = tar_bytes({f"{seed}.png": file_bytes(drawing(seed)) for seed in range(6)})
        store.objects["in/scans/d.tif"] = document(2, "TIFF")
        store.objects["private/secret.png"] = file_bytes(drawing(9))
        yield store


@pytest.fixture(scope="module")
def server(store, tiny_model, tiny_siglip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("orders")
    prefixes = {"media_prefixes": '["s3://bucket/in"]', "output_prefixes": '["s3://bucket/out"]'}
    settings = {"in_process": True, "read_on_nodes": True, "embedding_model": tiny_siglip, "detail": "low"}
    with Server(tiny_model, folder / "state", prefix=["env", f"XDG_STATE_HOME={folder}"], **settings, **prefixes) as it:
        yield it


@pytest.fixture(autouse=True)
def on_a_laptop(tmp_path, monkeypatch, server):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def there(server):
    return lambda *arguments: command(*arguments, "--on-server", *server.flags)


@pytest.fixture
def here(tiny_model, tiny_siglip):
    flags = "--model", tiny_model, "--embedding-model", tiny_siglip, "--precision", "f32", "--in-process"
    return lambda *arguments: command(*arguments, *flags, *["--detail", "low"] * (arguments[0] == "ask"))


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    return result.exit_code, " ".join(result.output.split())


def table(store, key):
    return list(csv.DictReader(io.StringIO(store.objects[key].decode("utf-8-sig"))))


def test_a_job_moves_between_a_laptop_a_server_and_another_machine(store, there, here, tmp_path):
    output = "-o", "s3://bucket/out/moving.csv"
    assert "2 answered" in here(*ASK, *output, "--limit", 2)[1]
    assert not [key for key in store.objects if ".moving.csv.ask" in key]
    assert "3 answered, 2 kept" in there(*ASK, *output, "--limit", 3)[1]
    shutil.rmtree(tmp_path / "state")
    assert "1 answered, 5 kept" in here(*ASK, *output)[1]
    assert "0 answered, 6 kept" in there(*ASK, *output)[1]
    assert here(*ASK, "-o", "s3://bucket/out/local.csv")[0] == 0
    assert table(store, "out/moving.csv") == table(store, "out/local.csv")
    shutil.rmtree(tmp_path / "state")
    assert (
        "6 answered, 0 failed"
        in here("ask", "s3://bucket/out/moving.csv", "Blue?", "--max-tokens", 1, "-o", "x.csv")[1]
    )


def test_documents_and_vectors_go_on_from_the_journals_beside_them(store, there, here, tiny_model, monkeypatch):
    monkeypatch.setenv("PREFILL_POOL_KV_CACHE_BYTES", "8MB")
    convert = "convert", "s3://bucket/in/scans", "-o", "s3://bucket/out/texts", "--max-tokens", 3
    assert "2 pages read" in there(*convert, "--model", tiny_model)[1] and store.objects["out/texts/d.tif.md"]
    assert "0 pages read, 2 kept" in here(*convert)[1]
    embed = "embed", "s3://bucket/in/photos", "-o", "s3://bucket/out/vectors.parquet"
    assert "6 read" in there(*embed)[1]
    first = pq.read_table(io.BytesIO(store.objects["out/vectors.parquet"]))
    assert "0 read, 6 unchanged" in here(*embed)[1]
    assert first.num_rows == 6 and pq.read_table(io.BytesIO(store.objects["out/vectors.parquet"])) == first


def test_a_job_outlives_its_client_and_the_same_order_finds_it(store, server):
    order = {"command": "ask", "sources": ASK[1:2], "output": "s3://bucket/out/held.csv"}
    order["questions"], released = [{"text": "Red?", "max_tokens": 1}], threading.Event()
    store.interfere = lambda *_: released.wait(30) and None
    first, second = (server.http.post("/v1/jobs", json=order).json()["id"] for _ in range(2))
    other = server.http.post("/v1/jobs", json=order | {"wide": True})
    released.set()
    assert first == second and other.status_code == 409 and first in other.text
    wait_for(lambda: server.http.get(f"/v1/batches/{first}").json()["status"] == "completed")
    assert server.http.get(f"/v1/batches/{first}").json()["request_counts"] == {"total": 6, "completed": 6, "failed": 0}
    assert len(table(store, "out/held.csv")) == 6


@pytest.mark.parametrize(
    ("source", "output", "cause"),
    [
        ("s3://bucket/private", "s3://bucket/out/x.csv", "media_prefixes does not allow"),
        ("s3://bucket/in/../private", "s3://bucket/out/x.csv", "media_prefixes does not allow"),
        ("s3://bucket/in/{.,.}./private", "s3://bucket/out/x.csv", "media_prefixes does not allow"),
        ("s3://bucket/in/photos", "s3://bucket/in/x.csv", "output_prefixes does not allow"),
        ("s3://bucket/in/photos", "s3://bucket/out/x.txt", "must end in one of"),
        ("s3://bucket/in/photos", "x.csv", "x.csv is in no bucket"),
        (".", "s3://bucket/out/x.csv", ". is in no bucket"),
        ("s3://key:hidden@bucket/in", "s3://bucket/out/x.csv", "credentials belong in the environment"),
        ("s3://bucket/in/nothing", "s3://bucket/out/x.csv", "failed on the server: there is no object or prefix"),
    ],
)
def test_an_order_that_cannot_run_says_why(store, there, source, output, cause):
    status, said = there("ask", source, "Red?", "-o", output)
    assert status == 2 and cause in said and "hidden" not in said
    assert not [key for _, key in store.requests if key.startswith("private")]


def test_a_manifest_or_an_example_reaches_no_more_than_the_operator_allows(store, there, server, tmp_path):
    drawing(3).save(tmp_path / "on-disk.png")
    names = ["photos/a.tar#member=1.png", "../private/secret.png", str(tmp_path / "on-disk.png")]
    store.objects["in/list.csv"] = "\n".join(["image", *names]).encode()
    for output in ("list.csv", "list.html"):
        status, said = there(
            "ask", "s3://bucket/in/list.csv", "Red?", "--max-tokens", 1, "-o", f"s3://bucket/out/{output}"
        )
        assert status == 1 and "1 answered, 2 failed" in said
    assert store.objects["out/list.html"].count(b"data:image/webp;base64,") == 1
    assert not [key for _, key in store.requests if key.startswith("private")]
    question = {"text": "Red?", "example": [{"media": str(tmp_path / "on-disk.png"), "answer": "Yes"}]}
    order = {"command": "ask", "sources": ASK[1:2], "output": "s3://bucket/out/x.csv", "questions": [question]}
    refusal = server.http.post("/v1/jobs", json=order)
    assert refusal.status_code == 400 and "must be in a bucket" in json.dumps(refusal.json())
