"""Requests about one item share one read and one copy of it, and never a stale one."""

import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from prefill_pool.api import Pool, RequestError
from prefill_pool.media import items
from prefill_pool.storage import origins
from prefill_pool.storage.reader import ALLOW_ALL, MediaPolicy, MediaReader
from tests.support.samples import assert_same, chat, drawing, file_bytes, image, write_batch

PICTURE_BYTES = 4_000_000


class Site(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/photo"
        self.data, self.headers, self.statuses = b"old", {}, []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_same = self.headers.get("If-None-Match", "") == self.server.headers.get("ETag")
        self.server.statuses.append(status := 304 if is_same else 200)
        self.send_response(status)
        for name, value in self.server.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if is_same else self.server.data)

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with Site() as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield site
        site.shutdown()


@pytest.fixture(scope="module")
def pool(tiny_model):
    with Pool(model=str(tiny_model), precision="f32", in_process=True, detail="low") as pool:
        yield pool


@pytest.fixture
def photo(tmp_path):
    (path := tmp_path / "photo.png").write_bytes(file_bytes(drawing(1)).ljust(PICTURE_BYTES, b"\0"))
    return path


def bytes_read():
    return psutil.Process().io_counters().read_chars


def test_many_questions_about_a_picture_read_and_hash_it_once(pool, photo, tmp_path, monkeypatch):
    hashed, item_digest = [], items.item_digest
    monkeypatch.setattr(items, "item_digest", lambda *given: hashed.append(1) or item_digest(*given))
    batch = write_batch(tmp_path / "in", [chat(image(photo), f"{n}?", max_tokens=0) for n in range(100)])
    for outcome in ("answered", "kept"):
        before = bytes_read()
        assert getattr(pool.run(batch, tmp_path / "out").progress, outcome) == 100
        assert bytes_read() - before < 50e6
    assert len(hashed) <= 3  # in each run, and in the worker


def test_a_batch_and_ask_download_once_each(pool, site, tmp_path):
    site.data, questions = file_bytes(drawing(1)), [f"{n}?" for n in range(20)]
    batch = write_batch(tmp_path / "in", [chat(image(site.url), question) for question in questions])
    assert pool.run(batch, tmp_path / "out").progress.answered == 20
    assert not any(answer.error for answer in pool.ask(site.url, *questions, max_tokens=1))
    assert site.statuses == [200, 200]


def test_ask_reads_an_item_anew_each_time_that_it_is_named(pool, photo):
    def frames():
        for seed in (1, 2):
            drawing(seed).save(photo, "BMP")
            yield photo

    got, wanted = (pool.ask(media, "Which?", choices=["a", "b"]) for media in (frames(), map(drawing, (1, 2))))
    assert [a.probability for a in got] == pytest.approx([a.probability for a in wanted], abs=1e-4)


def test_chats_in_flight_share_one_read_and_let_it_go_when_they_end(rig, photo, monkeypatch):
    gc.collect()  # What earlier tests left may hold the same bytes.
    monkeypatch.setattr(origins, "is_settled", lambda *_: True)
    responses, before = rig.start(chat(image(photo))), bytes_read()
    responses += [rig.start(chat(image(photo), f"{n}?", max_tokens=0))[0] for n in range(35)]
    assert bytes_read() - before < PICTURE_BYTES
    held = weakref.ref(rig.reader.lease(str(photo)).content)
    rig.finish(responses)
    assert held() is None


def test_equal_bytes_are_one_copy_under_any_name(site, photo, tmp_path):
    site.data, reader = photo.read_bytes(), MediaReader(ALLOW_ALL, tmp_path)
    with ThreadPoolExecutor(4) as threads:
        leases = list(threads.map(reader.lease, [photo.name, site.url, f"{site.url}?signature=2"] * 3))
    assert len({id(lease.content.data) for lease in leases}) == 1


@pytest.mark.parametrize("clock", ["has ticked", "stands still"])
def test_a_file_that_changes_while_in_use_gets_its_own_answer(rig, alone, photo, monkeypatch, clock):
    drawing(1).save(photo, "BMP")
    status = photo.stat()
    if clock == "has ticked":
        monkeypatch.setattr(origins, "is_settled", lambda *_: True)
    else:
        monkeypatch.setattr(origins, "file_identity", lambda _: (0,))
        monkeypatch.setattr("prefill_pool.cache.file_identity._SETTLED_NS", 10**12)
    responses = rig.start(chat(image(photo)))
    drawing(2).save(photo, "BMP")
    while photo.stat().st_ctime_ns == status.st_ctime_ns or photo.stat().st_mtime_ns != status.st_mtime_ns:
        os.utime(photo, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_same(rig.finish(responses + rig.start(chat(image(photo)))), alone(chat(image(1)), chat(image(2))))


def test_a_url_in_use_is_downloaded_again_only_if_its_etag_has_changed(site, tmp_path):
    site.headers = {"ETag": '"1"', "Last-Modified": formatdate(0, usegmt=True)}
    reader = MediaReader(ALLOW_ALL, tmp_path)
    in_use = reader.lease(site.url)
    assert reader.read(site.url) is in_use.content.data
    site.data, site.headers = b"new", {"ETag": '"2"'}
    assert reader.read(site.url) == b"new" and site.statuses == [200, 304, 200]


@pytest.mark.parametrize(
    "headers", [{}, {"ETag": 'W/"1"'}, {"ETag": '"1"', "Last-Modified": formatdate(2**32, usegmt=True)}]
)
def test_a_url_that_cannot_vouch_for_its_content_is_downloaded_again(site, tmp_path, headers):
    site.headers, reader = headers, MediaReader(ALLOW_ALL, tmp_path)
    in_use = reader.lease(site.url)
    site.data = b"new"
    assert (in_use.content.data, reader.read(site.url)) == (b"old", b"new")


def test_what_others_are_using_is_still_refused_by_a_policy(site, photo, tmp_path):
    strict = MediaReader(MediaPolicy(folders=(), hosts=()), tmp_path).for_job()
    for url in (site.url, photo.name):
        in_use = MediaReader(ALLOW_ALL, tmp_path).lease(url)
        with pytest.raises(RequestError, match="does not allow"):
            strict.read(url)
        assert in_use.content.data
