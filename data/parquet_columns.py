"""What a Parquet manifest says of its columns beyond their types, and the schema that says it again in an output."""

import json
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

# Not Spark's, since Spark would then see only the columns that its metadata names.
_CARRIED_KEYS = (b"huggingface", b"geo", b"PANDAS_ATTRS")


@dataclass(frozen=True)
class ParquetColumn:
    """Two manifests agree on a column if its types are equal."""

    type: Any
    metadata: dict[bytes, bytes] | None = field(default=None, compare=False)
    file_metadata: dict[bytes, bytes] = field(default_factory=dict, compare=False)
    pandas: dict[str, Any] | None = field(default=None, compare=False)  # its entry in the metadata of pandas
    index_level: int | None = field(default=None, compare=False)
    categories: Any = field(default=None, compare=False)  # an array, where their order means something


class PandasMetadata:
    def __init__(self, schema: Any, rows: int) -> None:
        """Of a file with that schema and so many rows. An index that is a range has no column of its own there."""
        described = schema.pandas_metadata or {}
        self.entries = {entry.get("field_name", entry["name"]): entry for entry in described.get("columns", ())}
        self.index = [level for level in described.get("index_columns", ()) if isinstance(level, str)]
        self.ranges: dict[str, range] = {}
        for level in (level for level in described.get("index_columns", ()) if isinstance(level, dict)):
            name, values = level["name"], range(level["start"], level["stop"], level["step"])
            # Like pandas, we ignore a range of another length, which a part has from the whole table.
            if len(values) == rows and (name is not None or values != range(rows)):
                column = "__index_level_0__" if name is None or str(name) in schema.names else str(name)
                self.index, self.ranges = [column], {column: values}
                types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
                self.entries[column] = {"name": name, "field_name": column, **types}

    def column(self, arrow_field: Any, schema: Any, categories: Any) -> ParquetColumn:
        name = arrow_field.name
        carried = {key: value for key, value in (schema.metadata or {}).items() if key in _CARRIED_KEYS}
        level = self.index.index(name) if name in self.index else None
        return ParquetColumn(arrow_field.type, arrow_field.metadata, carried, self.entries.get(name), level, categories)


def output_schema(types: dict[str, Any], carried: dict[str, ParquetColumn]) -> Any:
    """`types` has every column's, and `carried` those columns that came from Parquet."""
    metadata = {key: value for column in carried.values() for key, value in column.file_metadata.items()}
    if entries := [column.pandas for column in carried.values() if column.pandas]:
        levels = sorted(
            (column.index_level, name) for name, column in carried.items() if column.index_level is not None
        )
        described = {"index_columns": [name for _, name in levels], "column_indexes": [], "columns": entries}
        metadata[b"pandas"] = json.dumps(described).encode()
    fields = [
        pa.field(name, kind, metadata=carried[name].metadata if name in carried else None)
        for name, kind in types.items()
    ]
    return pa.schema(fields, metadata)


def cast(column: Any, kind: Any) -> Any:
    """Arrow garbles lists of structs that have a field of nulls, even in a cast to their own type."""
    return column if column.type == kind else column.cast(kind)


def carrier(kind: Any) -> Any:
    """The type in which values pass through Python, whose own times have no nanoseconds."""
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    return pa.string() if pa.types.is_timestamp(kind) and kind.unit == "ns" else kind
