"""Keeps a job's hidden folder beside its output in a bucket too, so that another machine can go on with the job.

The folder's files of lines only grow, and an object cannot. So each push uploads a file's new lines as a part of
their own, named `FILE/TIME-RANDOM.gz`. No part is ever changed, and two machines cannot overwrite each other's.
"""

import contextlib
import gzip
import json
import logging
import os
import shutil
import threading
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ..configs.errors import SetupError
from ..configs.files import private_folder, replacing
from ..configs.polling import polling
from . import buckets
from .bucket_output import store_errors
from .locks import locked
from .stores import StorageError

log = logging.getLogger(__name__)

_FILES = ("rows.jsonl", "vectors.jsonl", "tables", "files")
_LOCK = "mirror.lock"
_PUSH_INTERVAL_S = 5.0  # A machine that is lost takes the answers of so long with it, which are then asked again.
_PART_BYTES = 64 << 20  # before compression


def is_mirrored(parent: Path) -> bool:
    """Whether the hidden folder in that one has ever been."""
    return any(parent.glob(f"*/{_LOCK}"))


class Mirror:
    def __init__(self, folder: Path, url: str | None) -> None:
        """`url` is the folder's in the bucket. Without one, it does nothing."""
        self._folder, self.url, self.is_on = folder, url, False
        self._note, self._draft, self._lock = folder / "mirror.json", folder / "mirror.gz", threading.Lock()
        self._parts, self._sent_bytes = set[str](), Counter[str]()  # that the folder holds; of each of its files

    @contextlib.contextmanager
    def running(self, starts: bool) -> Iterator[None]:
        """Fetches what other machines have pushed, and pushes until the block ends.

        Unless it `starts` the bucket's copy, it only goes on with one that is there: all who may read the output could
        read every earlier answer too.
        """
        if not ((parts := self._listed(starts)) or (starts and self.url)):
            yield
            return
        private_folder(self._folder)
        (lock := self._folder / _LOCK).touch()
        with locked(lock, f"another run is writing to {self.url}"):
            self.is_on = True
            self._recall(parts)
            self.push()
            for part in sorted(parts - self._parts):
                self._pull(part)
            with polling(self._try_pushing, _PUSH_INTERVAL_S):
                yield

    def push(self) -> None:
        with self._lock, store_errors():
            for name in _FILES if self.is_on else ():
                while lines := self._unsent(name):
                    part = f"{name}/{time.time_ns()}-{os.urandom(4).hex()}.gz"
                    self._draft.write_bytes(gzip.compress(lines, 6))
                    buckets.upload(self._draft, f"{self.url}/{part}")
                    self._remember(part, name, self._sent_bytes[name] + len(lines))

    def _listed(self, starts: bool) -> set[str]:
        try:
            names = {url[len(f"{self.url}/") :] for url in buckets.list_objects(self.url)} if self.url else set()
        except StorageError as error:
            if starts or error.status == 502:
                raise SetupError(error.message) from None
            return set()
        return {name for name in names if name.partition("/")[0] in _FILES and name.endswith(".gz")}

    def _recall(self, listed: set[str]) -> None:
        """If either side has lost something, everything goes both ways again. A repeated line is harmless."""
        noted = json.loads(self._note.read_text()) if self._note.exists() else {"parts": [], "sent_bytes": {}}
        sizes = Counter({path.name: path.stat().st_size for path in self._folder.iterdir()})
        if listed >= {*noted["parts"]} and sizes >= Counter(noted["sent_bytes"]):
            self._parts, self._sent_bytes = {*noted["parts"]}, Counter(noted["sent_bytes"])

    def _pull(self, part: str) -> None:
        with store_errors():
            buckets.download(f"{self.url}/{part}", self._draft)
        with (self._folder / (name := part.partition("/")[0])).open("ab") as file:
            file.truncate(self._sent_bytes[name])  # Only a torn line lies past what was just pushed.
            try:
                with gzip.open(self._draft) as lines:
                    shutil.copyfileobj(lines, file)
            except (gzip.BadGzipFile, EOFError, zlib.error):
                file.truncate(self._sent_bytes[name])
                raise SetupError(f"{self.url}/{part} is damaged: delete it, and its rows are asked again") from None
        self._remember(part, name, (self._folder / name).stat().st_size)

    def _unsent(self, name: str) -> bytes:
        """Whole lines only, since the job may be writing the last."""
        with contextlib.suppress(FileNotFoundError), (self._folder / name).open("rb") as file:
            file.seek(self._sent_bytes[name])
            data = file.read(_PART_BYTES) + file.readline()
            return data[: data.rfind(b"\n") + 1]
        return b""

    def _remember(self, part: str, name: str, size_bytes: int) -> None:
        self._parts.add(part)
        self._sent_bytes[name] = size_bytes
        with replacing(self._note) as draft:
            draft.write_text(json.dumps({"parts": [*self._parts], "sent_bytes": self._sent_bytes}))

    def _try_pushing(self) -> None:
        try:
            self.push()
        except (SetupError, OSError) as error:
            log.warning("The latest answers are only on this machine for now: %s", error)
