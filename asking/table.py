"""The file that answers end up in, and the hidden folder beside it that lets a run resume."""

import csv
import dataclasses
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TextIO

from blake3 import blake3

from ..configs.errors import SetupError
from .gallery import write_gallery
from .questions import Answer
from .survey import Finding

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # how one may begin, in full width too
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")


def _write_csv(findings: Iterable[Finding], target: TextIO) -> None:
    target.write("\ufeff")  # without it, Excel takes UTF-8 for a local code page
    writer = csv.writer(target)
    writer.writerow(field.name for field in dataclasses.fields(Answer))
    writer.writerows(map(_cell, dataclasses.astuple(answer)) for _, answer in findings)


def _cell(value: str | float | None) -> str | None:
    if value is None or isinstance(value, str):
        return f"'{value}" if value and _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
    return f"{value:.4f}"


def _write_jsonl(findings: Iterable[Finding], target: TextIO) -> None:
    target.writelines(json.dumps(dataclasses.asdict(answer)) + "\n" for _, answer in findings)


_WRITERS: dict[str, Callable[[Iterable[Finding], TextIO], None]] = {
    ".csv": _write_csv,
    ".html": write_gallery,
    ".jsonl": _write_jsonl,
}


class Table:
    """Replaces only what it wrote itself, since people add notes to a spreadsheet."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in _WRITERS:
            raise SetupError(f"the output {path} must end in one of {', '.join(_WRITERS)}")
        self.path = path
        self.state = path.with_name(f".{path.name}.ask")
        self._digests = self.state / "tables"  # of each table that was written, one a line
        self._check_replaceable()
        self.state.mkdir(parents=True, exist_ok=True)

    def write(self, findings: Iterable[Finding]) -> None:
        draft = self.state / "draft"
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as target:
            _WRITERS[self.path.suffix.lower()](findings, target)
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
    return blake3().update_mmap(path).hexdigest()
