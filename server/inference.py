"""The routes that answer at once: chat completions and responses, streamed or not, embeddings and encodings."""

import asyncio
import contextlib
import json
import math
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from dataclasses import replace

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Send

from ..configs.errors import RequestError
from ..configs.settings import Settings
from ..engine.tasks import Generate, OnText
from ..pipeline.answering import Pipeline
from ..pipeline.batch_file import parse_object
from ..pipeline.bodies import BODIES, CHAT_URL, RESPONSES_URL, ChatBody
from ..pipeline.responses import Json
from ..pipeline.responses_api import unfinished_response
from ..pipeline.submitting import OnCounts, Prepared
from .job import server_reader
from .streams import ChatForm, Form, ResponsesForm, Texts, events

_MAX_AWAITED_BYTES = 1 << 30  # of the tensors in all responses that are being made


class Inference:
    def __init__(self, pipeline: Pipeline, settings: Settings) -> None:
        self._pipeline, self._reader = pipeline, server_reader(settings, settings.state_dir / "files")
        self._in_flight, self._limit = 0, settings.max_queued_requests
        self._arriving_bytes, self._max_arriving_bytes = 0, self._limit * settings.max_request_bytes
        self._awaited_bytes = 0
        # Each request in the queue has a thread to read its media on, so a slow download holds up no one else.
        self._threads = CapacityLimiter(math.inf)
        self.system_fingerprint = pipeline.system_fingerprint()
        self.router = APIRouter()
        for url in BODIES:
            self.router.add_api_route(url, self._answer, methods=["POST"])

    async def _answer(self, request: Request) -> Response:
        raw = await self._read_body(request)
        self._check_room()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._place_in_queue())
            body, url = parse_object(raw), request.url.path
            is_stream = url in (CHAT_URL, RESPONSES_URL) and body.get("stream") is True and body.pop("stream")
            options = body.pop("stream_options", None) if is_stream else None
            texts: asyncio.Queue[Texts] = asyncio.Queue()
            loop = asyncio.get_running_loop()

            def tell(so_far: Texts) -> None:
                loop.call_soon_threadsafe(texts.put_nowait, so_far)

            counts: Counter[str] = Counter()
            prepared = await to_thread.run_sync(self._pipeline.prepare, url, body, self._reader, limiter=self._threads)
            stack.enter_context(self._room_for_response(self._pipeline.checked_response_bytes(prepared)))
            chat = prepared.body if isinstance(prepared.body, ChatBody) else None
            echo = chat.echo if chat else None
            thinks = isinstance(goal := prepared.tasks[0].goal, Generate) and goal.thinking_end is not None
            streams_text = is_stream and not (thinks or (chat and chat.calling))  # Those come whole, in their order.
            task_id, response = await to_thread.run_sync(
                self._start, prepared, tell if streams_text else None, counts.update, limiter=self._threads
            )
            del prepared, chat  # A slow stream must not keep its media alive.
            response.add_done_callback(lambda _: tell(None))
            watcher = asyncio.ensure_future(request.receive())  # with the body read, only a disconnect can come
            watcher.add_done_callback(lambda _: response.cancel())
            stack.callback(watcher.cancel)
            first = await texts.get()
            if response.cancelled():
                return Response(status_code=499)
            if first is None:
                response.result()  # an error before the first word keeps its status
            if not is_stream:
                whole = {"system_fingerprint": self.system_fingerprint} | response.result()
                return JSONResponse(whole, headers={"Prefill-Pool-Counts": json.dumps(counts)})
            form = self._form(task_id, echo, isinstance(options, dict) and options.get("include_usage") is True)
            return _Stream(events(form, first, texts, response), cleanup=stack.pop_all())

    def _form(self, task_id: str, echo: Json | None, with_usage: bool) -> Form:
        created, model = int(time.time()), {"model": self._pipeline.model_name}
        if echo is None:
            return ChatForm({"id": f"chatcmpl-{task_id}", "created": created} | model, with_usage)
        return ResponsesForm(task_id, unfinished_response(task_id, created, echo) | model)

    async def _read_body(self, request: Request) -> bytes:
        """A body that is still arriving takes no place in the queue, but counts for its bytes."""
        self._check_room()
        body = bytearray()
        try:
            async for piece in request.stream():
                body += piece
                self._arriving_bytes += len(piece)
                if self._arriving_bytes > self._max_arriving_bytes:
                    raise RequestError("too many large requests are arriving at once", 429, "queue_full")
            return bytes(body)
        finally:
            self._arriving_bytes -= len(body)

    def _check_room(self) -> None:
        if self._in_flight >= self._limit:
            raise RequestError(f"{self._limit} requests are in progress, which is the limit", 429, "queue_full")

    def _start(self, prepared: Prepared, on_text: OnText | None, on_counts: OnCounts) -> tuple[str, Future[Json]]:
        tasks = [replace(task, urgent=True, streams=bool(on_text)) for task in prepared.tasks]
        if isinstance(goal := tasks[0].goal, Generate) and goal.seed is None:  # a rerun must go on with the same text
            tasks[0] = replace(tasks[0], goal=replace(goal, seed=secrets.randbits(63)))
        return tasks[0].id, self._pipeline.submit(replace(prepared, tasks=tuple(tasks)), on_text, on_counts)

    @contextlib.contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        self._in_flight += 1
        try:
            yield
        except RequestError:
            self._pipeline.count(Counter({"requests.failed": 1}))
            raise
        finally:
            self._in_flight -= 1

    @contextlib.contextmanager
    def _room_for_response(self, size_bytes: int) -> Iterator[None]:
        if self._awaited_bytes + size_bytes > _MAX_AWAITED_BYTES:
            raise RequestError("too many large responses are being made at once", 429, "queue_full")
        self._awaited_bytes += size_bytes
        try:
            yield
        finally:
            self._awaited_bytes -= size_bytes


class _Stream(StreamingResponse):
    """Cleans up however the stream ends, even if it never began."""

    def __init__(self, events: AsyncIterator[str], cleanup: contextlib.ExitStack) -> None:
        super().__init__(events, media_type="text/event-stream")
        self._cleanup = cleanup

    async def stream_response(self, send: Send) -> None:
        with self._cleanup:
            await super().stream_response(send)
