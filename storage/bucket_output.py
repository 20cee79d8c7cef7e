"""An output that is an object in a bucket. It is written on this machine, and uploaded whole when a run ends."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..cache.schema.keys import digest
from ..configs.errors import SetupError
from ..configs.files import private_folder
from . import buckets
from .addresses import is_bucket
from .redaction import without_secrets
from .scratch import scratch_folder
from .stores import StorageError, call

_NAME_CHARACTERS = 60  # kept from the end of an object's name, for a person who looks into the folder


class BucketOutput:
    def __init__(self, url: str) -> None:
        _, _, key = url[len("s3://") :].partition("/")
        if not key or key.endswith("/"):
            raise SetupError(f"the output {url} must name an object, not a bucket or a prefix")
        name = re.sub(r"[^\w.-]", "_", key.rpartition("/")[2], flags=re.ASCII)[-_NAME_CHARACTERS:]
        # Answers are a record, so they do not lie in the cache folder, which anyone may clear.
        state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser().absolute()
        self.url = url
        self.path = state / "prefill-pool" / "outputs" / digest(url)[:16] / name  # of the local copy

    def check_writable(self) -> None:
        """Before hours of work, and without touching the output itself."""
        folder, _, name = self.url.rpartition("/")
        trial = f"{folder}/.{name}.write-check"
        with store_errors():
            call("write", trial, lambda store, key: store.put(key, b""))
        with contextlib.suppress(StorageError):  # One may be allowed to write, and not to delete.
            call("delete", trial, lambda store, key: store.delete(key))
        for private in reversed(self.path.parents[:3]):  # The folders end at our own, below the user's state folder.
            private_folder(private)

    @contextlib.contextmanager
    def downloaded(self) -> Iterator[Path | None]:
        """What the bucket holds now, if anything."""
        with scratch_folder() as folder:
            with store_errors():
                if exists := buckets.is_object(self.url):
                    buckets.download(self.url, folder / "object")
            yield folder / "object" if exists else None

    @contextlib.contextmanager
    def reassuring(self) -> Iterator[None]:
        """Around the last steps of a run."""
        try:
            yield
        except SetupError as error:
            raise SetupError(
                f"{error}\nThe answers are safe in {self.path.parent}: run the same command again to upload them."
            ) from None

    def upload(self) -> None:
        self.path.chmod(0o600)
        with store_errors():
            buckets.upload(self.path, self.url)


@contextlib.contextmanager
def store_errors() -> Iterator[None]:
    """Where a store fails a whole run, and not only one request."""
    try:
        yield
    except StorageError as error:
        raise SetupError(error.message) from None


def path_or_url(name: str | os.PathLike[str]) -> Path | str:
    """A URL stays text, since a Path would drop one of its two slashes."""
    text = os.fspath(name)
    if is_bucket(text):
        if (bare := without_secrets(text)) != text:
            raise SetupError(f"{bare} was given with a password or signature: credentials belong in the environment")
        return text
    if is_bucket(f"{text[:4]}/") and not os.path.lexists(text[:3]):
        meant = without_secrets(f"{text[:4]}/{text[4:]}")
        raise SetupError(f"a slash is missing: write {meant}, and in Python as a str, not a Path")
    return Path(text)
