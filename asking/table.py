"""The file that answers end up in, and the hidden folder beside it that lets a run resume."""

import csv
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TextIO

from blake3 import blake3

from ..configs.errors import SetupError
from .cells import PROBABILITY, as_text, json_line
from .gallery import write_gallery
from .records import Records
from .survey import Finding

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # how one may begin, in full width too
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")


def _write_csv(records: Records, findings: Iterable[Finding], path: Path) -> None:
    with _open_text(path) as target:
        target.write("\ufeff")  # without it, Excel takes UTF-8 for a local code page
        writer, columns = csv.writer(target), records.columns
        writer.writerow(_cell(name, None) for name in columns)
        writer.writerows([_cell(row[name], kind) for name, kind in columns.items()] for row in records.rows(findings))


def _cell(value: object, kind: object) -> str:
    if kind is PROBABILITY and value is not None:
        return f"{value:.4f}"
    text = as_text(value)
    is_number = isinstance(value, int | float) or _NUMBER.fullmatch(text)
    return f"'{text}" if _FORMULA.match(text) and not is_number else text


def _write_html(_: Records, findings: Iterable[Finding], path: Path) -> None:
    with _open_text(path) as target:
        write_gallery(findings, target)


def _write_jsonl(records: Records, findings: Iterable[Finding], path: Path) -> None:
    with _open_text(path) as target:
        target.writelines(json_line(row) + "\n" for row in records.rows(findings))


def _write_parquet(records: Records, findings: Iterable[Finding], path: Path) -> None:
    from .parquet import write_parquet

    write_parquet(records.columns, records.rows(findings), path)


def _open_text(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")


_WRITERS: dict[str, Callable[[Records, Iterable[Finding], Path], None]] = {
    ".csv": _write_csv,
    ".html": _write_html,
    ".jsonl": _write_jsonl,
    ".parquet": _write_parquet,
}


def state_folder(output: Path) -> Path:
    return output.with_name(f".{output.name}.ask")


class Table:
    """Replaces only what it wrote itself, since people add notes to a spreadsheet."""

    def __init__(self, path: Path, records: Records) -> None:
        if path.suffix.lower() not in _WRITERS:
            raise SetupError(f"the output {path} must end in one of {', '.join(_WRITERS)}")
        if path.suffix.lower() == ".html" and (records.wide or records.scores):
            raise SetupError("--wide and --scores give columns, which a gallery lacks: name another output")
        self.path, self._records = path, records
        self.state = state_folder(path)
        self._digests = self.state / "tables"  # of each table that was written, one a line
        self._check_replaceable()
        self.state.mkdir(parents=True, exist_ok=True)

    def write(self, findings: Iterable[Finding]) -> None:
        draft = self.state / "draft"
        _WRITERS[self.path.suffix.lower()](self._records, findings, draft)
        self._check_replaceable()
        with self._digests.open("a") as digests:
            print(_digest(draft), file=digests)
        draft.replace(self.path)

    def _check_replaceable(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_file():
            raise SetupError(f"the output {self.path} is not a regular file")
        written = self._digests.read_text().split() if self._digests.exists() else []
        if self.path.stat().st_size and _digest(self.path) not in written:
            raise SetupError(f"{self.path} was edited, or not written by ask: move it away or name another output")


def _digest(path: Path) -> str:
    hasher = blake3()
    with path.open("rb") as file:  # In pieces, since a mapped file counts as the process's memory.
        while piece := file.read(1 << 20):
            hasher.update(piece)
    return hasher.hexdigest()
