"""Turns away requests without the key, from other sites' pages, past the limit, or too large or too slow."""

import asyncio
import re
import secrets
import time
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..cache.redis_link import is_loopback
from ..configs.errors import RequestError
from ..configs.settings import Settings
from ..pipeline.responses import error_response

_OPEN_PATHS = re.compile(r"/|/health|/page/[\w.]+")  # they tell nothing
_SLOWEST_BYTES_A_SECOND = 1024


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
