"""Reads the sheet of an Excel or OpenDocument workbook that names media."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from ...configs.errors import SetupError
from ..cells import find_column, listed
from .grid import HEAD_RECORDS, Grid, Record, find_header
from .protocol import TableFile

_CHILD = Path(__file__).with_name("workbook_child.py")
_MAX_BYTES = 2 << 30


def read_workbook(file: TableFile) -> Grid:
    name, media_column, is_media, scratch = file.name, file.media_column, file.names_media, file.scratch
    sheets = {title: scratch / str(number) for number, title in enumerate(_copy_sheets(file.path, name, scratch))}
    heads = {title: [cells for _, cells in islice(_records(copy), HEAD_RECORDS)] for title, copy in sheets.items()}
    filled = [title for title, head in heads.items() if head]
    naming = [title for title in filled if media_column and any(find_column(media_column, it) for it in heads[title])]
    fitting = naming or [title for title in filled if any(is_media(cell) for row in heads[title] for cell in row)]
    if len(fitting) > 1:
        raise SetupError(f"{name}: the sheets {listed(fitting)} each name media: save each as a file, or hide the rest")
    if not filled:
        raise SetupError(f"{name} is empty")
    title = (fitting or filled)[0]
    return Grid(name, partial(_records, sheets[title]), find_header(file, heads[title]))


def _copy_sheets(path: Path, name: str, scratch: Path) -> list[str]:
    """The titles of its visible sheets. The library ends its process where a sheet is too large, so a child runs it."""
    command = [sys.executable, "-P", str(_CHILD), str(path.absolute()), str(scratch), str(_MAX_BYTES)]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if child.returncode < 0 or re.search("MemoryError|Cell limit", child.stderr):
        raise SetupError(
            f"{name} takes more than the limit of {_MAX_BYTES >> 30} GiB to read: "
            "delete any cell that lies far from its table, or save it as CSV"
        )
    if child.returncode:
        raise SetupError(f"cannot read {name} as a workbook: {child.stderr.strip().splitlines()[-1][:300]}")
    return list(json.loads(child.stdout))


def _records(copy: Path) -> Iterator[Record]:
    with copy.open() as lines:
        yield from ((f"row {number}", cells) for number, cells in map(json.loads, lines))
