"""Reads a table with one JSON object a line."""

from collections.abc import Iterator

from pydantic_core import from_json

from ...configs.errors import SetupError
from ...pipeline.batch_lines import raw_lines
from ..cells import ANYTHING, Cells, Columns
from .protocol import TableFile
from .text_files import copy_in_utf8

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_EXACT_IN_A_FLOAT = 2**53


class JsonLinesTable:
    """Its columns are the keys of all its lines, in the order in which they first appear."""

    def __init__(self, file: TableFile) -> None:
        self._path, self._name, self.count = copy_in_utf8(file), file.name, 0
        kinds: dict[str, set[str]] = {}
        for _, row in self.rows():
            self.count += 1
            for key, value in row.items():
                kinds.setdefault(key, set()).update(_kinds(value))
        self.columns: Columns = {key: _column_type(seen) for key, seen in kinds.items()}

    def rows(self) -> Iterator[tuple[str, Cells]]:
        with self._path.open("rb") as file:
            for number, _, raw in raw_lines(file):
                try:
                    row = from_json(raw.decode("utf-8-sig"), cache_strings="keys")
                except ValueError as error:
                    cause = str(error).replace("at line 1 column", "at column")
                    raise SetupError(f"{self._name}, line {number}: not one JSON object in UTF-8: {cause}") from None
                if not isinstance(row, dict):
                    raise SetupError(f"{self._name}, line {number}: each line must be one JSON object")
                yield f"line {number}", row


def _kinds(value: object) -> list[str]:
    if isinstance(value, int) and abs(value) > _EXACT_IN_A_FLOAT:
        return ["integer", "long"] if value.bit_length() < 64 else ["other"]
    return [] if value is None else [_TYPES.get(type(value), "other")]


def _column_type(kinds: set[str]) -> dict[str, str]:
    """One that holds all of a column's values exactly."""
    if kinds == {"integer", "number"}:
        return {"type": "number"}
    [kind, *others] = kinds - {"long"} or {"string"}
    return ANYTHING if others or kind == "other" else {"type": kind}
