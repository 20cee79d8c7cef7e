"""Listens for connections, and sees to it that those who say nothing keep nobody else out.

Its gate turns away requests without the key, from other sites' pages, past the limit, or too large or too slow.
"""

import asyncio
import logging
import re
import resource
import secrets
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any, cast
from urllib.parse import urlsplit

import uvicorn
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..cache.redis_link import is_loopback
from ..configs.errors import RequestError, SetupError
from ..configs.settings import Settings
from ..pipeline.responses import error_response

_HEADER_TIMEOUT_S = 10.0
_SEND_TIMEOUT_MS = 120_000  # for a client that has stopped reading its response
_WANTED_FILES = 16_384
_ACCEPTED_AT_ONCE = 16  # These take their files before any connection can be closed to make room for them.
_OPEN_PATHS = re.compile(r"/|/health|/page/[\w.]+")  # they tell nothing
_SLOWEST_BYTES_A_SECOND = 1024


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
    """Stops once it has failed for good, so that whatever started it can start it anew."""

    def __init__(self, app: ASGIApp, failure: Callable[[], object], max_connections: int) -> None:
        protocol = cast(type[asyncio.Protocol], partial(_Connection, {}, max_connections))
        options: dict[str, Any] = {"http": protocol, "ws": "none", "loop": "asyncio", "backlog": _ACCEPTED_AT_ONCE}
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5, **options))
        self._failure = failure
        logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():  # asyncio takes `backlog` for the kernel's queue too, which must be long.
            listener.listen(socket.SOMAXCONN)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._failure() is not None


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


def refusal(error: RequestError) -> JSONResponse:
    headers = {408: {"Connection": "close"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(error_response(error), error.status, headers)


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings, max_requests: int) -> None:
        self._app, self._settings = app, settings
        self._max_requests, self._requests = max_requests, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        limit = self._settings.max_upload_bytes if scope["path"] == "/v1/files" else self._settings.max_request_bytes
        if error := self._check_caller(scope["path"], headers):
            await refusal(error)(scope, receive, send)
        elif int(headers.get("content-length", 0)) > limit:
            await refusal(RequestError(_too_large(limit), 413, "too_large"))(scope, receive, send)
        elif self._requests >= self._max_requests and scope["path"] != "/health":
            message = f"{self._max_requests} requests are open, which is the limit"
            await refusal(RequestError(message, 429, "queue_full"))(scope, receive, send)
        else:
            self._requests += 1
            try:
                await self._app(scope, _Body(receive, limit, self._settings.body_timeout_s).receive, send)
            finally:
                self._requests -= 1

    def _check_caller(self, path: str, headers: Headers) -> RequestError | None:
        if key := self._settings.api_key:
            given = headers.get("authorization", "").partition(" ")[2].encode("latin-1")
            if _OPEN_PATHS.fullmatch(path) or secrets.compare_digest(given, key.get_secret_value().encode()):
                return None
            return RequestError("send the API key as `Authorization: Bearer KEY`", 401, "invalid_api_key")
        # Any page in a browser on this machine can reach loopback, under its own name too.
        host = headers.get("host", "")
        if is_loopback(urlsplit(f"//{host}").hostname) and headers.get("origin", f"//{host}").endswith(f"//{host}"):
            return None
        return RequestError("without an API key, only this machine's own programs are served", 403, "forbidden")


class _Body:
    """Its sender may keep us waiting for `timeout_s`, and earns that time back by sending. So a trickle ends too."""

    def __init__(self, receive: Receive, max_bytes: int, timeout_s: float) -> None:
        self._receive, self._max_bytes, self._timeout_s = receive, max_bytes, timeout_s
        self._received_bytes, self._patience_s, self._is_whole = 0, timeout_s, False

    async def receive(self) -> Message:
        """Raises `HTTPException`, since FastAPI hides any other error that it meets in a body."""
        if self._is_whole:  # Only a disconnect can still come.
            return await self._receive()
        began_s = time.monotonic()
        try:
            async with asyncio.timeout(self._patience_s):
                message = await self._receive()
        except TimeoutError:
            cause = f"the body came too slowly, or stopped for {self._timeout_s:g} s (the setting body_timeout_s)"
            raise HTTPException(408, cause) from None
        size = len(message.get("body", b""))
        earned_s = size / _SLOWEST_BYTES_A_SECOND - (time.monotonic() - began_s)
        self._patience_s = min(self._patience_s + earned_s, self._timeout_s)
        self._received_bytes += size
        self._is_whole = not message.get("more_body")
        if self._received_bytes > self._max_bytes:
            raise HTTPException(413, _too_large(self._max_bytes))
        return message


def _too_large(max_bytes: int) -> str:
    return f"the body is larger than the limit of {max_bytes:d} bytes"
