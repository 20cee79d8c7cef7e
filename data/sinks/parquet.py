"""Rows as typed columns: in a Parquet file, or in memory. Import this late: pyarrow is slow to load."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..cells import Cells, Columns, as_text, fields_of
from ..parquet_columns import ParquetColumn, carrier, cast, output_schema

_ROWS_AT_ONCE = 128  # few, since each may hold a photo
_ROW_GROUP_BYTES = 8 << 20
_SCALARS = {"string": pa.string(), "boolean": pa.bool_(), "integer": pa.int64(), "number": pa.float64()}


def write_parquet(columns: Columns, rows: Iterable[Cells], path: Path) -> None:
    with pq.ParquetWriter(path, _schema(columns)) as writer:
        group, group_bytes = [], 0
        for batch in _batches(columns, rows):
            group.append(batch)
            if (group_bytes := group_bytes + batch.nbytes) > _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, group_bytes = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def arrow_table(columns: Columns, rows: Iterable[Cells]) -> Any:
    return pa.Table.from_batches(_batches(columns, rows), _schema(columns))


def _schema(columns: Columns) -> Any:
    carried = {name: kind for name, kind in columns.items() if isinstance(kind, ParquetColumn)}
    return output_schema({name: _arrow_type(kind) for name, kind in columns.items()}, carried)


def _batches(columns: Columns, rows: Iterable[Cells]) -> Iterator[Any]:
    schema, remaining = _schema(columns), iter(rows)
    while some := list(islice(remaining, _ROWS_AT_ONCE)):
        yield pa.record_batch(_typed_arrays(columns, some), schema=schema)


def _typed_arrays(columns: Columns, rows: list[Cells]) -> list[Any]:
    """An array for each column."""
    types = {name: _arrow_type(kind) for name, kind in columns.items() if isinstance(kind, dict)}
    rows = [_fitted_row(row, types) for row in rows]
    return [_array([row.get(name) for row in rows], types.get(name, kind)) for name, kind in columns.items()]


def _fitted_row(row: Cells, types: dict[str, Any]) -> Cells:
    """Only an answer in a wide table can be too large for its type, and the last column there holds the errors."""
    fitted, error_column = dict(row), next(reversed(types))
    for name, kind in types.items():
        try:
            fitted[name] = _fitted(fitted.get(name), kind)
        except OverflowError:
            error = f"{name}: {as_text(row[name])} holds an integer of more than 64 bits: give its schema a maximum"
            fitted |= {name: None, error_column: "; ".join(filter(None, [fitted[error_column], error]))}
    return fitted


def _array(values: list[Any], kind: Any) -> Any:
    if not isinstance(kind, ParquetColumn):
        return pa.array(values, kind)
    if kind.categories is None:
        return cast(pa.array(values, carrier(kind.type)), kind.type)
    given = pa.array(values, kind.type.value_type)
    categories = pa.concat_arrays([kind.categories, given.drop_null()]).unique()
    return pa.DictionaryArray.from_arrays(pc.index_in(given, categories), categories, ordered=True).cast(kind.type)


def _arrow_type(kind: Any) -> Any:
    """What a JSON schema leaves open is kept as JSON text."""
    if isinstance(kind, ParquetColumn):
        return kind.type
    if fields := fields_of(kind):
        return pa.struct({name: _arrow_type(field) for name, field in fields.items()})
    if "dimensions" in kind:
        return pa.list_(pa.float32(), kind["dimensions"])
    if kind.get("type") == "array":
        return pa.list_(_arrow_type(kind["items"]))
    return _SCALARS.get(kind.get("type", ""), pa.string())


def _fitted(value: Any, kind: Any) -> Any:
    """A JSON value as its column can hold it."""
    if value is None:
        return None
    if pa.types.is_string(kind):
        return as_text(value)
    if pa.types.is_struct(kind):
        return {field.name: _fitted(value.get(field.name), field.type) for field in kind}
    if pa.types.is_list(kind):
        return [_fitted(element, kind.value_type) for element in value]
    if pa.types.is_floating(kind):
        return float(str(value))  # By way of text, an integer too large for a float is infinite and no error.
    if pa.types.is_integer(kind):
        if abs(value) >= 2**63:
            raise OverflowError
        return int(value)
    return value
