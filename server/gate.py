"""Turns away requests without the key, from other sites' pages, or past the size limit, before they are read."""

import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..cache.redis_link import is_loopback
from ..configs.errors import RequestError
from ..configs.settings import Settings
from ..pipeline.responses import error_response

_OPEN_PATHS = ("/", "/health")  # they tell nothing


def refusal(error: RequestError) -> JSONResponse:
    return JSONResponse(error_response(error), error.status, {"Retry-After": "1"} if error.status == 429 else None)


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, received_bytes = Headers(scope=scope), 0
        limit = self._settings.max_upload_bytes if scope["path"] == "/v1/files" else self._settings.max_request_bytes
        too_large = RequestError(f"the body is larger than the limit of {limit:d} bytes", 413, "too_large")

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > limit:
                raise HTTPException(too_large.status, too_large.message)
            return message

        if error := self._check_caller(scope["path"], headers):
            await refusal(error)(scope, receive, send)
        elif int(headers.get("content-length", 0)) > limit:
            await refusal(too_large)(scope, receive, send)
        else:
            await self._app(scope, receive_within_limit, send)

    def _check_caller(self, path: str, headers: Headers) -> RequestError | None:
        if key := self._settings.api_key:
            given = headers.get("authorization", "").partition(" ")[2].encode("latin-1")
            if path in _OPEN_PATHS or secrets.compare_digest(given, key.get_secret_value().encode()):
                return None
            return RequestError("send the API key as `Authorization: Bearer KEY`", 401, "invalid_api_key")
        # Any page in a browser on this machine can reach loopback, under its own name too.
        host = headers.get("host", "")
        if is_loopback(urlsplit(f"//{host}").hostname) and headers.get("origin", f"//{host}").endswith(f"//{host}"):
            return None
        return RequestError("without an API key, only this machine's own programs are served", 403, "forbidden")
