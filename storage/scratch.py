"""Room in the temporary folder that a killed process does not keep."""

import contextlib
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..configs.errors import SetupError
from .locks import locked

_PREFIX = "prefill-pool-scratch-"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder, locked while it is in use. Those that nobody has locked were left by a kill, and go now."""
    for abandoned in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError, SetupError), locked(abandoned, "in use"):
            shutil.rmtree(abandoned)
    folder = Path(tempfile.mkdtemp())
    with locked(folder, "in use"):
        folder = folder.rename(folder.with_name(_PREFIX + folder.name))  # Only now may others take it for one of ours.
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def scratch_database(schema: str) -> sqlite3.Connection:
    """Tables in a file without a name, so that millions of entries take little memory and leave nothing behind."""
    database = sqlite3.connect("", check_same_thread=False)
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -8000; {schema}")
    return database


@contextlib.contextmanager
def scratch_errors(contents: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise SetupError(f"cannot keep {contents} in the temporary folder: {error}") from None
