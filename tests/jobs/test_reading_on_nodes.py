"""Workers read buckets themselves, and give what the driver would. Here the worker is an engine in this process."""

import json
import threading
from collections import Counter

import numpy as np
import pytest

from prefill_pool.api import Pool
from prefill_pool.pipeline import nodes
from prefill_pool.pipeline.backends.pool import PoolBackend
from prefill_pool.storage import archives, stores
from prefill_pool.storage.stores import StorageError
from tests.support.archive_bytes import tar_bytes, zip_bytes
from tests.support.mock_s3 import MockS3
from tests.support.packed import document
from tests.support.samples import chat, drawing, file_bytes, image, read_rows, write_batch

QUESTIONS = [
    {"name": "red", "text": "Red?", "choices": ["Yes", "No"]},
    {"name": "why", "text": "Why {red}?", "max_tokens": 2},
]


def pictures(*seeds):
    return {f"{seed}.png": file_bytes(drawing(seed)) for seed in seeds}


@pytest.fixture
def store(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with MockS3(monkeypatch) as store:
        store.objects["in/a.tar"] = tar_bytes(pictures(*range(12)) | {"d.pdf": document(2, "PDF")})
        store.objects["in/b.zip"] = zip_bytes(pictures(12, 13))
        store.objects |= {f"in/{name}": data for name, data in pictures(14).items()}
        store.objects["in/c.tif"] = document(3, "TIFF")
        yield store


@pytest.fixture(scope="module")
def pools(tiny_model, tiny_siglip):
    settings = {"model": str(tiny_model), "embedding_model": str(tiny_siglip), "precision": "f32", "detail": "low"}
    with (
        Pool(in_process=True, read_on_nodes=True, **settings) as on_nodes,
        Pool(in_process=True, **settings) as on_driver,
    ):
        yield on_nodes, on_driver


@pytest.fixture
def on_driver(monkeypatch):
    """The names of the rows that the driver has prepared itself."""
    prepared, prepare = [], PoolBackend.prepare
    monkeypatch.setattr(PoolBackend, "prepare", lambda *given: prepared.append(given[1].media_name) or prepare(*given))
    return prepared


def assert_same_tables(one, other):
    for row, wanted in zip(one.to_pylist(), other.to_pylist(), strict=True):
        assert row == pytest.approx(wanted, abs=1e-4)


def fates(pool, *arguments, **options):
    seen = []
    pool.table(*arguments, on_progress=seen.append, **options)
    return seen[-1].answered, seen[-1].kept, seen[-1].failed


def test_members_pages_and_follow_ups_get_the_drivers_answers_and_counts(store, pools, on_driver, monkeypatch):
    indexers, index = Counter(), archives._members
    monkeypatch.setattr(
        archives, "_members", lambda *given: indexers.update([threading.current_thread().name]) or index(*given)
    )
    before = pools[0].stats()["requests"]["completed"]
    table = pools[0].table("s3://bucket/in", QUESTIONS, wide=True, scores=True)
    assert table.num_rows == 20 and not on_driver and indexers == {"errand": 2}
    assert pools[0].stats()["requests"]["completed"] - before == 40
    assert not [key for _, key in store.requests if "#member=" in key]
    assert_same_tables(table, pools[1].table("s3://bucket/in", QUESTIONS, wide=True, scores=True))


def test_saved_answers_are_kept_by_status_and_by_content_whoever_gave_them(store, pools, on_driver):
    ask = ["s3://bucket/in", QUESTIONS[:1]]
    assert fates(pools[1], *ask, output="out.csv", limit=5) == (5, 0, 0)
    on_driver.clear()
    assert fates(pools[0], *ask, output="out.csv", limit=3) == (3, 5, 0)
    assert fates(pools[0], *ask, output="out.csv") == (12, 8, 0)
    store.objects["in/moved.zip"] = store.objects.pop("in/b.zip")
    store.objects["in/14.png"] = file_bytes(drawing(99))
    assert fates(pools[0], *ask, output="out.csv") == (1, 19, 0) and not on_driver
    assert fates(pools[1], *ask, output="out.csv") == (0, 20, 0)


def test_an_answer_whose_row_has_gone_serves_only_one_of_its_copies(store, pools):
    assert fates(pools[0], "s3://bucket/in/14.png", QUESTIONS[:1], output="out.csv") == (1, 0, 0)
    store.objects |= {f"copies/{copy}.png": store.objects["in/14.png"] for copy in "abcd"}
    assert fates(pools[0], "s3://bucket/copies", QUESTIONS[:1], output="out.csv") == (3, 1, 0)


def test_a_shard_that_changes_after_its_listing_is_not_read_at_the_old_offsets(store, pools):
    changed = tar_bytes({"padding.txt": b"x" * 2000, "0.png": file_bytes(drawing(50))})
    store.objects["one.tar"] = tar_bytes(pictures(0))

    def replace_after_listing(method, key):
        if store.count("GET", "one.tar") > 1:
            store.objects["one.tar"] = changed

    store.interfere = replace_after_listing
    [row] = pools[0].table("s3://bucket/one.tar", QUESTIONS[:1], scores=True).to_pylist()
    [wanted] = pools[1].table("s3://bucket/one.tar", QUESTIONS[:1], scores=True).to_pylist()
    assert store.objects["one.tar"] == changed and row == pytest.approx(wanted, abs=1e-4) and not row["error"]


@pytest.mark.parametrize("fault", ["no credentials", "another store"])
def test_what_the_nodes_cannot_read_the_driver_does(store, pools, on_driver, monkeypatch, caplog, fault):
    wanted, call = pools[1].table("s3://bucket/in", QUESTIONS[:1]), stores.call
    on_driver.clear()

    def is_on_node():
        return threading.current_thread().name.startswith("errand")

    def refuse(verb, url, action):
        if is_on_node():
            raise StorageError("access is denied", 400, "media_error")
        return call(verb, url, action)

    if fault == "no credentials":
        monkeypatch.setattr("prefill_pool.storage.buckets.call", refuse)
    else:
        monkeypatch.setattr(nodes, "whereabouts", lambda _: str(is_on_node()))
    assert_same_tables(pools[0].table("s3://bucket/in", QUESTIONS[:1]), wanted)
    assert len(on_driver) == 20 and "This machine reads s3://bucket for the nodes" in caplog.text


def test_an_endpoint_or_a_loopback_address_tells_stores_apart(monkeypatch, store):
    here = [stores.whereabouts(origin) for origin in ("s3://bucket", "http://localhost:80", "https://example.org")]
    monkeypatch.setattr("socket.gethostname", lambda: "another machine")
    there = [stores.whereabouts(origin) for origin in ("s3://bucket", "http://localhost:80", "https://example.org")]
    assert [one == other for one, other in zip(here, there, strict=True)] == [False, False, True]
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    assert stores.whereabouts("s3://bucket") != there[0]


def test_a_batch_mixes_objects_files_and_faults(store, pools, on_driver, tmp_path):
    drawing(14).save("here.png")
    urls = ["s3://bucket/in/14.png", "here.png", "s3://bucket/in/missing.png", "s3://bucket/in/a.tar#member=3.png"]
    batch = write_batch(tmp_path / "in.jsonl", [chat(image(url), "What?") for url in urls])
    assert pools[0].run(batch, "nodes.jsonl").progress.failed == 1 and len(on_driver) == 2
    pools[1].run(batch, "driver.jsonl")
    fields = "custom_id", "error", "fingerprint", "content_fingerprint", "line_fingerprint"
    one, other = (
        [[*map(row.get, fields)] for row in read_rows(tmp_path / it)] for it in ("nodes.jsonl", "driver.jsonl")
    )
    assert one == other and "missing.png" in json.dumps(one[2])


def test_vectors_equal_the_drivers(store, pools, on_driver, monkeypatch, tmp_path):
    vectors = np.array(pools[0].embed("s3://bucket/in")["embedding"].to_pylist())
    assert vectors.shape[0] == 20 and not on_driver
    for index in (tmp_path.parent.parent).glob("**/vectors.sqlite*"):
        index.unlink()
    np.testing.assert_allclose(vectors, pools[1].embed("s3://bucket/in")["embedding"].to_pylist(), atol=1e-5)
    assert len(on_driver) == 20
