"""Parquet in and out, a few rows at a time. Import this late: pyarrow is slow to load."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..configs.errors import SetupError
from .cells import Columns, Row, as_text
from .schemas import fields_of

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 128  # few, since each may hold a photo
_ROW_GROUP_BYTES = 8 << 20
_SCALARS = {"string": pa.string(), "boolean": pa.bool_(), "integer": pa.int64(), "number": pa.float64()}


class ParquetFile:
    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        with self._opened() as file:
            self.count: int = file.metadata.num_rows
            self.columns: Columns = {field.name: field.type for field in file.schema_arrow}
            if len(self.columns) < len(file.schema_arrow):
                raise SetupError(f"{name} has two columns of one name: rename one")

    def rows(self) -> Iterator[tuple[str, Row]]:
        with self._opened() as file:
            batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            values = ([column.cast(_carrier(column.type)).to_pylist() for column in batch.columns] for batch in batches)
            for number, cells in enumerate((cells for some in values for cells in zip(*some, strict=True)), 1):
                yield f"row {number}", dict(zip(self.columns, cells, strict=True))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            # With a buffer, a row group is read page by page, however large it is.
            with pq.ParquetFile(self._path, buffer_size=1 << 20, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:  # Text or a date may be damaged.
            raise SetupError(f"cannot read {self._name} as Parquet: {error}") from None


def write_parquet(columns: Columns, rows: Iterable[Row], path: Path) -> None:
    schema, remaining = pa.schema({name: _arrow_type(kind) for name, kind in columns.items()}), iter(rows)
    with pq.ParquetWriter(path, schema) as writer:
        group, group_bytes = [], 0
        while some := list(islice(remaining, _ROWS_AT_ONCE)):
            arrays = [typed_array([row.get(name) for row in some], name, kind) for name, kind in columns.items()]
            group.append(pa.record_batch(arrays, schema=schema))
            if (group_bytes := group_bytes + group[-1].nbytes) > _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, group_bytes = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _carrier(kind: Any) -> Any:
    """The type in which values pass through Python, whose own times have no nanoseconds."""
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    return pa.string() if pa.types.is_timestamp(kind) and kind.unit == "ns" else kind


def typed_array(values: list[Any], column: str, kind: Any) -> Any:
    if isinstance(kind, dict):
        arrow_type = _arrow_type(kind)
        return pa.array([_fitted(value, arrow_type, column) for value in values], arrow_type)
    return pa.array(values, _carrier(kind)).cast(kind)


def _arrow_type(kind: Any) -> Any:
    """What a JSON schema leaves open is kept as JSON text."""
    if not isinstance(kind, dict):
        return kind
    if fields := fields_of(kind):
        return pa.struct({name: _arrow_type(field) for name, field in fields.items()})
    if kind.get("type") == "array":
        return pa.list_(_arrow_type(kind["items"]))
    return _SCALARS.get(kind.get("type", ""), pa.string())


def _fitted(value: Any, kind: Any, column: str) -> Any:
    """A JSON value as its column can hold it."""
    if value is None:
        return None
    if pa.types.is_string(kind):
        return as_text(value)
    if pa.types.is_struct(kind):
        return {field.name: _fitted(value.get(field.name), field.type, column) for field in kind}
    if pa.types.is_list(kind):
        return [_fitted(element, kind.value_type, column) for element in value]
    if pa.types.is_floating(kind):
        return float(str(value))  # By way of text, an integer too large for a float is infinite and no error.
    if pa.types.is_integer(kind):
        if abs(value) < 2**63:
            return int(value)
        log.warning("%.40s is too large for the column %s, and is left out: give its schema a maximum", value, column)
        return None
    return value
