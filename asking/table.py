"""The file that answers end up in, and the hidden folder beside it that lets a run resume."""

import contextlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TextIO

from blake3 import blake3

from ..configs.errors import SetupError
from ..configs.files import private_folder, replacing
from ..pipeline.bucket_output import BucketOutput
from .cells import json_line
from .gallery import write_gallery
from .records import Records
from .spreadsheet import csv_header, csv_line
from .survey import Finding

_Writer = Callable[[Records, Iterable[Finding], Path], None]


def _write_csv(records: Records, findings: Iterable[Finding], path: Path) -> None:
    with _open_text(path) as target:
        target.write(csv_header(records.columns))
        target.writelines(csv_line(records.columns, row) for row in records.rows(findings))


def _write_html(folder: Path | None, records: Records, findings: Iterable[Finding], path: Path) -> None:
    with _open_text(path) as target:
        write_gallery(records, findings, target, folder)


def _write_jsonl(records: Records, findings: Iterable[Finding], path: Path) -> None:
    with _open_text(path) as target:
        target.writelines(json_line(row) + "\n" for row in records.rows(findings))


def _write_parquet(records: Records, findings: Iterable[Finding], path: Path) -> None:
    from .parquet import write_parquet

    write_parquet(records.columns, records.rows(findings), path)


def _open_text(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")


def _writer_of(output: Path | str) -> _Writer:
    writers: dict[str, _Writer] = {
        ".csv": _write_csv,
        ".html": partial(_write_html, output.parent if isinstance(output, Path) else None),
        ".jsonl": _write_jsonl,
        ".parquet": _write_parquet,
    }
    if (ending := local_path(output).suffix.lower()) not in writers:
        raise SetupError(f"the output {output} must end in one of {', '.join(writers)}")
    return writers[ending]


def local_path(output: Path | str) -> Path:
    """Text is the URL of an object, which is written on this machine first."""
    return output if isinstance(output, Path) else BucketOutput(output).path


def state_folder(output: Path | str) -> Path:
    path = local_path(output)
    return path.with_name(f".{path.name}.ask")


class Table:
    """Replaces only what it wrote itself, since people add notes to a spreadsheet."""

    def __init__(self, output: Path | str, records: Records) -> None:
        self._name, self.path, self._records = output, local_path(output), records
        self._write = _writer_of(output)
        if self.path.suffix.lower() == ".html" and (records.wide or records.scores):
            raise SetupError("--wide and --scores give columns, which a gallery lacks: name another output")
        self._in_bucket = BucketOutput(output) if isinstance(output, str) else None
        self.state = state_folder(output)
        self._digests = self.state / "tables"  # of each table that was written, one a line
        if self._in_bucket:
            self._in_bucket.check_writable()
        self._check_replaceable()
        private_folder(self.state)

    def write(self, findings: Iterable[Finding]) -> None:
        with replacing(self.path, self.state / "draft") as draft:
            self._write(self._records, findings, draft)
            with self._reassuring():
                self._check_replaceable()
            with self._digests.open("a") as digests:
                print(_digest(draft), file=digests)
        if self._in_bucket:
            with self._reassuring():
                self._in_bucket.upload()

    def _reassuring(self) -> contextlib.AbstractContextManager[None]:
        return self._in_bucket.reassuring() if self._in_bucket else contextlib.nullcontext()

    def _check_replaceable(self) -> None:
        with self._in_bucket.downloaded() if self._in_bucket else contextlib.nullcontext(self.path) as there:
            if not (there and there.exists()):
                return
            if not there.is_file():
                raise SetupError(f"the output {self._name} is not a regular file")
            written = self._digests.read_text().split() if self._digests.exists() else []
            if there.stat().st_size and _digest(there) not in written:
                by = "ask on this machine" if self._in_bucket else "ask"
                raise SetupError(
                    f"{self._name} was edited, or not written by {by}: move it away or name another output"
                )


def _digest(path: Path) -> str:
    hasher = blake3()
    with path.open("rb") as file:  # In pieces, since a mapped file counts as the process's memory.
        while piece := file.read(1 << 20):
            hasher.update(piece)
    return hasher.hexdigest()
