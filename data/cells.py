"""A table's cells and columns, whatever the format of its file."""

import json
import re
import unicodedata
from collections.abc import Collection
from typing import Any

from pydantic_core import to_jsonable_python

Cells = dict[str, Any]  # of one row, by their columns
Columns = dict[str, Any]  # each with its type: a JSON schema, or a ParquetColumn for one that came from Parquet

TEXT, NUMBER, FLAG = {"type": "string"}, {"type": "number"}, {"type": "boolean"}
PROBABILITY = NUMBER | {"minimum": 0, "maximum": 1}
ANYTHING: dict[str, Any] = {}
FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # how one may begin in a spreadsheet


def plain(value: object) -> Any:
    """As JSON can hold it."""
    if value is None or isinstance(value, str | int):
        return value
    return to_jsonable_python(value, bytes_mode="hex", inf_nan_mode="null", fallback=str)


def json_line(cells: Cells) -> str:
    return json.dumps({name: plain(value) for name, value in cells.items()})


def as_text(value: object) -> str:
    value = plain(value)
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def find_column(name: str, columns: Collection[str]) -> str | None:
    """Letter case, outer spaces and the form of accents count only where they tell two columns apart."""
    alike = [column for column in columns if _folded(column) == _folded(name)]
    return name if name in columns else alike[0] if len(alike) == 1 else None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name.strip()).casefold()


def listed(columns: Collection[str]) -> str:
    return ", ".join(map(repr, columns))[:400]
