"""Reads a Parquet manifest, a few rows at a time. Import this late: pyarrow is slow to load."""

import contextlib
import re
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from ...configs.errors import SetupError
from ...storage.addresses import is_bucket
from ..cells import TEXT, Cells, Columns
from ..parquet_columns import PandasMetadata, carrier, cast

_ROWS_AT_ONCE = 128  # few, since each may hold a photo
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

    def rows(self) -> Iterator[tuple[str, Cells]]:
        rows = (row for part in self._parts for row in self._rows_of(part))
        return ((f"row {number}", row) for number, row in enumerate(rows, 1))

    def _rows_of(self, part: str) -> Iterator[Cells]:
        shared = dict.fromkeys(self.columns) | _partitions(part)
        with self._opened(part) as file:
            ranges = PandasMetadata(file.schema_arrow, file.metadata.num_rows).ranges
            batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            for place, cells in enumerate(cells for batch in batches for cells in self._cells(batch)):
                yield shared | {column: index[place] for column, index in ranges.items()} | cells

    def _cells(self, batch: Any) -> Iterator[Cells]:
        names = batch.schema.names
        columns = (cast(batch[name], self._schema.field(name).type) for name in names)
        values = list(map(_values, columns))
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


def _values(column: Any) -> Any:
    """Embeddings stay arrays, since lists of floats would take ten times the time and the room."""
    is_vector = pa.types.is_fixed_size_list(kind := column.type) and kind.value_type == pa.float32()
    if is_vector and not (column.null_count or column.flatten().null_count):
        return column.flatten().to_numpy().reshape(len(column), kind.list_size)
    return cast(column, carrier(kind)).to_pylist()


def _partitions(part: str) -> Cells:
    """What the folders just above it say, in Hive's form."""
    folders = (part if is_bucket(part) else str(Path(part).absolute())).split("/")[:-1]
    pairs = [folder.split("=", 1) for folder in takewhile(_PARTITION.fullmatch, reversed(folders))]
    return {unquote(column): None if value == _NULL_PARTITION else unquote(value) for column, value in reversed(pairs)}


def _ordered_categories(file: Any) -> dict[str, Any]:
    names = [field.name for field in file.schema_arrow if pa.types.is_dictionary(field.type) and field.type.ordered]
    batches = islice(file.iter_batches(1, columns=names), 1) if names else ()
    return {name: batch[name].dictionary for batch in batches for name in names}
