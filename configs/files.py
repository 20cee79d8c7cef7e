"""Writes files whole, and keeps them from readers whom their owner has not let in."""

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, draft: Path | None = None, like: Path | None = None) -> Iterator[Path]:
    """Yields an empty draft that takes the place of `path` when the block ends, even if the power fails just then.

    The new file has the permissions of `like`, which is by default the file that it replaces. A writer that holds a
    lock can name its `draft`, so that the next run removes one that a kill has left behind.
    """
    draft, like = draft or path.with_name(f".prefill-pool-{secrets.token_hex(4)}.draft"), like or path
    try:
        draft.unlink(missing_ok=True)
        draft.touch(0o600 if like.exists() else 0o666, exist_ok=False)
        yield draft
        with draft.open("rb") as file:
            if like.exists():
                _copy_permissions(like, draft)
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def user_cache_folder() -> Path:
    """The folder in which `ask` keeps embeddings, and any run keeps memos about models."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "prefill-pool"


def private_folder(folder: Path) -> None:
    """Makes the folder if need be, and closes it to other users unless it is theirs, or is everyone's as /tmp is."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not folder.stat().st_mode & stat.S_ISVTX:
        with contextlib.suppress(PermissionError):
            folder.chmod(0o700)


def _copy_permissions(source: Path, target: Path) -> None:
    status = source.stat()
    with contextlib.suppress(OSError):  # A user can choose only among their own groups, and only root the owner.
        os.chown(target, -1, status.st_gid)
        os.chown(target, status.st_uid, -1)
    with contextlib.suppress(PermissionError):  # Some file systems, such as FAT, have one mode for all files.
        shutil.copystat(source, target)  # Unlike copymode, it brings access lists too.
        os.utime(target)
        if target.stat().st_gid != status.st_gid:
            target.chmod(status.st_mode & ~stat.S_IRWXG)
