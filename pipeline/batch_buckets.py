"""A batch file or its output in a bucket, as the local files that a `Batch` works on."""

import contextlib
import json
import os
import posixpath
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..configs.errors import SetupError
from ..media import buckets
from ..media.reader import UPLOAD_ID, is_local
from .batch_input import file_fault, open_input, parse_line, raw_lines
from .batch_output import OutputFile
from .bodies import MEDIA_FIELDS, unchecked_contents
from .bucket_output import BucketOutput, path_or_url, store_errors
from .responses import Json

Name = str | os.PathLike[str]  # a path, or the URL of an object


@contextlib.contextmanager
def local_files(input: Name, output: Name, is_dry_run: bool = False) -> Iterator[tuple[Path, Path]]:
    """An output in a bucket is uploaded if the block ends well. A dry run leaves it and its journal as they are."""
    source, target = path_or_url(input), path_or_url(output)
    if isinstance(target, str) and target == source:
        raise SetupError(f"the output {target} is the input: name another file")
    with contextlib.ExitStack() as stack:
        if isinstance(source, str):
            source = stack.enter_context(_local_input(source))
        if isinstance(target, str):
            target = stack.enter_context((_copy_of_journal if is_dry_run else _journal)(BucketOutput(target)))
        yield source, target


def beside(object_url: str, relative: str) -> str:
    """The URL that a relative name stands for within an object. A member's name stays as it is."""
    scheme, _, rest = object_url.partition("://")
    bucket, _, key = rest.partition("/")
    path, mark, member = relative.partition("#member=")
    return f"{scheme}://{bucket}{posixpath.normpath(posixpath.join('/', posixpath.dirname(key), path))}{mark}{member}"


def media_sources(body: Any) -> list[dict[str, str]]:
    """The `image_url` and `video_url` objects of an unchecked body, to be changed in place."""
    sources = []
    with contextlib.suppress(LookupError, TypeError):
        for part in (part for content in unchecked_contents(body) for part in content):
            for field in MEDIA_FIELDS:
                if isinstance(part, dict) and isinstance(source := part.get(field), str | dict):
                    source = part[field] = {"url": source} if isinstance(source, str) else source
                    sources += [source] if isinstance(source["url"], str) else []
    return sources


@contextlib.contextmanager
def _local_input(url: str) -> Iterator[Path]:
    """With whole URLs in place of relative names, and each line under its own number."""
    with tempfile.TemporaryDirectory() as folder:
        with store_errors():
            buckets.download(url, fetched := Path(folder, "object"))
        copy, written = Path(folder, "input.jsonl"), 0
        with _naming(fetched, url), open_input(fetched) as source, copy.open("wb") as target:
            if fault := file_fault(source):
                raise SetupError(f"{url} {fault}")
            for number, _, raw in raw_lines(source):
                target.write(b"\n" * (number - written - 1) + _resolved(raw, url).removesuffix(b"\n") + b"\n")
                written = number
        fetched.unlink()
        yield copy


def _resolved(raw: bytes, batch_url: str) -> bytes:
    line = parse_line(raw)
    relative = [source for source in media_sources(line.body) if _is_relative(source["url"].strip())]
    for source in relative:
        source["url"] = beside(batch_url, source["url"].strip())
    return json.dumps({"custom_id": line.custom_id, "url": line.url, "body": line.body}).encode() if relative else raw


def _is_relative(url: str) -> bool:
    is_whole = url.lower().startswith(("/", "file:")) or "://" in url or UPLOAD_ID.fullmatch(url.partition("#")[0])
    return bool(url) and is_local(url) and not is_whole


@contextlib.contextmanager
def _journal(output: BucketOutput) -> Iterator[Path]:
    output.check_writable()
    output.path.touch()
    output.path.chmod(0o600)
    _adopt_answers(output, output.path)
    yield output.path
    with output.reassuring():
        for _ in _stored_rows(output):  # Something else may have been put there since.
            pass
        with contextlib.closing(OutputFile(output.path)):  # Its lock keeps another run from adding half a row.
            output.upload()


@contextlib.contextmanager
def _copy_of_journal(output: BucketOutput) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "rows.jsonl")
        if output.path.exists():
            shutil.copyfile(output.path, copy)
        _adopt_answers(output, copy)
        yield copy


def _adopt_answers(output: BucketOutput, path: Path) -> None:
    """Adds to a journal the bucket's answers to lines for which it has none: another machine may have given them."""
    with contextlib.closing(OutputFile(path)) as journal, contextlib.closing(sqlite3.connect("")) as index:
        index.execute("CREATE TABLE answered (custom_id TEXT PRIMARY KEY)")  # in an unnamed temporary file

        def is_new_answer(row: Json) -> bool:
            note = "INSERT OR IGNORE INTO answered VALUES (?)"
            return row["response"]["status_code"] == 200 and index.execute(note, (row["custom_id"],)).rowcount > 0

        for _, row in journal.earlier_rows():
            is_new_answer(row)
        for row in filter(is_new_answer, _stored_rows(output)):
            journal.append(row)


def _stored_rows(output: BucketOutput) -> Iterator[Json]:
    """Refuses an object that holds anything but our rows."""
    with output.downloaded() as stored:
        if stored:
            with contextlib.closing(OutputFile(stored)) as file, _naming(file.path, output.url):
                yield from (row for _, row in file.earlier_rows())


@contextlib.contextmanager
def _naming(copy: Path, url: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(str(error).replace(str(copy), url)) from None
