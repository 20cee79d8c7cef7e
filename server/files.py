"""Uploaded and produced files, which survive a restart."""

import os
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from blake3 import blake3

from ..configs.errors import RequestError
from ..media.reader import UPLOAD_ID
from ..pipeline.responses import Json, new_id
from .state import load, save


class FileStore:
    """Content lies in `folder` under its id, with its record beside it."""

    def __init__(self, folder: Path, lifetime_s: int) -> None:
        self.folder, self._lifetime_s = folder, lifetime_s
        folder.mkdir(exist_ok=True)
        for draft in folder.glob(".*"):  # of a server that was killed
            draft.unlink()

    def add(self, pieces: Iterable[bytes], filename: str, purpose: str, lifetime_s: int | None = None) -> Json:
        """A picture's id is the hash of its bytes, so that a client can ask whether it is here before sending it."""
        hasher, now = blake3(), int(time.time())
        with tempfile.NamedTemporaryFile(dir=self.folder, prefix=".") as draft:
            for piece in pieces:
                hasher.update(piece)
                draft.write(piece)
            draft.flush()
            os.fsync(draft.fileno())
            file_id = f"file-{hasher.hexdigest() if purpose == 'vision' else new_id()}"
            os.link(draft.name, f"{draft.name}.done")
            Path(f"{draft.name}.done").replace(self.folder / file_id)
            record = {"id": file_id, "object": "file", "bytes": draft.tell(), "filename": filename, "purpose": purpose}
        record |= {"status": "processed", "created_at": now, "expires_at": now + (lifetime_s or self._lifetime_s)}
        save(self.folder / f"{file_id}.json", record)
        return record

    def get(self, file_id: str) -> Json:
        if UPLOAD_ID.fullmatch(file_id) and (record := load(self.folder / f"{file_id}.json")):
            return record
        raise RequestError(f"no file has the id {file_id[:100]!r}", 404, "not_found")

    def path(self, file_id: str) -> Path:
        return self.folder / str(self.get(file_id)["id"])

    def all(self) -> list[Json]:
        return list(filter(None, map(load, self.folder.glob("file-*.json"))))

    def delete(self, file_id: str) -> None:
        path = self.path(file_id)
        path.with_suffix(".json").unlink(missing_ok=True)
        path.unlink(missing_ok=True)

    def expire(self, before_s: float) -> None:
        for record in self.all():
            if record["expires_at"] < before_s:
                self.delete(record["id"])
