"""One batch's folder, which the server and the batch's jobs share, and the failures among its replies."""

import contextlib
import io
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Self

from ..configs.settings import Settings
from ..pipeline.batch_file import file_fault, parse_line, raw_lines
from ..pipeline.journal import Journal
from ..pipeline.responses import Json
from ..storage.reader import UPLOAD_ID
from .files import load

_UPLOAD_URL = re.compile(f'"({UPLOAD_ID.pattern})["#]'.encode())
_MAX_READ_BYTES = 32 << 20
_MAX_REASONS = 10
_MAX_MESSAGE_CHARACTERS = 500
_MAX_LINES_NAMED = 5
_LINE_FIELD = re.compile(rb', "line": (\d+), "fingerprint": ')  # Within a JSON string, the quotes would be escaped.
_LINE_PREFIX = re.compile(r"line \d+: ")
# What differs between two lines that failed for one reason: a quotation, a file's name, a URL, or a number.
_PARTICULARS = re.compile(
    r"""(?<!\w)'[^']*'|"[^"]*"|(?<=cannot read ).*?(?=: )|\S*[./]\w\S*|\b(?![45]\d\d\b)\w*\d\w*"""
)


class BatchFolder:
    """Its input and uploads are hard links, so the batch keeps them when their files are deleted or expire."""

    def __init__(self, path: Path) -> None:
        self.path, self.record, self.report = path, path / "batch.json", path / "report.json"
        self.input, self.uploads, self.rows = path / "input.jsonl", path / "uploads", path / "rows.jsonl"

    @classmethod
    def of(cls, settings: Settings, batch_id: str) -> Self:
        return cls(settings.state_dir / "batches" / batch_id)

    @property
    def headway(self) -> int:
        """It grows with each new reply. A job from bucket to bucket has its replies elsewhere, and only counts them."""
        with contextlib.suppress(OSError):
            return self.rows.stat().st_size
        with contextlib.suppress(OSError):
            return int((load(self.report) or {}).get("request_counts", {}).get("completed", 0))
        return 0

    def input_fault(self, name: str | None = None) -> str | None:
        """Why no job could ever run this batch. Any other fault in the input fails only its own line.

        `name` is that of its upload.
        """
        if not self.input.exists():
            return f"{self.input.name} is gone from the state folder"
        with self.input.open("rb") as file:
            fault = file_fault(file)  # an upload is never unpacked, since a small one could fill the disk
        return fault and f"{name or self.input.name} {fault}"

    def keep_uploads(self, files: Path) -> None:
        """Links each file that the input names. One that is not there fails its lines."""
        self.uploads.mkdir(exist_ok=True)
        with self.input.open("rb") as file:
            for _, _, raw in raw_lines(file):
                # An escape could spell part of an id. Lines without one, and so nearly all, need no parsing.
                plain = json.dumps(parse_line(raw).body).encode() if b"\\u00" in raw else raw
                for file_id in map(bytes.decode, _UPLOAD_URL.findall(plain)):
                    with contextlib.suppress(FileNotFoundError, FileExistsError):
                        os.link(files / file_id, self.uploads / file_id)

    def sort_rows(self) -> None:
        """For a batch whose job did not get that far."""
        if self.rows.exists():
            with Journal(self.rows, is_output=True) as journal:
                journal.settle_as_written()
                journal.finish()

    def read_rows(self, failed: bool) -> Iterator[bytes]:
        if not self.rows.exists():
            return
        with self.rows.open("rb") as file:
            if failed:
                yield from standing_failures(file)
            else:
                yield from (row for row in file if row.endswith(b"\n") and not json.loads(row)["error"])

    def clear(self) -> None:
        """Leaves only the record."""
        shutil.rmtree(self.uploads, ignore_errors=True)
        for path in self.path.iterdir():
            if path != self.record and not path.is_dir():
                path.unlink(missing_ok=True)


def standing_failures(replies: BinaryIO) -> Iterator[bytes]:
    """The failed replies that no later reply replaces. A job that resumes a batch tries its failed lines again."""
    offsets: dict[bytes, int] = {}
    offset = 0
    for raw in replies:
        if raw.endswith(b"\n") and (line := _LINE_FIELD.search(raw)):  # The last reply may be half written.
            offsets.pop(line[1], None)
            if b'"error": {' in raw and json.loads(raw)["error"]:
                offsets[line[1]] = offset
        offset += len(raw)
    for offset in offsets.values():
        replies.seek(offset)
        yield replies.readline()


def failure_reasons(replies: Path) -> Json:
    """The commonest reasons first, each in the words of its first line. Only a long file's start is `counted`."""
    counts: Counter[str] = Counter()
    reasons: dict[str, Json] = {}
    with replies.open("rb") as file:
        start = io.BytesIO(file.read(_MAX_READ_BYTES))
    for reply in map(json.loads, standing_failures(start)):
        message = _LINE_PREFIX.sub("", reply["error"]["message"], count=1)[:_MAX_MESSAGE_CHARACTERS]
        kind = _PARTICULARS.sub("", message)
        counts[kind] += 1
        lines = reasons.setdefault(kind, {"message": message, "lines": []})["lines"]
        if len(lines) < _MAX_LINES_NAMED:
            lines.append(reply["line"])
    commonest = [reasons[kind] | {"count": count} for kind, count in counts.most_common(_MAX_REASONS)]
    return {"reasons": commonest, "counted": counts.total()}
