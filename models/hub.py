"""Downloads from the model hub."""

import logging
import time
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from ..configs.errors import SetupError

log = logging.getLogger(__name__)

_NOTICE_FROM_BYTES = 10**7  # of a download
_NOTICE_INTERVAL_S = 5


class _DownloadNotices(tqdm):
    """In place of the hub's bars, which appear for files that are here already, and hide under a bar of ours."""

    _next_at_s = 0.0  # shared, since the hub counts the same bytes in two bars

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        if self.n > _NOTICE_FROM_BYTES and time.monotonic() > self._next_at_s:
            _DownloadNotices._next_at_s = time.monotonic() + _NOTICE_INTERVAL_S
            log.warning("Downloading the model: %.0f of %.0f MB", self.n / 1e6, (self.total or 0) / 1e6)


def download(name: str, files: list[str], commit: str | None) -> Path:
    """Returns the folder of the commit, which is the newest unless one is given. Files that are here are kept."""
    try:
        return Path(snapshot_download(name, revision=commit, allow_patterns=files, tqdm_class=_DownloadNotices))
    except Exception as error:  # the hub's client raises errors of many unrelated kinds
        raise SetupError(f"model {name!r} is not a folder, and the hub did not give it: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    """A refusal's first line has only its status, which is 401 for a mistyped name too."""
    if not isinstance(error, HfHubHTTPError) and isinstance(error.__cause__, HfHubHTTPError):
        error = error.__cause__  # The client blames the connection for some refusals, such as a token's 403.
    if not isinstance(error, HfHubHTTPError):
        return str(error).strip().partition("\n")[0]
    said = " ".join(str(error).split())
    if isinstance(error, GatedRepoError):
        return f"{said} Accept the model's terms on its page, and set HF_TOKEN."
    if isinstance(error, RepositoryNotFoundError):
        return f"{said} Check the spelling, or set HF_TOKEN if the model is private."
    return said
