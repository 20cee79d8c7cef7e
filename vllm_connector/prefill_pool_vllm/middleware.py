"""The class that vLLM's server puts before all its routes."""

import asyncio
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .bodies import Rewriter
from .served import Served


class PrefillPoolMiddleware:
    """It reads a body only once the route does, so a request without vLLM's API key costs nothing."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._rewriter: Rewriter | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_read = scope["type"] != "http"

        async def receive_rewritten() -> Message:
            nonlocal is_read
            if is_read:
                return await receive()
            data, is_read = await Request(scope, receive).body(), True
            body = await asyncio.to_thread(self._rewritten, scope["app"].state, scope["path"], data)
            return {"type": "http.request", "body": body}

        await self._app(scope, receive_rewritten, send)

    def _rewritten(self, state: Any, path: str, data: bytes) -> bytes:
        if not self._rewriter:  # vLLM gives its configuration to the app only after it has added the middleware
            served = Served(state.vllm_config)
            self._rewriter = Rewriter(served.tiling, served.secret, state.args.enable_mm_embeds)
        return self._rewriter.rewritten(path, data)
