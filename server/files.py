"""What the state folder keeps through a restart: records, one JSON file each, and uploaded and produced files."""

import contextlib
import errno
import json
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from blake3 import blake3
from cachetools import FIFOCache

from ..configs.errors import RequestError
from ..configs.files import replacing
from ..pipeline.responses import Json, new_id
from ..storage.reader import UPLOAD_ID

Position = tuple[int, str]

_lock = threading.Lock()
_latest_us = 0
_REMEMBERED_DELETIONS = 50_000  # Five pages of the greatest length.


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


class FileStore:
    """Content lies in `folder` under its id, with its record beside it."""

    def __init__(self, folder: Path, lifetime_s: int) -> None:
        self.folder, self._lifetime_s = folder, lifetime_s
        self._deleted: FIFOCache[str, Position] = FIFOCache(_REMEMBERED_DELETIONS)
        self._lock = threading.RLock()  # Content and its record come and go together.
        folder.mkdir(exist_ok=True)
        sweep_drafts(folder)
        for path in folder.iterdir():
            if UPLOAD_ID.fullmatch(path.name):
                self._drop_unless_recorded(path.name)

    def add(
        self,
        pieces: Iterable[bytes],
        filename: str,
        purpose: str,
        lifetime_s: int | None = None,
        file_id: str | None = None,
    ) -> Json:
        """Replaces any file that has the same id.

        A picture's id is the hash of its bytes, so that a client can ask whether it is here before sending it.
        """
        hasher, unnamed = blake3(), self.folder / f".{new_id()}"
        with replacing(unnamed) as draft, draft.open("wb") as file:
            draft.chmod(0o600)
            for piece in pieces:
                hasher.update(piece)
                file.write(piece)
        file_id = file_id or f"file-{hasher.hexdigest() if purpose == 'vision' else new_id()}"
        record: Json = {"id": file_id, "object": "file", "bytes": unnamed.stat().st_size, "filename": filename}
        with self._lock:
            record |= {"purpose": purpose, "status": "processed", **creation_time()}
            record["expires_at"] = record["created_at"] + (lifetime_s or self._lifetime_s)
            try:
                unnamed.replace(self.folder / file_id)
                save(self._record_path(file_id), record)
            finally:
                unnamed.unlink(missing_ok=True)
                self._drop_unless_recorded(file_id)
        return record

    def get(self, file_id: str) -> Json:
        if UPLOAD_ID.fullmatch(file_id) and (record := load(self._record_path(file_id))):
            return record
        raise RequestError(f"no file has the id {file_id[:100]!r}", 404, "not_found")

    def path(self, file_id: str) -> Path:
        return self.folder / str(self.get(file_id)["id"])

    def position(self, file_id: str) -> Position:
        """A deleted file keeps its position, since a client that deletes as it pages asks for what comes after it."""
        with self._lock:
            if file_id in self._deleted and not self._record_path(file_id).exists():
                return self._deleted[file_id]
            return position(self.get(file_id))

    def all(self) -> list[Json]:
        return list(filter(None, map(load, self.folder.glob("file-*.json"))))

    def delete(self, file_id: str) -> None:
        with self._lock:
            self._deleted[file_id] = position(self.get(file_id))
            self._record_path(file_id).unlink()
            self._drop_unless_recorded(file_id)

    def expire(self, before_s: float) -> None:
        for path in list(self.folder.glob("file-*.json")):
            with self._lock, contextlib.suppress(RequestError):  # It has been deleted meanwhile.
                if self.get(path.stem)["expires_at"] < before_s:
                    self.delete(path.stem)

    def _record_path(self, file_id: str) -> Path:
        return self.folder / f"{file_id}.json"

    def _drop_unless_recorded(self, file_id: str) -> None:
        if not self._record_path(file_id).exists():
            (self.folder / file_id).unlink(missing_ok=True)
