"""The output file: a journal of rows while a run lasts, and in the input's order once it ends."""

import fcntl
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from pydantic_core import from_json

from ..configs.errors import RequestError, SetupError
from ..configs.files import replacing
from .responses import Json, error_response, new_id

_ROW_START = b'{"id": "batch_req_'
_SYNC_INTERVAL_S = 1.0


def answered_row(line: int, custom_id: str | None, response: Json, fingerprint: str) -> Json:
    return _row(line, custom_id, 200, response) | {"fingerprint": fingerprint}


def failed_row(line: int, custom_id: str | None, error: RequestError) -> Json:
    error = RequestError(f"line {line}: {error.message}", error.status, error.code)
    row = _row(line, custom_id, error.status, error_response(error))
    return row | {"error": {"code": error.code, "message": error.message}}


def _row(line: int, custom_id: str | None, status: int, body: Json) -> Json:
    row_id = new_id()
    response = {"status_code": status, "request_id": f"req_{row_id}", "body": body}
    fields = {"id": f"batch_req_{row_id}", "custom_id": custom_id, "response": response}
    return fields | {"error": None, "line": line, "fingerprint": None}


class OutputFile:
    """Holds a lock on the file from opening to `close`."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        if self.path.exists() and not self.path.is_file():
            raise SetupError(f"the output {path} is not a regular file")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self.path.open("a+b", buffering=0)
        self._synced_s = time.monotonic()
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(self._file.fileno()), self.path.stat()):  # its run has just replaced it
                raise BlockingIOError
        except BlockingIOError:
            self._file.close()
            raise SetupError(f"another run is writing to {path}") from None

    def earlier_rows(self) -> Iterator[tuple[int, Json]]:
        """With their offsets. Drops a torn last row, and refuses a file that holds anything but our rows."""
        offset = 0
        with self.path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                if row := _parse_row(raw):
                    yield offset, row
                    if not raw.endswith(b"\n"):
                        self._write(b"\n")
                elif _is_torn(raw):
                    self._file.truncate(offset)
                    return
                elif raw.strip():
                    raise SetupError(f"line {number} of {self.path} is not an output row, so the file is left alone")
                offset += len(raw)

    def append(self, row: Json) -> int:
        offset = self._file.seek(0, os.SEEK_END)
        self._write(_serialise(row))
        if time.monotonic() - self._synced_s > _SYNC_INTERVAL_S:
            os.fsync(self._file.fileno())
            self._synced_s = time.monotonic()
        return offset

    def set_aside(self, offsets: Iterable[int]) -> Path:
        """Copies rows to a file beside this one, which nobody may read who may not read this one."""
        aside = self.path.with_name(f"{self.path.name}.removed")
        if not aside.exists():
            with replacing(aside, like=self.path):
                pass
        elif excess := aside.stat().st_mode & ~self.path.stat().st_mode:
            aside.chmod(aside.stat().st_mode & ~excess)
        with self.path.open("rb") as source, aside.open("a+b") as target:
            if target.tell() and os.pread(target.fileno(), 1, target.tell() - 1) != b"\n":  # torn by a full disk
                target.write(b"\n")
            target.writelines(_read_at(source, offset) for offset in offsets)
            target.flush()
            os.fsync(target.fileno())
        return aside

    def row_at(self, offset: int) -> Json:
        with self.path.open("rb") as file:
            row: Json = from_json(_read_at(file, offset))
        return row

    def rewrite(self, rows: Iterable[tuple[int, Json]]) -> None:
        """Replaces the file, all at once, with the rows at these offsets, each with these fields changed."""
        with (
            replacing(self.path, self.path.with_name(f".{self.path.name}.sorting")) as draft,
            self.path.open("rb") as source,
            draft.open("wb") as target,
        ):
            for offset, changes in rows:
                raw = _read_at(source, offset)
                target.write(_serialise(json.loads(raw) | changes) if changes else raw)

    def close(self) -> None:
        self._file.close()

    def _write(self, data: bytes) -> None:
        while data:  # a disk that is filling up takes part of it, and refuses the rest
            data = data[self._file.write(data) :]


def _serialise(row: Json) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _read_at(file: BinaryIO, offset: int) -> bytes:
    file.seek(offset)
    return file.readline()


def _is_torn(raw: bytes) -> bool:
    """The start of a row, perhaps with the zeros that a power cut leaves. A whole row of OpenAI's begins alike."""
    if raw.endswith(b"\n") or not _ROW_START.startswith(raw.rstrip(b"\0")[: len(_ROW_START)]):
        return False
    try:
        from_json(raw)
    except ValueError:
        return True
    return False


def _parse_row(raw: bytes) -> Json | None:
    try:
        row: Json = from_json(raw)
        is_ours = isinstance(row["custom_id"], str | None) and isinstance(row["fingerprint"], str | None)
        return row if is_ours and isinstance(row["response"]["status_code"], int) else None
    except (ValueError, LookupError, TypeError):
        return None
