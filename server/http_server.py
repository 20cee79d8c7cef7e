"""Listens for connections, and sees to it that those who say nothing keep nobody else out."""

import asyncio
import logging
import resource
import socket
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..configs.errors import SetupError
from ..configs.settings import Settings
from ..workers.protocol import PoolClient

_HEADER_TIMEOUT_S = 10.0
_SEND_TIMEOUT_MS = 120_000  # for a client that has stopped reading its response
_WANTED_FILES = 16_384
_ACCEPTED_AT_ONCE = 16  # These take their files before any connection can be closed to make room for them.


def bind(settings: Settings) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SEND_TIMEOUT_MS)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise SetupError(f"cannot listen on {settings.host}:{settings.port}: {error.strerror}") from None
    return listener


def connection_limit() -> int:
    """Half of the files that this process may open, once it has raised that limit. Its work needs the other half."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = min(hard, _WANTED_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, files), hard))
    return files // 2


class HttpServer(uvicorn.Server):
    """Stops once its pool can never work again, so that whatever started it can start it anew."""

    def __init__(self, app: ASGIApp, pool: PoolClient, max_connections: int) -> None:
        protocol = cast(type[asyncio.Protocol], partial(_Connection, {}, max_connections))
        options: dict[str, Any] = {"http": protocol, "ws": "none", "loop": "asyncio", "backlog": _ACCEPTED_AT_ONCE}
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5, **options))
        self._pool = pool
        logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():  # asyncio takes `backlog` for the kernel's queue too, which must be long.
            listener.listen(socket.SOMAXCONN)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._pool.failure is not None


class _Connection(H11Protocol):
    """uvicorn itself waits for a request's headers without end, and accepts connections until no file is left."""

    def __init__(self, deadlines: dict["_Connection", asyncio.TimerHandle], max_connections: int, **options: Any):
        super().__init__(**options)
        self._deadlines = deadlines  # for the next headers of each of the server's connections, the earliest first
        self._max_connections = max_connections

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()
        if len(self.connections) > self._max_connections:
            # One that is still sending a response would not give its file back. The search ends at this one at last.
            idle = (other for other in self._deadlines if not other.transport.get_write_buffer_size())
            next(other for other in idle if other._is_between_requests())._close_if_idle()

    def on_response_complete(self) -> None:
        if not self.transport.is_closing():
            self._await_headers()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget_deadline()
        super().connection_lost(exc)

    def _is_between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _await_headers(self) -> None:
        self._forget_deadline()
        self._deadlines[self] = self.loop.call_later(_HEADER_TIMEOUT_S, self._close_if_idle)

    def _forget_deadline(self) -> None:
        if deadline := self._deadlines.pop(self, None):
            deadline.cancel()

    def _close_if_idle(self) -> None:
        self._forget_deadline()
        if self._is_between_requests():
            self.transport.close()


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """As it stops, uvicorn says how many requests it cuts off, and would then print a stack for each."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
