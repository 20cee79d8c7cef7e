"""A batch file in OpenAI's format as requests. An index on disk says where each line lies, so memory stays flat."""

import codecs
import contextlib
import gzip
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import from_json

from ..configs.errors import RequestError, SetupError
from ..storage import buckets
from ..storage.addresses import beside
from ..storage.bucket_output import store_errors
from ..storage.reader import ALLOW_ALL, MediaReader, is_local, is_upload
from ..storage.scratch import scratch_database, scratch_errors, scratch_folder
from .requests import IndexedRequests, Request, SharedPrefix, media_urls, shared_prefix, with_media
from .responses import Json

_SCHEMA = """CREATE TABLE lines (number INTEGER PRIMARY KEY, offset INTEGER, length INTEGER, checksum INTEGER,
                                 id TEXT, family INTEGER, branch INTEGER, page INTEGER)"""
_REPEATS = """CREATE TABLE repeats AS SELECT number, first FROM lines JOIN
                  (SELECT id, min(number) AS first FROM lines GROUP BY id HAVING count(*) > 1) USING (id)
                  WHERE number > first;
              CREATE INDEX by_number ON repeats (number);
              UPDATE lines SET id = NULL WHERE number IN (SELECT number FROM repeats)"""
MAX_LINE_BYTES = 128 << 20
_MAX_VALUES = 2_000_000
_FIELDS = {"custom_id", "method", "url", "body"}
_GZIP_START = b"\x1f\x8b"
_WIDE_STARTS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE, b"{\0", b"\0{", b"\0\0\0{")
_BLANK = b"\xef\xbb\xbf \t\r\n"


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


def open_input(path: Path, name: Path | str) -> BinaryIO:
    """Lines are read by their offsets, so a pipe or a gzip file is first copied to a temporary file."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise SetupError(f"{name}: {error.strerror}") from None
    is_packed = file.peek(2).startswith(_GZIP_START)
    if file.seekable() and not is_packed:
        return file
    with file, contextlib.ExitStack() as on_failure:
        copy = on_failure.enter_context(tempfile.TemporaryFile())
        try:
            shutil.copyfileobj(gzip.GzipFile(fileobj=file) if is_packed else file, copy)
            copy.seek(0)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise SetupError(f"{name} is not a whole gzip file: {error}") from None
        except OSError as error:
            raise SetupError(f"cannot copy {name} to the temporary folder: {error.strerror}") from None
        on_failure.pop_all()
    return copy


def file_fault(file: BinaryIO) -> str | None:
    """Why it is no batch file at all, in words to follow its name. Any other fault fails only its own line."""
    _, _, first = next(raw_lines(file), (0, 0, b""))
    file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
    start, end = first.strip(_BLANK), file.read().rstrip(_BLANK)
    file.seek(0)
    if not first:
        return "holds no requests"
    if first.startswith(_GZIP_START):
        kind = "packed with gzip"
    elif first.startswith(_WIDE_STARTS):
        kind = "in UTF-16 or UTF-32"
    elif start.startswith(b"[") and end.endswith(b"]") and _is_one_value(file, start):
        kind = "a JSON array"
    elif start == b"{" and end.endswith(b"\n}"):
        kind = "indented JSON"
    else:
        return None
    return f"is {kind}, but a batch file must be JSON lines in UTF-8: one whole request on each line"


def _is_one_value(file: BinaryIO, first_line: bytes) -> bool:
    """A first line that closes its own bracket, with more lines after it, is only one bad line among others."""
    has_more_lines = len(list(islice(raw_lines(file), 2))) > 1
    file.seek(0)
    return not (has_more_lines and first_line.endswith(b"]"))


def raw_lines(file: BinaryIO) -> Iterator[tuple[int, int, bytes]]:
    """Each line that is not blank, with its number and offset. Of one past the limit, only a start that shows it."""
    offset = number = 0
    while raw := file.readline(MAX_LINE_BYTES + 1):
        number, length, rest = number + 1, len(raw), raw
        while rest and not rest.endswith(b"\n"):
            rest = file.readline(1 << 20)
            length += len(rest)
        if raw.strip(_BLANK):
            yield number, offset, raw
        offset += length


def parse_object(raw: bytes) -> dict[str, Any]:
    """Of a line, or of a body sent over HTTP."""
    if len(raw) > _MAX_VALUES and sum(map(raw.count, b",[{")) > _MAX_VALUES:  # each would become a Python object
        raise RequestError(f"more than the limit of {_MAX_VALUES:,} commas and opening brackets", 413, "too_large")
    try:
        record = from_json(raw.decode("utf-8-sig"), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        cause = str(error).replace("at line 1 column", "at column")
        raise RequestError(f"not one whole JSON object in UTF-8: {cause}", code="invalid_json") from None
    if not isinstance(record, dict):
        raise RequestError("not a JSON object: each request is one, by itself", code="invalid_json")
    return record


def parse_line(raw: bytes, number: int = 0) -> Request:
    if len(raw) > MAX_LINE_BYTES:
        message = f"the line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB"
        return Request(number, None, fault=RequestError(message, 413, "too_large"))
    try:
        record = parse_object(raw)
    except RequestError as error:
        return Request(number, None, fault=RequestError(*error.args))  # without the traceback, which holds the line
    custom_id = record.get("custom_id")
    if not isinstance(custom_id, str) or not custom_id:
        return Request(number, None, fault=RequestError("custom_id is missing, empty or not a string"))
    if fault := _envelope_fault(record):
        return Request(number, custom_id, fault=RequestError(fault))
    return Request(number, custom_id, record["url"], record["body"])


def _envelope_fault(record: dict[str, object]) -> str | None:
    if unknown := sorted(record.keys() - _FIELDS):
        return f"{unknown[0][:100]}: unknown field; a line has custom_id, method, url and body"
    if str(record.get("method", "POST")).upper() != "POST":
        return "method should be POST"
    if not isinstance(record.get("url"), str):
        return "url is missing or not a string"
    return None if "body" in record else "body is missing"
