"""What a JSON schema says about the type of a column."""

from functools import partial, reduce
from typing import Any
from urllib.parse import unquote

from ..configs.errors import SetupError
from ..pipeline.responses import Json
from .cells import ANYTHING

_CONSTANTS = {str: "string", bool: "boolean", int: "integer", float: "number"}
_MAX_PARTS = 20_000  # References can double a schema at each level.
_MAX_DEPTH = 32  # Readers of Parquet refuse columns that nest far deeper.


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
