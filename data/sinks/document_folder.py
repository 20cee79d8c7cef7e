"""The folder or prefix that documents end up in, and the hidden folder that lets a run resume."""

import os
import re
from functools import cached_property
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote, unquote_to_bytes

from blake3 import blake3

from ...configs.errors import SetupError
from ...configs.files import replacing
from ...storage import buckets
from ...storage.addresses import is_bucket
from ...storage.bucket_output import BucketOutput

_STATE = ".convert"


class DocumentFolder:
    """It replaces only what it wrote itself, since people correct a converted text."""

    def __init__(self, place: Path | str) -> None:
        """Text is a prefix in a bucket, whose state stays on this machine."""
        if isinstance(place, str):
            place = place.rstrip("/")
            (marker := BucketOutput(f"{place}/{_STATE}")).check_writable()
            self.state = marker.path
        elif place.exists() and not place.is_dir():
            raise SetupError(f"the output {place} is not a folder")
        else:
            self.state = place / _STATE
        self._place, self._draft = place, self.state / "draft"
        self._ledger = self.state / "files"  # a line for each file that was written: its digest, and its source

    @cached_property
    def _written(self) -> dict[str, str]:
        lines = self._ledger.read_text().splitlines() if self._ledger.exists() else []
        return {
            digest: unquote(source, errors="surrogateescape")
            for digest, _, source in (line.partition(" ") for line in lines)
        }

    def write(self, name: PurePosixPath, data: bytes, url: str) -> None:
        """Writes the text of the document at `url`, all at once or not at all."""
        source = re.split("#(?:member|page)=", url)[0]
        if isinstance(self._place, str):
            with BucketOutput(output := f"{self._place}/{name}").downloaded() as present:
                if self._needs_writing(data, source, present, output):
                    self._draft.write_bytes(data)
                    buckets.upload(self._draft, output)
            return
        target = self._place / name
        if not target.resolve().is_relative_to(self._place.resolve()):
            raise PermissionError(f"{target} leads out of {self._place} through a link")
        if self._needs_writing(data, source, target if target.exists() else None, target):
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target, self._draft) as draft:
                draft.write_bytes(data)

    def _needs_writing(self, data: bytes, source: str, present: Path | None, shown_as: Path | str) -> bool:
        """Refuses to replace what must stay, and notes the new text in the ledger."""
        digest = blake3(data).hexdigest()
        present_digest = blake3(present.read_bytes()).hexdigest() if present and present.is_file() else None
        if present and present_digest != digest and present_digest not in self._written:
            raise FileExistsError(f"{shown_as} was edited, or not written by convert: move it away")
        earlier = self._written.get(present_digest or "", "")
        if present_digest != digest and _is_another_document(earlier, source):
            raise FileExistsError(f"{shown_as} holds {earlier}: convert both in one command, or into two folders")
        if self._written.get(digest) != source:
            with self._ledger.open("a") as ledger:
                print(digest, quote(source, errors="surrogateescape"), file=ledger)
        return present_digest != digest


def _is_another_document(earlier: str, source: str) -> bool:
    """A source that is no longer where it was has moved, and is not another."""
    if is_bucket(earlier):
        return earlier != source and buckets.is_object(earlier)
    then, now = (Path(os.fsdecode(unquote_to_bytes(url.removeprefix("file://")))) for url in (earlier, source))
    return bool(earlier) and then.exists() and then.resolve() != now.resolve()
