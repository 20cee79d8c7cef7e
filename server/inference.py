"""The routes that answer at once: chat completions, streamed or not, embeddings and encodings."""

import asyncio
import contextlib
import json
import math
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from dataclasses import replace

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Send

from ..configs.errors import RequestError, SetupError
from ..configs.settings import Settings
from ..engine.tasks import Generate, OnText
from ..pipeline.answering import Pipeline
from ..pipeline.batch_file import parse_object
from ..pipeline.bodies import BODIES, CHAT_URL
from ..pipeline.responses import Json, error_response
from ..pipeline.submitting import OnCounts, Prepared
from .job import server_reader

Texts = tuple[str, ...] | None  # of each answer so far; None once the response is whole

_MAX_AWAITED_BYTES = 1 << 30  # of the tensors in all responses that are being made


def unavailable(error: SetupError) -> RequestError:
    return RequestError(str(error), 503, "pool_unavailable")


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
            is_stream = url == CHAT_URL and body.get("stream") is True and body.pop("stream")
            options = body.pop("stream_options", None) if is_stream else None
            texts: asyncio.Queue[Texts] = asyncio.Queue()
            loop = asyncio.get_running_loop()

            def tell(so_far: Texts) -> None:
                loop.call_soon_threadsafe(texts.put_nowait, so_far)

            counts: Counter[str] = Counter()
            prepared = await to_thread.run_sync(self._pipeline.prepare, url, body, self._reader, limiter=self._threads)
            stack.enter_context(self._room_for_response(self._pipeline.checked_response_bytes(prepared)))
            task_id, response = await to_thread.run_sync(
                self._start, prepared, tell if is_stream else None, counts.update, limiter=self._threads
            )
            del prepared  # A slow stream must not keep its media alive.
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
            with_usage = isinstance(options, dict) and options.get("include_usage") is True
            head = {"id": f"chatcmpl-{task_id}", "created": int(time.time()), "model": self._pipeline.model_name}
            events = _events(head, first, texts, response, with_usage)
            return _Stream(events, cleanup=stack.pop_all())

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


async def _events(
    head: Json, so_far: Texts, texts: asyncio.Queue[Texts], response: Future[Json], with_usage: bool
) -> AsyncIterator[str]:
    sent: defaultdict[int, str] = defaultdict(str)  # by the answer's index

    def event(**fields: object) -> str:
        return f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | fields)}\n\n"

    def deltas(index: int, text: str, **details: object) -> Iterator[str]:
        choice = {"index": index, "finish_reason": None}
        if index not in sent:
            yield event(choices=[choice | {"delta": {"role": "assistant", "content": ""}}])
        if text.startswith(sent[index]) and (details or text != sent[index]):  # After a death, a text begins again.
            yield event(choices=[choice | {"delta": {"content": text[len(sent[index]) :]}, **details}])
            sent[index] = text

    while so_far is not None:
        for index, text in enumerate(so_far):
            for delta in deltas(index, text):
                yield delta
        so_far = await texts.get()
    if response.cancelled():
        return
    try:
        whole = response.result()
        if not all(whole["choices"][index]["message"]["content"].startswith(text) for index, text in sent.items()):
            raise RequestError("a worker died, and its successor wrote another text", 500, "worker_died")
    except (RequestError, SetupError) as error:
        failure = unavailable(error) if isinstance(error, SetupError) else error
        yield f"data: {json.dumps(error_response(failure))}\n\n"
        return
    for details in map(dict, whole["choices"]):
        for delta in deltas(details.pop("index"), details.pop("message")["content"], **details):
            yield delta
    if with_usage:
        yield event(choices=[], usage=whole["usage"], prefill_pool=whole["prefill_pool"])
    yield "data: [DONE]\n\n"
