"""The lock that keeps two processes from writing to one file or folder."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from ..configs.errors import SetupError


@contextlib.contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """Raises SetupError with `refusal` if another holds the lock. It follows a renamed file, and ends with a kill."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY)  # NFS locks only what may be written.
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(descriptor), path.stat()):  # Its holder has just replaced it.
                raise BlockingIOError
        except BlockingIOError:
            raise SetupError(refusal) from None
        yield
    finally:
        os.close(descriptor)
