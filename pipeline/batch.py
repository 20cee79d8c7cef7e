"""An input file and its output, with an index on disk that says where each line and its row lie."""

import contextlib
import json
import logging
import os
import sqlite3
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

from ..configs.errors import RequestError, SetupError
from .batch_input import Line, file_fault, open_input, parse_line, raw_lines
from .batch_output import OutputFile
from .planner import kinship
from .responses import Json

log = logging.getLogger(__name__)

_SCHEMA = """
    CREATE TABLE lines (
        number INTEGER PRIMARY KEY, offset INTEGER, length INTEGER, checksum INTEGER,
        custom_id TEXT UNIQUE,  -- null if the line has none, or repeats that of line `repeats`
        repeats INTEGER, family INTEGER, branch INTEGER, page INTEGER);
    CREATE TABLE answers (  -- of earlier runs
        offset INTEGER PRIMARY KEY, custom_id TEXT, fingerprint TEXT, has_line_fingerprint INTEGER);
    CREATE TABLE earlier (custom_id TEXT PRIMARY KEY, offset INTEGER, fingerprint TEXT);  -- the last for each id
    CREATE TABLE failures (number INTEGER PRIMARY KEY, offset INTEGER);  -- of earlier runs, if they are to be kept
    CREATE TABLE confirmed (number INTEGER PRIMARY KEY, line_fingerprint TEXT);  -- lines whose earlier answer stands
    CREATE TABLE written (number INTEGER PRIMARY KEY, offset INTEGER);  -- rows of this run
"""
_BY_KIN = "min(number) OVER (PARTITION BY family), page, min(number) OVER (PARTITION BY family, branch), number"


class IndexedLine(NamedTuple):
    number: int
    offset: int
    length: int
    checksum: int
    repeats: int | None
    answered_as: str | None  # the fingerprint of its answer from an earlier run
    answered_at: int | None  # the offset of that answer's row


class Batch:
    """Memory stays flat however long the files are. `read` and `earlier_row` are for any thread, the rest for one."""

    def __init__(self, input_path: Path, output_path: Path) -> None:
        self.input_path, self.output_path = input_path, output_path
        with contextlib.ExitStack() as stack, self._naming_files():
            self._input = stack.enter_context(open_input(input_path))
            if fault := file_fault(self._input):
                raise SetupError(f"{input_path} {fault}")
            if output_path.exists() and output_path.samefile(input_path):
                raise SetupError(f"the output {output_path} is the input: name another file")
            self._index = stack.enter_context(contextlib.closing(sqlite3.connect("")))  # an unnamed temporary file
            self._index.executescript(_SCHEMA)
            self.total = self._index_input()
            self._output = stack.enter_context(contextlib.closing(OutputFile(output_path)))
            self._index_output()
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def indexed_lines(self, by_kin: bool = True) -> Iterator[IndexedLine]:
        """In the file's order, except that `by_kin` each line is followed by its kin, however far apart they stand."""
        query = f"""SELECT number, lines.offset, length, checksum, repeats, fingerprint, earlier.offset
                    FROM lines LEFT JOIN earlier USING (custom_id) ORDER BY {_BY_KIN if by_kin else "number"}"""
        return map(IndexedLine._make, self._index.execute(query))

    def raw_lines(self) -> Iterator[tuple[int, bytes]]:
        self._input.seek(0)
        return ((number, raw) for number, _, raw in raw_lines(self._input))

    def read(self, indexed: IndexedLine) -> Line:
        raw = os.pread(self._input.fileno(), indexed.length, indexed.offset)
        if zlib.crc32(raw) != indexed.checksum:
            raise SetupError(f"{self.input_path} changed during the run: run again to go on with its new content")
        line = parse_line(raw)
        if indexed.repeats:
            fault = RequestError(f"custom_id repeats that of line {indexed.repeats}", code="duplicate_custom_id")
            return Line(line.custom_id, fault=fault)
        return line

    def earlier_row(self, indexed: IndexedLine) -> Json:
        assert indexed.answered_at is not None
        with self._naming_files():
            return self._output.row_at(indexed.answered_at)

    def confirm(self, indexed: IndexedLine, line_fingerprint: str) -> None:
        """Notes that its earlier answer fits the line as it is now, which may name its media otherwise."""
        query = "INSERT INTO confirmed SELECT ?, ? FROM answers WHERE offset = ? AND has_line_fingerprint"
        with self._naming_files():
            self._index.execute(query, (indexed.number, line_fingerprint, indexed.answered_at))

    def write(self, row: Json) -> None:
        with self._naming_files():
            self._index.execute("INSERT INTO written VALUES (?, ?)", (row["line"], self._output.append(row)))

    def written_rows(self, first: int, count: int) -> list[Json]:
        """Of these lines, if this run has written them all. Only until `finish`."""
        query = "SELECT offset FROM written WHERE number >= ? AND number < ? ORDER BY number"
        offsets = self._index.execute(query, (first, first + count)).fetchall()
        return [self._output.row_at(offset) for (offset,) in offsets] if len(offsets) == count else []

    def rows(self) -> Iterator[Json]:
        """After `finish`, and so in the input's order."""
        with self.output_path.open("rb") as file:
            yield from map(json.loads, file)

    def first_rows(self, count: int) -> Iterator[Json]:
        """Those `rows` that a run has written or checked if it stopped after `count` lines."""
        rows = self.rows()
        if count == self.total:
            return rows
        query = f"SELECT number FROM (SELECT number FROM lines ORDER BY {_BY_KIN} LIMIT ?) ORDER BY number"
        numbers = self._index.execute(query, (count,))
        return (row for (number,) in numbers for row in islice((row for row in rows if row["line"] == number), 1))

    def keep_failures(self) -> None:
        """Has `finish` keep the last error of each line that has no answer. The input must not have changed since."""
        failures = ((row["line"], offset) for offset, row in self._output.earlier_rows() if row["error"])
        with self._naming_files():
            self._index.executemany("REPLACE INTO failures VALUES (?, ?)", failures)

    def finish(self) -> None:
        """Puts the output in the input's order, with one row a line. No answer is thrown away."""
        rows = """SELECT coalesce(written.offset, earlier.offset, failures.offset) AS place,
                         iif(written.offset IS NULL, number, NULL) AS line, line_fingerprint
                  FROM lines LEFT JOIN written USING (number) LEFT JOIN earlier USING (custom_id)
                             LEFT JOIN confirmed USING (number) LEFT JOIN failures USING (number)
                  WHERE place IS NOT NULL ORDER BY number"""
        displaced = f"FROM answers WHERE offset NOT IN (SELECT place FROM ({rows}))"
        with self._naming_files():
            if count := self._index.execute(f"SELECT count(*) {displaced}").fetchone()[0]:
                aside = self._output.set_aside(
                    offset for (offset,) in self._index.execute(f"SELECT offset {displaced}")
                )
                log.warning("%d earlier answers no longer fit their line, or have none; they are in %s", count, aside)
            self._output.rewrite(
                (place, {name: value for name, value in [("line", line), ("line_fingerprint", confirmed)] if value})
                for place, line, confirmed in self._index.execute(rows)
            )

    def _index_input(self) -> int:
        total = 0
        for number, offset, raw in raw_lines(self._input):
            line = parse_line(raw)
            first = self._index.execute("SELECT number FROM lines WHERE custom_id = ?", (line.custom_id,)).fetchone()
            identity = (None, first[0]) if first else (line.custom_id, None)
            row = (number, offset, len(raw), zlib.crc32(raw), *identity, *kinship(line.body))
            self._index.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
            total += 1
        return total

    def _index_output(self) -> None:
        answers = (
            (offset, row["custom_id"], row["fingerprint"], "line_fingerprint" in row)
            for offset, row in self._output.earlier_rows()
            if row["response"]["status_code"] == 200
        )
        self._index.executemany("INSERT INTO answers VALUES (?, ?, ?, ?)", answers)
        self._index.execute("REPLACE INTO earlier SELECT custom_id, offset, fingerprint FROM answers ORDER BY offset")

    @contextlib.contextmanager
    def _naming_files(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(f"{error.filename or self.output_path}: {error.strerror}") from None
        except sqlite3.OperationalError as error:
            raise SetupError(f"cannot keep the batch's index in the temporary folder: {error}") from None
