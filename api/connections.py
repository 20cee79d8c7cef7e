"""The two things that a `Pool` can stand for."""

import contextlib
from pathlib import Path
from typing import Any

from ..configs.errors import RequestError, SetupError
from ..configs.settings import load_settings
from ..jobs.backends import OpenBackend, server_backends
from ..pipeline.backends.remote import Remote
from ..pipeline.requests import Request
from ..pipeline.responses import Json
from ..storage.reader import ALLOW_ALL, MediaReader


class OwnWorkers:
    """Workers that this program has started, or a named pool that it has joined."""

    def __init__(self, flags: dict[str, Any], stack: contextlib.ExitStack) -> None:
        from ..pipeline.backends.pool import PoolBackend  # A client of a server has no use for OpenVINO.
        from ..pipeline.backends.session import Session

        session = self.session = Session.start(load_settings(**flags), stack)
        self.open_backend: OpenBackend = lambda is_small=None, tune=None: PoolBackend(session)

    def answer(self, route: str, body: Json) -> Json:
        pipeline = self.session.pipeline
        try:
            return pipeline.submit(pipeline.prepare(route, body, MediaReader(ALLOW_ALL, Path.cwd()))).result()
        except RequestError:
            pipeline.count_failure()
            raise

    def stats(self) -> Json:
        return self.session.client.snapshot().document()

    def restart(self) -> None:
        self.session.client.restart_workers()

    def scale(self, workers: int) -> None:
        self.session.client.scale(workers, wait=True)


class ServerConnection:
    def __init__(self, url: str, flags: dict[str, Any], stack: contextlib.ExitStack) -> None:
        self._remote = stack.enter_context(contextlib.closing(Remote(url, flags.pop("api_key", None))))
        self.open_backend = server_backends(self._remote, flags)
        self._backend = self.open_backend()  # This finds out at once whether the server is there.

    def answer(self, route: str, body: Json) -> Json:
        request = Request(1, None, route, body)
        response = self._backend.prepare(request, request.reader).send({})
        assert response
        return response.result()

    def stats(self) -> Json:
        return dict(self._remote.call("GET", "/stats"))

    def restart(self) -> None:
        raise SetupError("a server's workers are not restarted from outside: restart the server")

    def scale(self, workers: int) -> None:
        self._remote.call("POST", "/scale", json={"workers": workers})
