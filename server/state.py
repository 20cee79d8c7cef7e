"""Records under the state folder, one JSON file each."""

import contextlib
import errno
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..configs.errors import RequestError
from ..configs.files import replacing
from ..pipeline.responses import Json


def save(path: Path, record: Json) -> None:
    """A reader, or a restart, sees the old record or the new, and never part of one."""
    with replacing(path) as draft:
        draft.chmod(0o600)
        draft.write_text(json.dumps(record))


def load(path: Path) -> Json | None:
    try:
        record: Json = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    return record


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """A hidden file, which goes unless it is renamed. Only a kill leaves one behind, for `sweep_drafts`."""
    descriptor, name = tempfile.mkstemp(dir=folder, prefix=".")
    os.close(descriptor)
    try:
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


@contextlib.contextmanager
def synced(path: Path) -> Iterator[BinaryIO]:
    """What is written is on the disk when the block ends."""
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def sweep_drafts(folder: Path) -> None:
    for draft in folder.glob(".*"):
        draft.unlink(missing_ok=True)


def disk_error(error: OSError, place: str) -> RequestError:
    """It leaves out the file's name, which is often a draft's, so that one fault always reads the same."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return RequestError(f"the disk of {place} is full: free some space, and try again", 507, "disk_full")
    return RequestError(f"cannot use the disk of {place}: {error.strerror}", 500, "disk_error")
