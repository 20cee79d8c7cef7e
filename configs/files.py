"""Users' files: their TOML is read within limits, and outputs are written whole and kept from other users."""

import contextlib
import os
import re
import secrets
import shutil
import stat
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .errors import SetupError

MAX_TOML_CHARACTERS = 1_000_000
_MAX_KEY_PARTS = 64  # The parser's time and memory grow with the square of this.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{_MAX_KEY_PARTS}}}", re.MULTILINE)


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


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TOML_CHARACTERS + 1)
        if len(text) > MAX_TOML_CHARACTERS:
            raise SetupError(f"{path} is longer than the limit of {MAX_TOML_CHARACTERS:,} characters")
        if key := _LONG_KEY.search(text):
            line = text.count("\n", 0, key.end()) + 1
            raise SetupError(f"{path}, line {line}: a key has more than {_MAX_KEY_PARTS} dotted parts")
        return tomllib.loads(text)
    except RecursionError:
        raise SetupError(f"{path} nests arrays or tables too deeply") from None
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path} as TOML in UTF-8: {error}") from None
