"""Documents and archives in a bucket, and which objects a server may read."""

import random
import subprocess
import sys

import pytest

from prefill_pool.configs.errors import RequestError, SetupError
from prefill_pool.configs.settings import load_settings
from prefill_pool.server.job import server_reader
from prefill_pool.storage import content
from prefill_pool.storage.archives import member_names
from tests.support.archive_bytes import tar_bytes, zip_bytes

pytestmark = pytest.mark.usefixtures("store")

SAMPLE = {"mp4": 2 << 20, "json": 100}  # sizes in bytes


def test_an_object_is_downloaded_once_for_its_pages_and_again_when_it_changed(store, reader, monkeypatch):
    store.objects["a.pdf"], job = b"first", reader.for_job()
    leases = [each.lease(f"s3://bucket/a.pdf#page={page}") for each in (job, reader) for page in (1, 2, 3)]
    assert [(lease.content.data, lease.page) for lease in leases] == [(b"first", page) for page in (1, 2, 3)] * 2
    assert store.count("GET", "a.pdf") == 1
    store.objects["a.pdf"] = b"other"
    assert reader.read("s3://bucket/a.pdf#page=1") == b"other"
    monkeypatch.setattr(content, "MAX_MEDIA_BYTES", 5)
    store.objects["a.pdf"] = b"larger"
    with pytest.raises(RequestError, match="larger than the limit"):
        reader.read("s3://bucket/a.pdf")


@pytest.mark.parametrize("pack", [tar_bytes, zip_bytes])
def test_an_archive_is_indexed_in_a_few_requests_and_a_member_read_in_one(store, reader, pack):
    members = {f"{number}.jpg": random.Random(number).randbytes(700) for number in range(1000)}
    store.objects["x"], job = pack(members), reader.for_job()
    assert list(member_names("s3://bucket/x")) == list(members)
    assert store.count("GET", "x") <= 4
    store.requests, store.sent_bytes = [], 0
    for page in (1, 2):
        assert all(job.read(f"s3://bucket/x#member={n}.jpg#page={page}") == members[f"{n}.jpg"] for n in range(10))
    assert (store.count("GET", "x"), store.count("HEAD", "x")) == (10, 0) and store.sent_bytes < 20_000


def test_indexing_a_tar_skips_its_large_members(store):
    store.objects["x.tar"] = tar_bytes({f"{n}.{kind}": bytes(size) for n in "abc" for kind, size in SAMPLE.items()})
    assert len(list(member_names("s3://bucket/x.tar"))) == 6 and store.sent_bytes < 100_000


@pytest.mark.parametrize("heeds_if_match", [True, False])
def test_a_member_never_comes_from_one_version_by_the_index_of_another(store, reader, heeds_if_match):
    store.objects["x.tar"], store.heeds_if_match = tar_bytes({"a": b"old a", "b": b"old b"}), heeds_if_match
    job = reader.for_job()
    assert job.read("s3://bucket/x.tar#member=a") == b"old a"
    store.objects["x.tar"] = tar_bytes({"b": b"new b", "a": b"new a", "c": b"new c"})
    assert job.read("s3://bucket/x.tar#member=b") == b"new b"
    store.objects["x.tar"] = tar_bytes({"a": b"newest"})
    assert reader.read("s3://bucket/x.tar#member=a") == b"newest"


def test_an_object_that_is_really_so_named_wins_and_a_store_may_hide_what_is_absent(store, reader):
    store.objects = {"x.zip": zip_bytes({"a": b"member", "b": b"member"}), "x.zip#member=a": b"object"}
    store.interfere = lambda _, key: None if key in store.objects else (403, "AccessDenied")
    assert [reader.read(f"s3://bucket/x.zip#member={name}#page=2") for name in "ab"] == [b"object", b"member"]


def test_a_server_reads_only_under_its_prefixes(store, tmp_path):
    store.objects = dict.fromkeys(["in/x.zip", "one.zip", "inner/x.zip", "x.zip"], zip_bytes({"a": b"member"}))
    reader = server_reader(load_settings(media_prefixes=["S3://bucket/in/", "s3://bucket/one.zip"]), tmp_path)
    for key in ("in/x.zip", "one.zip"):
        assert reader.read(f"s3://bucket/{key}#member=a#page=1") == b"member"
    store.requests.clear()
    keys = ["inner/x.zip", "x.zip", "in/../x.zip", "in//x.zip", "/in/x.zip", "in/./x.zip", "one.zip.old"]
    for url in [*(f"s3://bucket/{key}" for key in keys), "s3://bucket2/in/x.zip", "s3://bucket"]:
        for ending in ("", "#page=1", "#member=a", "#member=../in/x.zip"):
            with pytest.raises(RequestError, match=r"media_prefixes does not allow|doubled slash|names no bucket"):
                reader.read(url + ending)
    with pytest.raises(RequestError, match="media_prefixes does not allow"):
        server_reader(load_settings(), tmp_path).read("s3://bucket/in/x.zip")
    assert not store.requests


@pytest.mark.parametrize("prefix", ["bucket/in", "s3://", "s3://bucket//in", "s3://bucket/in/..", "s3://a:b@bucket"])
def test_a_prefix_that_could_match_nothing_is_refused_at_once(prefix):
    with pytest.raises(SetupError, match=r"media_prefixes\.0: write it as s3://BUCKET/FOLDER"):
        load_settings(media_prefixes=[prefix])


def test_the_client_is_loaded_only_for_a_bucket(store, tmp_path):
    (tmp_path / "x.zip").write_bytes(data := zip_bytes({"a": b"member"}))
    store.objects["x.zip"] = data
    script = """
import pathlib, sys
from prefill_pool.storage.reader import ALLOW_ALL, MediaReader
for url in ("x.zip", "s3://bucket/x.zip"):
    MediaReader(ALLOW_ALL, pathlib.Path(sys.argv[1])).read(url + "#member=a#page=1")
    print("obstore" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split() == ["False", "True"]
