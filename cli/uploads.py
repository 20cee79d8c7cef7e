"""Local media as a server's files. A file's id is the hash of its bytes, so each is sent once."""

import contextlib
import io
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..configs.errors import RequestError
from ..media.addresses import split_page
from ..media.reader import UNSENT, MediaReader, upload_url
from .remote import NotFound, Remote

_SAFE_LIFETIME_S = 24 * 3600  # An upload with less left is sent again.


@dataclass(frozen=True)
class Upload:
    url: str  # where it lies on this machine
    file_id: str
    data: bytes | None
    fault: str | None = None  # why it has no data
    page: int | None = None  # that the URL names; `data` is the whole document

    @classmethod
    def read(cls, url: str, reader: MediaReader) -> Self:
        try:
            lease = reader.lease(url)
        except RequestError as error:
            return cls(url, "file-0", None, error.message)
        return cls(url, f"file-{lease.content.checksum}", lease.content.data, page=lease.page)

    def send(self, remote: Remote) -> str:
        """Unless the server has it already. Returns the URL by which a request names it there."""
        if "#" not in self.url and self.fault == f"cannot read {self.url}: No such file or directory":
            return f"{self.file_id}#{self.url}"  # No file has this id, so a server of any age says so too.
        if self.data is None:
            return f"{UNSENT}{self.fault}"
        name = split_page(self.url)[0] if self.page else self.url
        if not self._is_on(remote):
            remote.upload(io.BytesIO(self.data), Path(name).name, "vision")
        return upload_url(self.file_id, name, self.page)

    def _is_on(self, remote: Remote) -> bool:
        with contextlib.suppress(NotFound):
            return bool(remote.call("GET", f"/v1/files/{self.file_id}")["expires_at"] > time.time() + _SAFE_LIFETIME_S)
        return False
