"""How a job gets its backend. A command starts one only once the job has ruled out its user's mistakes."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from pydantic import ByteSize

from ..configs.errors import SetupError
from ..configs.files import private_folder, user_cache_folder
from ..configs.settings import Settings, load_settings
from ..pipeline.backends.protocol import Backend
from ..pipeline.backends.remote import Remote
from ..pipeline.backends.server import ServerBackend

_DEFAULT_CACHE_BYTES = ByteSize(10 * 10**9)

IsSmall = Callable[[Collection[str]], bool]  # of a job, given the kinds of media that the model takes
Tune = Callable[[Settings], Settings]  # fills in a job's own defaults


class OpenBackend:
    """Gives each job a backend of its own, on workers or a server that are there already."""

    def __init__(self, settings: Settings, new_backend: Callable[[], Backend]) -> None:
        self.settings, self._new_backend = settings, new_backend

    def __call__(self, is_small: IsSmall | None = None, tune: Tune | None = None) -> Backend:
        """Both are for a pool that starts for this job alone."""
        return self._new_backend()

    def embedder(self, is_small: bool) -> Backend:
        """For a job that needs only the embedding model."""
        return self().embedder


class _StartPool(OpenBackend):
    """Its pools last as long as the stack. They are imported late, since a server's client has no use for OpenVINO."""

    def __init__(self, settings: Settings, stack: contextlib.ExitStack) -> None:
        self.settings, self._stack = settings, stack

    def __call__(self, is_small: IsSmall | None = None, tune: Tune | None = None) -> Backend:
        from ..pipeline.backends.pool import Session

        return Session.start(tune(self.settings) if tune else self.settings, self._stack, is_small).backend()

    def embedder(self, is_small: bool) -> Backend:
        from ..pipeline.backends.pool import start_embedder

        return start_embedder(with_user_cache(self.settings), self._stack, is_small)


@contextlib.contextmanager
def backend_for(
    flags: Mapping[str, Any], server: str | None = None, api_key: str | None = None
) -> Iterator[OpenBackend]:
    """A pool with these settings, which lasts until the block ends, or else the server."""
    with contextlib.ExitStack() as stack:
        if server:
            yield server_backends(stack.enter_context(contextlib.closing(Remote(server, api_key))), flags)
        else:
            yield _StartPool(load_settings(**flags), stack)


def server_backends(remote: Remote, flags: Mapping[str, Any]) -> OpenBackend:
    if given := [name for name, value in flags.items() if value is not None and name not in ("model", "detail")]:
        raise SetupError(f"--{given[0].replace('_', '-')} does not go with --server: the server has its own")
    settings = load_settings(detail=flags.get("detail"))
    detail = settings.detail if flags.get("detail") else None
    return OpenBackend(settings, lambda: ServerBackend(remote, flags.get("model"), detail))


def with_user_cache(settings: Settings) -> Settings:
    """The commands that ask about sources keep embeddings on disk, unless they are given another folder."""
    if settings.cache_dir:
        return settings
    with contextlib.suppress(OSError):  # The cache says what is wrong with its folder when it opens.
        private_folder(user_cache_folder())
    cap = settings.disk_cache_bytes if "disk_cache_bytes" in settings.model_fields_set else _DEFAULT_CACHE_BYTES
    return settings.model_copy(update={"cache_dir": user_cache_folder(), "disk_cache_bytes": cap})
