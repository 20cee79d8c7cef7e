"""A batch file as requests. An index on disk says where each line lies, so memory stays flat however long it is."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from ..configs.errors import RequestError, SetupError
from ..storage import buckets
from ..storage.addresses import beside
from ..storage.bucket_output import store_errors
from ..storage.reader import ALLOW_ALL, MediaReader, is_local, is_upload
from ..storage.scratch import scratch_database, scratch_errors, scratch_folder
from .batch_lines import file_fault, open_input, parse_line, raw_lines
from .planner import SharedPrefix, shared_prefix
from .requests import IndexedRequests, Request, media_urls, with_media
from .responses import Json

_SCHEMA = """CREATE TABLE lines (number INTEGER PRIMARY KEY, offset INTEGER, length INTEGER, checksum INTEGER,
                                 id TEXT, family INTEGER, branch INTEGER, page INTEGER)"""
_REPEATS = """CREATE TABLE repeats AS SELECT number, first FROM lines JOIN
                  (SELECT id, min(number) AS first FROM lines GROUP BY id HAVING count(*) > 1) USING (id)
                  WHERE number > first;
              CREATE INDEX by_number ON repeats (number);
              UPDATE lines SET id = NULL WHERE number IN (SELECT number FROM repeats)"""


class BatchFile(IndexedRequests):
    def __init__(self, source: Path | str, reader: MediaReader | None = None) -> None:
        """Text is the URL of an object. Without a `reader`, relative media lie beside the file or the object."""
        self._source = source
        self._reader = (reader or MediaReader(ALLOW_ALL, Path(source).absolute().parent)).for_job()
        with contextlib.ExitStack() as stack:
            path = source if isinstance(source, Path) else stack.enter_context(scratch_folder()) / "batch"
            if isinstance(source, str):
                with store_errors():
                    buckets.download(source, path)
            self._file = stack.enter_context(open_input(path, source))
            if fault := file_fault(self._file):
                raise SetupError(f"{source} {fault}")
            self._index = stack.enter_context(contextlib.closing(scratch_database(_SCHEMA)))
            with scratch_errors("the batch's index"):
                self._index.executemany("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, ?)", self._entries())
                self._index.executescript(_REPEATS)
            self.close = stack.pop_all().close

    def index(self) -> Iterator[tuple[int, str | None, SharedPrefix]]:
        query = "SELECT number, id, family, branch, page FROM lines ORDER BY number"
        return ((entry[0], entry[1], entry[2:]) for entry in self._index.execute(query))

    def __getitem__(self, number: int) -> Request:
        query = "SELECT offset, length, checksum, first FROM lines LEFT JOIN repeats USING (number) WHERE number = ?"
        [(offset, length, checksum, first)] = self._index.execute(query, (number,))
        raw = os.pread(self._file.fileno(), length, offset)
        if zlib.crc32(raw) != checksum:
            raise SetupError(f"{self._source} changed during the run: run again to go on with its new content")
        request = parse_line(raw, number)._replace(reader=self._reader, delivery="verbatim")
        if first:
            fault = RequestError(f"custom_id repeats that of line {first}", code="duplicate_custom_id")
            return request._replace(fault=fault)
        if isinstance(self._source, str) and any(map(_is_relative, media_urls(request.body))):
            return request._replace(body=with_media(request.body, self._in_bucket))
        return request

    def _entries(self) -> Iterator[tuple[object, ...]]:
        for number, offset, raw in raw_lines(self._file):
            request = parse_line(raw, number)
            yield number, offset, len(raw), zlib.crc32(raw), request.id, *shared_prefix(request.body)

    def _in_bucket(self, source: Json) -> Json:
        return {"url": beside(str(self._source), source["url"].strip())} if _is_relative(source["url"]) else {}


def _is_relative(url: str) -> bool:
    url = url.strip()
    is_whole = url.lower().startswith(("/", "file:")) or "://" in url or is_upload(url)
    return bool(url) and is_local(url) and not is_whole
