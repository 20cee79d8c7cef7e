"""Records under the state folder, one JSON file each."""

import errno
import json
import threading
import time
from pathlib import Path

from ..configs.errors import RequestError
from ..configs.files import replacing
from ..pipeline.responses import Json

Position = tuple[int, str]

_lock = threading.Lock()
_latest_us = 0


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


def creation_time() -> Json:
    """The fields of a new record. OpenAI's is in whole seconds, so a finer one that never repeats gives the order."""
    global _latest_us
    with _lock:
        _latest_us = max(_latest_us + 1, time.time_ns() // 1000)
        return {"created_at": int(time.time()), "created_at_us": _latest_us}


def position(record: Json) -> Position:
    """A record's place in the order of creation. Records of release 0.1.0 have only the second."""
    return record.get("created_at_us", record["created_at"] * 1_000_000), record["id"]


def sweep_drafts(folder: Path) -> None:
    """Removes the hidden files that a kill has left behind."""
    for draft in folder.glob(".*"):
        draft.unlink(missing_ok=True)


def disk_error(error: OSError, place: str) -> RequestError:
    """The message leaves out the file's name, which is often a draft's, so that one fault always reads the same."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return RequestError(f"the disk of {place} is full: free some space, and try again", 507, "disk_full")
    return RequestError(f"cannot use the disk of {place}: {error.strerror}", 500, "disk_error")
