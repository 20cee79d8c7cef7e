"""Leaves out of a JSON schema what llguidance refuses, wherever every answer to the rest still fits the whole."""

import json
from functools import lru_cache
from typing import Any

from ..engine.grammars import grammar_fault

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def enforceable(schema: Any) -> Any:
    """A copy without unknown formats, which JSON Schema says to ignore, or branches of `anyOf` that are refused."""
    if isinstance(schema, list):
        return [enforceable(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = schema | {name: enforceable(schema[name]) for name in _SCHEMAS if name in schema}
    for name in _MAPS_OF_SCHEMAS:
        if isinstance(members := kept.get(name), dict):
            kept[name] = {key: enforceable(member) for key, member in members.items()}
    if isinstance(kept.get("format"), str) and _is_refused(json.dumps({"type": "string", "format": kept["format"]})):
        del kept["format"]
    if isinstance(branches := kept.get("anyOf"), list):
        usable = [branch for branch in branches if not _is_refused(_without_references(branch))]
        # With only null left, every answer would be null, so the schema had better be refused.
        if any(not isinstance(branch, dict) or branch.get("type") != "null" for branch in usable):
            kept["anyOf"] = usable
    return kept


def _without_references(branch: Any) -> str:
    """A branch is judged by its own keywords. A fault in what it refers to is the whole schema's."""
    return json.dumps(json.loads(json.dumps(branch), object_hook=lambda part: {} if "$ref" in part else part))


@lru_cache(maxsize=256)
def _is_refused(schema: str) -> bool:
    return schema.startswith("{") and bool(grammar_fault(f"start: %json {schema}"))
