"""Parquet in and out, a few rows at a time. Import this late: pyarrow is slow to load."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..configs.errors import SetupError
from ..media.addresses import is_bucket
from .cells import TEXT, Columns, Row, as_text
from .parquet_columns import PandasMetadata, ParquetColumn, output_schema
from .schemas import fields_of

_ROWS_AT_ONCE = 128  # few, since each may hold a photo
_ROW_GROUP_BYTES = 8 << 20
_SCALARS = {"string": pa.string(), "boolean": pa.bool_(), "integer": pa.int64(), "number": pa.float64()}
_PARTITION = re.compile(r"[^=]+=.*")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ParquetTable:
    """One file, or the parts of one table. Folders such as `split=train` above a part give it columns of text."""

    def __init__(self, name: str, parts: dict[str, Path]) -> None:
        """`parts` has each file by its name."""
        self._parts, self.count, schemas = parts, 0, []
        for part in parts:
            with self._opened(part) as file:
                schema, rows = file.schema_arrow, file.metadata.num_rows
                if len(set(schema.names)) < len(schema):
                    raise SetupError(f"{part} has two columns of one name: rename one")
                pandas = PandasMetadata(schema, rows)
                schemas.append(pa.schema([*((column, pa.int64()) for column in pandas.ranges), *schema]))
                categories = _ordered_categories(file)
            self.count += rows
        try:
            self._schema = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise SetupError(f"the files in {name} are not the parts of one table: {error}") from None
        self.columns: Columns = {it.name: pandas.column(it, schema, categories.get(it.name)) for it in self._schema}
        self.columns |= {column: TEXT for part in parts for column in _partitions(part) if column not in self.columns}

    def rows(self) -> Iterator[tuple[str, Row]]:
        rows = (row for part in self._parts for row in self._rows_of(part))
        return ((f"row {number}", row) for number, row in enumerate(rows, 1))

    def _rows_of(self, part: str) -> Iterator[Row]:
        shared = dict.fromkeys(self.columns) | _partitions(part)
        with self._opened(part) as file:
            ranges = PandasMetadata(file.schema_arrow, file.metadata.num_rows).ranges
            batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            for place, cells in enumerate(cells for batch in batches for cells in self._cells(batch)):
                yield shared | {column: index[place] for column, index in ranges.items()} | cells

    def _cells(self, batch: Any) -> Iterator[Row]:
        names = batch.schema.names
        columns = (batch[name].cast(self._schema.field(name).type) for name in names)
        values = [column.cast(_carrier(column.type)).to_pylist() for column in columns]
        return (dict(zip(names, cells, strict=True)) for cells in zip(*values, strict=True))

    @contextlib.contextmanager
    def _opened(self, part: str) -> Iterator[Any]:
        try:
            # With a buffer, a row group is read page by page, however large it is.
            with pq.ParquetFile(self._parts[part], buffer_size=1 << 20, pre_buffer=False) as file:
                yield file
        # Text, a date or the metadata of pandas may be damaged.
        except (pa.ArrowException, OSError, ValueError, OverflowError, LookupError, TypeError) as error:
            raise SetupError(f"cannot read {part} as Parquet: {error}") from None


def _partitions(part: str) -> Row:
    """What the folders just above it say, in Hive's form."""
    folders = (part if is_bucket(part) else str(Path(part).absolute())).split("/")[:-1]
    pairs = [folder.split("=", 1) for folder in takewhile(_PARTITION.fullmatch, reversed(folders))]
    return {unquote(column): None if value == _NULL_PARTITION else unquote(value) for column, value in reversed(pairs)}


def _ordered_categories(file: Any) -> dict[str, Any]:
    names = [field.name for field in file.schema_arrow if pa.types.is_dictionary(field.type) and field.type.ordered]
    batches = islice(file.iter_batches(1, columns=names), 1) if names else ()
    return {name: batch[name].dictionary for batch in batches for name in names}


def write_parquet(columns: Columns, rows: Iterable[Row], path: Path) -> None:
    carried = {name: kind for name, kind in columns.items() if isinstance(kind, ParquetColumn)}
    schema, remaining = output_schema({name: _arrow_type(kind) for name, kind in columns.items()}, carried), iter(rows)
    with pq.ParquetWriter(path, schema) as writer:
        group, group_bytes = [], 0
        while some := list(islice(remaining, _ROWS_AT_ONCE)):
            group.append(pa.record_batch(typed_arrays(columns, some), schema=schema))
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


def typed_arrays(columns: Columns, rows: list[Row]) -> list[Any]:
    """An array for each column."""
    types = {name: _arrow_type(kind) for name, kind in columns.items() if isinstance(kind, dict)}
    rows = [_fitted_row(row, types) for row in rows]
    return [_array([row.get(name) for row in rows], types.get(name, kind)) for name, kind in columns.items()]


def _fitted_row(row: Row, types: dict[str, Any]) -> Row:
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
        return pa.array(values, _carrier(kind.type)).cast(kind.type)
    given = pa.array(values, kind.type.value_type)
    categories = pa.concat_arrays([kind.categories, given.drop_null()]).unique()
    return pa.DictionaryArray.from_arrays(pc.index_in(given, categories), categories, ordered=True).cast(kind.type)


def _arrow_type(kind: Any) -> Any:
    """What a JSON schema leaves open is kept as JSON text."""
    if isinstance(kind, ParquetColumn):
        return kind.type
    if fields := fields_of(kind):
        return pa.struct({name: _arrow_type(field) for name, field in fields.items()})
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
