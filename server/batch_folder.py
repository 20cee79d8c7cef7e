"""One batch's folder, which the server and the batch's jobs share."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..configs.settings import Settings
from ..pipeline.batch_lines import file_fault, parse_line, raw_lines
from ..pipeline.journal import Journal
from ..storage.reader import UPLOAD_ID
from .failures import standing_failures

_UPLOAD_URL = re.compile(f'"({UPLOAD_ID.pattern})["#]'.encode())


@dataclass(frozen=True)
class BatchFolder:
    """Its input and uploads are hard links, so the batch keeps them when their files are deleted or expire."""

    path: Path

    @classmethod
    def of(cls, settings: Settings, batch_id: str) -> Self:
        return cls(settings.state_dir / "batches" / batch_id)

    @property
    def record(self) -> Path:
        return self.path / "batch.json"

    @property
    def report(self) -> Path:
        return self.path / "report.json"

    @property
    def input(self) -> Path:
        return self.path / "input.jsonl"

    @property
    def uploads(self) -> Path:
        return self.path / "uploads"

    @property
    def rows(self) -> Path:
        return self.path / "rows.jsonl"

    @property
    def rows_bytes(self) -> int:
        with contextlib.suppress(OSError):
            return self.rows.stat().st_size
        return 0

    def input_fault(self) -> str | None:
        """Why no job could ever run this batch. Any other fault in the input fails only its own line."""
        if not self.input.exists():
            return f"{self.input.name} is gone from the state folder"
        with self.input.open("rb") as file:
            fault = file_fault(file)  # an upload is never unpacked, since a small one could fill the disk
        return fault and f"{self.input.name} {fault}"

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
        if self.rows_bytes:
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
