"""A table's cells and the types of its columns, whatever the format of its file."""

import json
import re
import unicodedata
from collections.abc import Collection
from functools import partial, reduce
from typing import Any
from urllib.parse import unquote

import numpy as np
from pydantic_core import to_jsonable_python

from ..configs.errors import SetupError
from ..pipeline.responses import Json

Cells = dict[str, Any]  # of one row, by their columns
Columns = dict[str, Any]  # each with its type: a JSON schema, or a ParquetColumn for one that came from Parquet

TEXT, NUMBER, FLAG = {"type": "string"}, {"type": "number"}, {"type": "boolean"}
PROBABILITY = NUMBER | {"minimum": 0, "maximum": 1}
ANYTHING: dict[str, Any] = {}
FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # how one may begin in a spreadsheet
_CONSTANTS = {str: "string", bool: "boolean", int: "integer", float: "number"}
_MAX_PARTS = 20_000  # References can double a schema at each level.
_MAX_DEPTH = 32  # Readers of Parquet refuse columns that nest far deeper.


def vector_of(dimensions: int) -> Json:
    """The type of a column of embeddings, whose cells are NumPy arrays."""
    return {"type": "array", "items": NUMBER, "dimensions": dimensions}


def plain(value: object) -> Any:
    """As JSON can hold it."""
    if value is None or isinstance(value, str | int):
        return value
    value = value.tolist() if isinstance(value, np.ndarray) else value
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


def column_type(schema: Json) -> Json:
    """Only `type`, `properties` and `items`, with references followed. Any column may hold null anyway."""
    return _Unfolding(schema).simplified(schema, (), 0)


def fields_of(kind: Json) -> Json:
    return dict(kind.get("properties", {}))


class _Unfolding:
    """One bounded walk through a schema and all that it refers to."""

    def __init__(self, root: Json) -> None:
        self._root, self._parts = root, 0

    def simplified(self, schema: Any, followed: tuple[str, ...], depth: int) -> Json:
        self._parts += 1
        if self._parts > _MAX_PARTS:
            raise SetupError(
                f"with its references followed, a question's JSON schema has over {_MAX_PARTS:,} parts, which is too "
                "many to make columns of: simplify the schema, or leave out --wide"
            )
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return ANYTHING
        if isinstance(reference := schema.get("$ref"), str):
            if reference in followed:  # A tree of any depth has no fixed columns.
                return ANYTHING
            return self.simplified(_target(reference, self._root), (*followed, reference), depth + 1)
        inner = partial(self.simplified, followed=followed, depth=depth + 1)
        if isinstance(forms := schema.get("anyOf") or schema.get("oneOf"), list) and "type" not in schema:
            kinds = [inner(form) for form in forms if form != {"type": "null"}]
            return kinds[0] if kinds and all(kind == kinds[0] for kind in kinds) else ANYTHING
        names = _type_names(schema) - {"null"}
        [name] = names if len(names) == 1 else ["number"] if names == {"integer", "number"} else [None]
        if name == "object" and isinstance(properties := schema.get("properties"), dict) and properties:
            return {"type": name, "properties": {key: inner(field) for key, field in properties.items()}}
        if name == "array" and "prefixItems" not in schema:
            return {"type": name, "items": inner(schema.get("items"))}
        return {"type": name} if name in _CONSTANTS.values() else ANYTHING


def _type_names(schema: Json) -> set[str]:
    if "type" in schema:
        return set(map(str, schema["type"] if isinstance(schema["type"], list) else [schema["type"]]))
    values = schema["enum"] if isinstance(schema.get("enum"), list) else [schema.get("const")]
    return {_CONSTANTS.get(kind, "other") for kind in set(map(type, values)) - {type(None)}}


def _target(reference: str, root: Json) -> Any:
    start, *steps = unquote(reference).split("/")
    keys = (step.replace("~1", "/").replace("~0", "~") for step in steps)
    return reduce(_child, keys, root) if start == "#" else None


def _child(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, dict) else None
