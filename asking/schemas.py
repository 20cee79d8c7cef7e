"""What a JSON schema says about the type of a column."""

from functools import reduce
from typing import Any
from urllib.parse import unquote

from ..pipeline.responses import Json
from .cells import ANYTHING

_CONSTANTS = {str: "string", bool: "boolean", int: "integer", float: "number"}


def column_type(schema: Json) -> Json:
    """Only `type`, `properties` and `items`, with references followed. Any column may hold null anyway."""
    return _simplified(schema, schema, ())


def fields_of(kind: Json) -> Json:
    return dict(kind.get("properties", {}))


def _simplified(schema: Any, root: Json, followed: tuple[str, ...]) -> Json:
    if not isinstance(schema, dict):
        return ANYTHING
    if isinstance(reference := schema.get("$ref"), str):
        if reference in followed:  # A tree of any depth has no fixed columns.
            return ANYTHING
        return _simplified(_target(reference, root), root, (*followed, reference))
    if isinstance(forms := schema.get("anyOf") or schema.get("oneOf"), list) and "type" not in schema:
        kinds = [_simplified(form, root, followed) for form in forms if form != {"type": "null"}]
        return kinds[0] if kinds and all(kind == kinds[0] for kind in kinds) else ANYTHING
    names = _type_names(schema) - {"null"}
    [name] = names if len(names) == 1 else ["number"] if names == {"integer", "number"} else [None]
    if name == "object" and isinstance(properties := schema.get("properties"), dict) and properties:
        return {"type": name, "properties": {key: _simplified(it, root, followed) for key, it in properties.items()}}
    if name == "array" and "prefixItems" not in schema:
        return {"type": name, "items": _simplified(schema.get("items"), root, followed)}
    return {"type": name} if name in _CONSTANTS.values() else ANYTHING


def _type_names(schema: Json) -> set[str]:
    if "type" in schema:
        return set(map(str, schema["type"] if isinstance(schema["type"], list) else [schema["type"]]))
    values = schema["enum"] if isinstance(schema.get("enum"), list) else [schema.get("const")]
    return {_CONSTANTS.get(type(value), "other") for value in values if value is not None}


def _target(reference: str, root: Json) -> Any:
    start, *steps = unquote(reference).split("/")
    keys = (step.replace("~1", "/").replace("~0", "~") for step in steps)
    return reduce(_child, keys, root) if start == "#" else None


def _child(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, dict) else None
