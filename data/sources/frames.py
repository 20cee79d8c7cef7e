"""A pandas, Polars or Arrow table as a manifest."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...configs.errors import SetupError
from ..rows import Row
from .protocol import Listing, TablePlace


def is_data_frame(given: object) -> bool:
    return hasattr(given, "__arrow_c_stream__") and hasattr(given, "columns")


class FrameSource:
    """By way of Parquet, which carries its types and its index. Its paths are relative to the working folder."""

    def __init__(self, frame: Any, listing: Listing) -> None:
        import pyarrow as pa  # It is slow to load.
        import pyarrow.parquet as pq

        name = f"data frame {len(list(listing.scratch.glob('data frame*'))) + 1}"
        try:
            pq.write_table(pa.table(frame), path := listing.scratch / f"{name}.parquet")
        except (pa.ArrowException, ValueError, TypeError) as error:
            raise SetupError(f"{name} cannot be read as an Arrow table: {error}") from None
        self.base: Path | str = Path.cwd()
        self.tables = [TablePlace(name, [str(path)], self.base)]

    def __iter__(self) -> Iterator[Row]:
        return iter(())
