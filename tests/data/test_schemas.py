import pytest

from prefill_pool.configs.errors import SetupError
from prefill_pool.data.cells import ANYTHING, column_type


def nested(levels, level):
    definitions = {str(number): level({"$ref": f"#/$defs/{number + 1}"}) for number in range(levels)}
    return {"$defs": definitions | {str(levels): {"type": "integer"}}, "$ref": "#/$defs/0"}


def pair(inner):
    return {"type": "object", "properties": {"a": inner, "b": inner}}


@pytest.mark.parametrize("level", [pair, lambda inner: {"anyOf": [inner, inner]}])
def test_a_schema_that_doubles_at_each_level_is_refused(level):
    with pytest.raises(SetupError, match=r"over 20,000 parts.*--wide"):
        column_type(nested(30, level))


def test_a_few_such_levels_become_columns():
    assert column_type(nested(2, pair)) == pair(pair({"type": "integer"}))


def test_what_lies_very_deep_is_kept_as_json():
    kind = column_type(nested(2000, lambda inner: {"type": "array", "items": inner}))
    for _ in range(16):
        kind = kind["items"]
    assert kind == ANYTHING
