"""The registry of the formats that a manifest may have."""

from collections.abc import Callable

from .delimited import read_delimited
from .json_lines import JsonLinesTable
from .protocol import Table, TableFile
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
