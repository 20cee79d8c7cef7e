"""Uploaded and produced files, which survive a restart."""

import contextlib
import threading
from collections.abc import Iterable
from pathlib import Path

from blake3 import blake3
from cachetools import FIFOCache

from ..configs.errors import RequestError
from ..configs.files import replacing
from ..pipeline.responses import Json, new_id
from ..storage.reader import UPLOAD_ID
from .state import Position, creation_time, load, position, save, sweep_drafts

_REMEMBERED_DELETIONS = 50_000  # Five pages of the greatest length.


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
