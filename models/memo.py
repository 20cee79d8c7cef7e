"""Small facts about models that are slow to work out, kept from one run to the next.

Keys and values are anything that JSON can hold. A memo that cannot be written, read or believed is simply absent.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

from ..cache.schema.keys import digest
from ..configs.files import private_folder, replacing, user_cache_folder

_FAULTS = (OSError, ValueError, RuntimeError)  # the last is for a user who has no home folder


def recall(key: object) -> Any:
    """None if nothing is remembered under `key`."""
    with contextlib.suppress(*_FAULTS):
        path = _path(key)
        checksum, _, text = path.read_text(encoding="ascii").partition("\n")
        if checksum == digest(path.name, text):
            return json.loads(text)
    return None


def remember(key: object, value: object) -> None:
    with contextlib.suppress(*_FAULTS):
        path, text = _path(key), json.dumps(value)
        private_folder(user_cache_folder())
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as draft:
            draft.write_text(f"{digest(path.name, text)}\n{text}", encoding="ascii")


def _path(key: object) -> Path:
    return user_cache_folder() / "memos" / digest(json.dumps(key, sort_keys=True))
