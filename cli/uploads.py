"""Local media as a server's files. A file's id is the hash of its bytes, so each is sent once."""

import contextlib
import io
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..configs.errors import RequestError
from ..media.reader import MediaReader
from .remote import NotFound, Remote

_SAFE_LIFETIME_S = 24 * 3600  # An upload with less left is sent again.


@dataclass(frozen=True)
class Upload:
    url: str  # where it lies on this machine
    file_id: str
    data: bytes | None
    fault: str | None = None  # why it has no data

    @classmethod
    def read(cls, url: str, reader: MediaReader) -> Self:
        try:
            content = reader.lease(url).content
        except RequestError as error:
            # No file has this id, so a request then fails on the server, under the file's name.
            return cls(url, "file-0", None, error.message)
        return cls(url, f"file-{content.checksum}", content.data)

    def send(self, remote: Remote) -> str:
        """Unless the server has it already. Returns the URL by which a request names it there."""
        if self.data is not None and not self._is_on(remote):
            remote.upload(io.BytesIO(self.data), Path(self.url).name, "vision")
        return f"{self.file_id}#{self.url}"

    def _is_on(self, remote: Remote) -> bool:
        with contextlib.suppress(NotFound):
            return bool(remote.call("GET", f"/v1/files/{self.file_id}")["expires_at"] > time.time() + _SAFE_LIFETIME_S)
        return False
