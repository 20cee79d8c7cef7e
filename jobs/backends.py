"""How a job gets its backend. A command starts one only once the job has ruled out its user's mistakes."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import ByteSize

from ..configs.errors import SetupError
from ..configs.files import private_folder, user_cache_folder
from ..configs.settings import Settings, load_settings
from ..pipeline.backends.protocol import Backend
from ..pipeline.backends.remote import Remote
from ..pipeline.backends.server import ServerBackend
from ..storage.access import Access
from ..storage.reader import ALLOW_ALL, is_local

if TYPE_CHECKING:
    from ..pipeline.backends.pool import Session

_DEFAULT_CACHE_BYTES = ByteSize(10 * 10**9)

T = TypeVar("T")
IsSmall = Callable[[Collection[str]], bool]  # of a job, given the kinds of media that the model takes
Tune = Callable[[Settings], Settings]  # fills in a job's own defaults


class OpenBackend:
    """Gives each job a backend of its own, on workers or a server that are there already."""

    policy = ALLOW_ALL  # over what its jobs may read
    shares_state = False  # whether they keep their hidden folders beside their outputs in buckets

    def __init__(self, settings: Settings, new_backend: Callable[[], Backend]) -> None:
        self.settings, self._new_backend = settings, new_backend

    def __call__(self, is_small: IsSmall | None = None, tune: Tune | None = None) -> Backend:
        """Both are for a pool that starts for this job alone."""
        return self._new_backend()

    def embedder(self, is_small: bool) -> Backend:
        """For a job that needs only the embedding model."""
        return self().embedder

    def access(self, open_backend: Callable[[], Backend]) -> Access:
        """For listing a job's sources. The backend is opened early only if there is something for nodes to read."""
        lock, nodes = threading.Lock(), cache(lambda: open_backend().nodes)

        def delegate(url: str, read: Callable[[], T], /) -> T | None:
            if not self._has_nodes or is_local(url):
                return None
            with lock:
                found = nodes()
            return found.delegate(url, read) if found else None

        return Access(self.policy, delegate)

    @property
    def _has_nodes(self) -> bool:
        return self.settings.read_on_nodes is not False


class _StartPool(OpenBackend):
    """Its pools last as long as the stack. They are imported late, since a server's client has no use for OpenVINO."""

    def __init__(self, settings: Settings, stack: contextlib.ExitStack) -> None:
        self.settings, self._stack = settings, stack
        self._session: Session | None = None
        self._embedder: Backend | None = None

    def __call__(self, is_small: IsSmall | None = None, tune: Tune | None = None) -> Backend:
        from ..pipeline.backends.pool import Session

        settings = tune(self.settings) if tune else self.settings
        self._session = self._session or Session.start(settings, self._stack, is_small)
        return self._session.backend()

    def embedder(self, is_small: bool) -> Backend:
        from ..pipeline.backends.pool import start_embedder

        self._embedder = self._embedder or start_embedder(with_user_cache(self.settings), self._stack, is_small)
        return self._embedder

    @property
    def _has_nodes(self) -> bool:
        """A pool on this machine alone does not start before the job's size and its user's mistakes are known."""
        is_on_cluster = bool(self.settings.pool) or not self.settings.is_on_this_machine
        return is_on_cluster if self.settings.read_on_nodes is None else self.settings.read_on_nodes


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


def check_server_flags(flags: Mapping[str, Any]) -> None:
    if given := [name for name, value in flags.items() if value is not None and name not in ("model", "detail")]:
        raise SetupError(f"--{given[0].replace('_', '-')} does not go with --server: the server has its own")


def server_backends(remote: Remote, flags: Mapping[str, Any]) -> OpenBackend:
    check_server_flags(flags)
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
