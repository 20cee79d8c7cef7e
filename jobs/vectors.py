"""The vectors of rows and texts: from the index where a file is unchanged, and else through `run`."""

import base64
import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..cache.vectors import VectorIndex, index_files
from ..configs.errors import RequestError
from ..configs.settings import Settings
from ..data.answers import error_of
from ..data.row_requests import request_about
from ..data.rows import Row
from ..data.sources.documents import may_have_pages
from ..pipeline.backends.protocol import Backend
from ..pipeline.bodies import EMBEDDINGS_URL
from ..pipeline.fingerprints import file_status
from ..pipeline.progress import Meter
from ..pipeline.replies import error_message
from ..pipeline.requests import Request
from ..pipeline.responses import Json
from ..pipeline.run import run
from ..storage.addresses import is_bucket
from ..storage.reader import MediaReader
from .backends import with_user_cache

Matrix = NDArray[np.float32]  # [rows, dimensions]

_ROWS_A_WORKER = 2048  # at once. The workers run dry after each such lot, which costs a thousandth of its time.
_MAX_ROWS_AT_ONCE = 32_000  # SQLite takes no more in one query.
_STATUSES_A_CALL = 128
_STATUS_THREADS = 16  # for objects, each of which takes a round trip
_UNLIMITED_BYTES = 1 << 44
_PAGE_COUNTS = "page counts"  # in place of a model: a document has as many pages for any


class Embedded(NamedTuple):
    rows: list[Row]
    vectors: Matrix  # zeros where a row has failed
    errors: dict[int, str]  # by the row's place among these


def open_index(settings: Settings) -> contextlib.closing[VectorIndex]:
    settings = with_user_cache(settings)
    assert settings.cache_dir
    return contextlib.closing(VectorIndex(settings.cache_dir, settings.disk_cache_bytes))


def open_journal(folder: Path) -> contextlib.closing[VectorIndex]:
    return contextlib.closing(_JournalledIndex(folder))


class _JournalledIndex(VectorIndex):
    """One job's own index, made anew from a file of lines that the job's mirror keeps beside its output."""

    def __init__(self, folder: Path) -> None:
        for path in index_files(folder):
            path.unlink()
        super().__init__(folder, _UNLIMITED_BYTES)
        self._lines = (folder / "vectors.jsonl").open("a+b")
        self._lines.seek(0)
        for line in self._lines:
            with contextlib.suppress(ValueError):  # A kill has torn it.
                url, producer, status, value = json.loads(line)
                super().put(url, producer, status, base64.b64decode(value))
            if not line.endswith(b"\n"):
                self._lines.write(b"\n")

    def put(self, url: str, producer: str, status: str, value: bytes) -> None:
        super().put(url, producer, status, value)
        self._lines.write(json.dumps([url, producer, status, base64.b64encode(value).decode()]).encode() + b"\n")
        self._lines.flush()

    def close(self) -> None:
        self._lines.close()
        super().close()


def counted_pages(index: VectorIndex, row: Row) -> Json | None:
    """A `SavedReply`, by which an unchanged document is listed without being opened."""
    [found] = index.get([row.file_url], [_PAGE_COUNTS])
    return found and {"file_status": found[0], "pages": int(found[1])}


class Vectors:
    def __init__(
        self, embedder: Backend, index: VectorIndex, meter: Meter, reader: MediaReader, keeps_unreadable: bool = False
    ) -> None:
        """With `keeps_unreadable`, a file that cannot be read for now has the vector that it last had."""
        self._embedder, self._index, self._meter, self._keeps_unreadable = embedder, index, meter, keeps_unreadable
        self._model, self._reader = embedder.model, reader
        self.dimensions = embedder.model.dimensions
        self.first_error: str | None = None
        self.unverified: list[str] = []  # why each such file could not be read

    def of_text(self, text: str) -> Matrix:
        """Raises RequestError for a text that is too long."""
        [reply] = run([Request(1, None, EMBEDDINGS_URL, self._body(text))], self._embedder)
        if reply["error"]:
            raise RequestError(error_message(reply))
        return np.frombuffer(_vector_in(reply), np.float32)

    def of_rows(self, rows: Iterable[Row]) -> Iterator[Embedded]:
        """In order, a piece at a time."""
        remaining = iter(rows)
        while some := list(islice(remaining, min(_ROWS_A_WORKER * self._embedder.workers, _MAX_ROWS_AT_ONCE))):
            yield self._embed(some)

    def cached_share(self, rows: Sequence[Row]) -> float:
        return sum(bool(found and found[0] == status) for status, found in self._look_up(rows)) / len(rows)

    def _embed(self, rows: list[Row]) -> Embedded:
        known, errors = self._look_up(rows), dict[int, str]()
        values = [found[1] if found and found[0] == status else b"" for status, found in known]
        missing = [place for place, value in enumerate(values) if not value]
        self._meter.keep(len(rows) - len(missing))
        requests = (self._request(rows[place], place + 1) for place in missing)
        with contextlib.closing(run(requests, self._embedder, meter=self._meter)) as replies:
            for reply in replies:
                row, (status, found) = rows[place := reply["line"] - 1], known[place]
                if not (error := error_of(row, reply)):
                    values[place] = _vector_in(reply)
                    self._note(row, status, reply)
                elif found and self._keeps_unreadable and reply.get("media_unread"):
                    values[place] = found[1]
                    self.unverified.append(error)
                else:
                    values[place], errors[place] = bytes(4 * self.dimensions), error
                    self.first_error = self.first_error or f"{row.name}: {error}"
        return Embedded(rows, np.frombuffer(b"".join(values), np.float32).reshape(len(rows), -1), errors)

    def _look_up(self, rows: Sequence[Row]) -> list[tuple[str | None, tuple[str, bytes] | None]]:
        """Each row's status now, and its entry. The status is taken before any read, so it is never the newer."""
        nodes, statuses = self._embedder.nodes, list[str | None]([None] * len(rows))

        def ask_a_node(start: int) -> None:
            some = rows[start : start + _STATUSES_A_CALL]
            if nodes and is_bucket(some[0].url) and len({nodes.origin_of(row.url) for row in some}) == 1:
                read = partial(_statuses, [(row.reader(self._reader), row.url) for row in some])
                statuses[start : start + len(some)] = nodes.delegate(rows[start].url, read) or [None] * len(some)

        def status_of(row: Row, known: str | None) -> str | None:
            return None if row.fault else known or file_status(row.reader(self._reader), [row.url])

        with ThreadPoolExecutor(_STATUS_THREADS) as threads:
            list(threads.map(ask_a_node, range(0, len(rows), _STATUSES_A_CALL) if nodes else ()))
            is_slow = any(is_bucket(row.url) and not known for row, known in zip(rows, statuses, strict=True))
            found = (threads.map if is_slow else map)(status_of, rows, statuses)
            return list(zip(found, self._index.get([row.url for row in rows], self._model.fingerprints), strict=True))

    def _note(self, row: Row, status: str | None, reply: Json) -> None:
        if status:
            self._index.put(row.url, self._model.fingerprints[0], status, _vector_in(reply))
        if status and may_have_pages(row._replace(name=row.document, page=None)):
            pages = reply["response"]["body"]["prefill_pool"]["items"][0].get("pages", 1)
            self._index.put(row.file_url, _PAGE_COUNTS, status, b"%d" % pages)

    def _request(self, row: Row, number: int) -> Request:
        part = {"type": f"{row.kind}_url", f"{row.kind}_url": {"url": row.url}}
        return request_about(row, number, EMBEDDINGS_URL, self._body(part), self._reader)

    def _body(self, given: str | Json) -> Json:
        return {"model": self._model.name, "input": [given], "encoding_format": "base64"}


def _statuses(items: list[tuple[MediaReader, str]]) -> list[str | None]:
    return [file_status(reader, [url]) for reader, url in items]


def _vector_in(reply: Json) -> bytes:
    return base64.b64decode(reply["response"]["body"]["data"][0]["embedding"])
