"""The user's cache folder. `ask` keeps embeddings in it, and any run keeps memos about models."""

import os
from pathlib import Path


def user_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "prefill-pool"
