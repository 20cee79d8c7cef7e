"""Pages and members in URLs, and what is sent to a server for them."""

import base64
import contextlib
import random
from pathlib import Path

import pytest

from prefill_pool.configs.errors import RequestError
from prefill_pool.pipeline.backends.remote import NotFound, ServerBatch
from prefill_pool.pipeline.backends.server import ServerBackend
from prefill_pool.pipeline.batch_file import BatchFile
from prefill_pool.pipeline.journal import Journal
from prefill_pool.pipeline.requests import Request, media_urls, shared_prefix
from prefill_pool.storage import downloads, origins
from prefill_pool.storage.content import content_of
from prefill_pool.storage.reader import ALLOW_ALL, MediaPolicy, MediaReader, media_name
from tests.support.archive_bytes import tar_bytes, zip_bytes
from tests.support.samples import write_batch
from tests.support.site import serving

FILES = {
    "a.pdf": b"document",
    "a.pdf#page=7": b"file named like a page",
    "x.zip": zip_bytes({"a.pdf": b"member", "a.pdf#page=7": b"member named like a page", "b#member=c": b"marked"}),
    "x.zip#member=own": b"file named like a member",
    "x.zip#member=y.tar": tar_bytes({"a": b"in an archive named like a member"}),
}
MEANINGS = {
    "a.pdf#page=2": (b"document", 2),
    " a.pdf#page=002\n": (b"document", 2),
    "a.pdf#page=7": (b"file named like a page", None),
    "a.pdf#page=7#page=1": (b"file named like a page", 1),
    "x.zip#member=a.pdf": (b"member", None),
    "x.zip#member=a.pdf#page=2 ": (b"member", 2),
    "x.zip#member=a.pdf#page=7": (b"member named like a page", None),
    "x.zip#member=b#member=c": (b"marked", None),
    "x.zip#member=own#page=3": (b"file named like a member", 3),
    "x.zip#member=y.tar#member=a": (b"in an archive named like a member", None),
}


@pytest.fixture
def reader(tmp_path):
    for name, data in FILES.items():
        (tmp_path / name).write_bytes(data)
    return MediaReader(ALLOW_ALL, tmp_path)


def outcome(reader, url):
    try:
        lease = reader.lease(url)
    except RequestError as error:
        assert error.status == 400
        return error.message
    return lease.content.data, lease.page


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


def body(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


def test_what_is_really_so_named_wins(reader):
    assert {url: outcome(reader, url) for url in MEANINGS} == MEANINGS
    as_urls = {f"{reader.base.as_uri()}/{url.strip()}": meaning for url, meaning in MEANINGS.items()}
    assert {url: outcome(reader, url) for url in as_urls} == as_urls


def test_inline_data_and_what_is_held_have_pages(reader):
    assert outcome(reader, f"data:;base64,{base64.b64encode(b'inline').decode()}#page=2") == (b"inline", 2)
    assert outcome(MediaReader(ALLOW_ALL, reader.base, {"held": content_of(b"held")}), "held#page=2") == (b"held", 2)


@pytest.mark.parametrize("page", ["0", "x", "", "-1", "1.5", "1-3", "²", "9" * 5000], ids=range(8))
@pytest.mark.parametrize("document", ["a.pdf", "x.zip#member=a.pdf", "data:,a"])
def test_a_bad_page_is_told_how_to_be_written(reader, document, page):
    assert outcome(reader, f"{document}#page={page}").startswith(
        f"cannot read {media_name(document)}: #page= takes one page's number, from 1"
    )


@pytest.mark.parametrize("document", ["a.pdf", "x.zip#member=a.pdf"])
def test_a_document_is_read_and_hashed_once_for_all_its_pages(reader, monkeypatch, document):
    hashings, job = count_calls(monkeypatch, origins, "content_of"), reader.for_job()
    assert [job.lease(f"{document}#page={page}").page for page in range(10, 200)] == list(range(10, 200))
    assert len(hashings) == 1


def test_a_web_archive_is_downloaded_once_for_its_members_and_their_pages(reader, monkeypatch):
    calls, job = count_calls(monkeypatch, downloads, "download"), reader.for_job()
    (reader.base / "many.tar").write_bytes(tar_bytes({f"{n} .pdf": b"%d" % n for n in range(100)}))
    with serving(reader.base) as site:
        for n in range(100):
            assert outcome(job, f"{site}/many.tar?key=hidden#member={n}%20.pdf#page=2") == (b"%d" % n, 2)
        assert [outcome(job, f"{site}/a.pdf#page={page}") for page in (1, 7)] == [(b"document", 1), (b"document", 7)]
        assert len(calls) == 2
        assert outcome(job, f"{site}/many.tar?key=hidden#member=no#page=2") == (
            f"cannot read {site}/many.tar#member=no#page=2: the archive has no such member"
        )
        strict = MediaReader(MediaPolicy(folders=(), hosts=()), reader.base)
        assert "media_hosts does not allow" in outcome(strict, f"{site}/x.zip#member=a.pdf")


def test_lines_about_a_document_run_together_in_the_order_of_its_pages(tmp_path):
    urls = ["a#page=10", "x.tar#member=b#page=2", "a#page=9", "c", "x.tar#member=b#page=1", "a#page=10", "a#page=1"]
    with (
        contextlib.closing(BatchFile(write_batch(tmp_path / "in", map(body, urls)))) as batch,
        Journal(None) as journal,
    ):
        journal.plan(batch)
        assert list(journal.planned(is_saved=False)) == [7, 3, 1, 6, 5, 2, 4]


class FileServer:
    """Keeps uploads as a server does, and reads URLs as it would."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder, self.received, self.lookups = folder, [], 0
        self.reader = MediaReader(MediaPolicy(folders=(), hosts=(), uploads=folder), Path("/"))

    def call(self, method, path):
        if path == "/v1/models":
            model = {
                "id": "model",
                "fingerprint": "",
                "equivalent_fingerprints": [],
                "embedding_names": [],
                "model_fingerprints": [],
                "media": ["image"],
            }
            return {"data": [model | {"detail": "auto", "max_queued_requests": 2}]}
        self.lookups += 1
        if not (self.folder / Path(path).name).exists():
            raise NotFound(path)
        return {"expires_at": float("inf")}

    def upload(self, file, name, purpose):
        self.received.append(data := file.read())
        (self.folder / f"file-{content_of(data).checksum}").write_bytes(data)


@pytest.fixture
def server(tmp_path):
    return FileServer(tmp_path / "uploads")


@pytest.fixture
def as_sent(reader, server, monkeypatch):
    """Gives the URL that a batch's line has when it reaches the server."""
    sent = []
    monkeypatch.setattr(ServerBackend, "_snapshot", lambda _: None)
    monkeypatch.setattr(ServerBatch, "add", lambda _batch, _request, body, _fields: sent.extend(media_urls(body)))
    backend = ServerBackend(server)

    def as_sent(url):
        backend.prepare(Request(1, "id", body=body(url), delivery="verbatim"), reader).send({})
        return sent.pop()

    return as_sent


def test_a_server_finds_what_the_client_would_and_gets_each_document_once(reader, server, as_sent):
    urls = [*MEANINGS]
    urls += [f"{document}#page={page}" for page in range(10, 50) for document in ("a.pdf", "x.zip#member=a.pdf")]
    sent = list(map(as_sent, urls))
    assert as_sent("s3://bucket/x.tar#member=a") == "s3://bucket/x.tar#member=a"
    assert sorted(server.received) == sorted({data for data, _ in MEANINGS.values()})
    assert server.lookups == len(server.received)
    assert [outcome(server.reader, url) for url in sent] == [outcome(reader, url) for url in urls]
    assert [media_name(url) for url in sent[2:5]] == urls[2:5]
    for url in ["absent#page=2", "a.pdf#page=0", "x.zip#member=absent", "a.pdf#member=a"]:
        with pytest.raises(RequestError) as caught:
            as_sent(url)
        assert caught.value.message == outcome(reader, url)


@pytest.mark.parametrize("rounds", [1000, pytest.param(60_000, marks=pytest.mark.thorough)])
def test_any_url_is_read_or_refused_and_means_the_same_once_uploaded(reader, server, as_sent, rounds):
    chance, kinds = random.Random(0), set()
    starts = [*FILES, *MEANINGS, "", "data:,a", f"file://{reader.base}/x.zip", "file-1#"]
    pieces = ["#page=", "#member=", "#", "#page=1", "7", "a.pdf", "./", "/", " ", "%", "%23", "\0", "\udc80", "é" * 200]
    for _ in range(rounds):
        url = chance.choice(starts) + "".join(chance.choices(pieces, k=chance.randrange(5)))
        kinds.add(type(found := outcome(reader, url)))
        assert isinstance(found, str) or outcome(server.reader, as_sent(url)) == found, url
        assert shared_prefix(body(url))[2] >= 0 and len(media_name(url)) < 500
        # This reader may read no bucket, so nothing is asked of any store.
        assert "cannot read s3://" in outcome(server.reader, f"s3://{url}")
    assert kinds == {str, tuple}
