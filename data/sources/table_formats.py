"""The registry of the formats that a manifest may have."""

from collections.abc import Callable

from .protocol import Table, TableFile
from .text_tables import JsonLinesTable, read_delimited
from .workbook import read_workbook


def _read_parquet(file: TableFile) -> Table:
    from .parquet import ParquetTable  # pyarrow is slow to load

    return ParquetTable(file.name, file.parts)


READERS: dict[str, Callable[[TableFile], Table]] = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], read_delimited),
    ".jsonl": JsonLinesTable,
    ".parquet": _read_parquet,
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], read_workbook),
}
MANIFEST_ENDINGS = tuple(READERS)
