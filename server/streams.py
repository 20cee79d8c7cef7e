"""An answer as server-sent events, in the form of a chat completion or of the Responses API."""

import asyncio
import itertools
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import Future
from typing import Protocol

from ..configs.errors import RequestError, SetupError
from ..pipeline.responses import Json, error_response
from ..pipeline.responses_api import message_item, text_part

Texts = tuple[str, ...] | None  # of each answer so far; None once the response is whole


def unavailable(error: SetupError) -> RequestError:
    return RequestError(str(error), 503, "pool_unavailable")


class Form(Protocol):
    def more(self, index: int, text: str) -> Iterator[str]:
        """The events for a further piece of an answer."""

    def texts_of(self, whole: Json) -> Sequence[str]: ...

    def end(self, whole: Json, rests: Sequence[str]) -> Iterator[str]:
        """`rests` are what has not been sent of each answer."""

    def fail(self, error: RequestError) -> Iterator[str]: ...


async def events(form: Form, so_far: Texts, texts: asyncio.Queue[Texts], response: Future[Json]) -> AsyncIterator[str]:
    sent = defaultdict[int, str](str)  # by the answer's index
    while so_far is not None:
        for index, text in enumerate(so_far):
            if text.startswith(sent[index]) and text != sent[index]:  # After a death, a text begins again.
                for event in form.more(index, text[len(sent[index]) :]):
                    yield event
                sent[index] = text
        so_far = await texts.get()
    if response.cancelled():
        return
    try:
        wholes = form.texts_of(whole := response.result())
        if not all(wholes[index].startswith(text) for index, text in sent.items()):
            raise RequestError("a worker died, and its successor wrote another text", 500, "worker_died")
        last = form.end(whole, [text[len(sent[index]) :] for index, text in enumerate(wholes)])
    except (RequestError, SetupError) as error:
        last = form.fail(unavailable(error) if isinstance(error, SetupError) else error)
    for event in last:
        yield event


class ChatForm:
    def __init__(self, head: Json, with_usage: bool) -> None:
        self._head, self._with_usage, self._begun = head | {"object": "chat.completion.chunk"}, with_usage, set[int]()

    def more(self, index: int, text: str) -> Iterator[str]:
        return self._delta({"content": text}, index=index, finish_reason=None)

    def texts_of(self, whole: Json) -> Sequence[str]:
        return [choice["message"]["content"] or "" for choice in whole["choices"]]

    def end(self, whole: Json, rests: Sequence[str]) -> Iterator[str]:
        for details, rest in zip(map(dict, whole["choices"]), rests, strict=True):
            message = details.pop("message")
            if reasoning := message.get("reasoning_content"):
                yield from self._delta({"reasoning_content": reasoning}, index=details["index"], finish_reason=None)
            calls = [call | {"index": at} for at, call in enumerate(message.get("tool_calls", ()))]
            yield from self._delta({"content": rest} | ({"tool_calls": calls} if calls else {}), **details)
        if self._with_usage:
            yield self._event(choices=[], usage=whole["usage"], prefill_pool=whole["prefill_pool"])
        yield "data: [DONE]\n\n"

    def fail(self, error: RequestError) -> Iterator[str]:
        yield f"data: {json.dumps(error_response(error))}\n\n"

    def _delta(self, delta: Json, index: int, **details: object) -> Iterator[str]:
        if index not in self._begun:
            self._begun.add(index)
            opening = {"role": "assistant", "content": ""}
            yield self._event(choices=[{"index": index, "finish_reason": None, "delta": opening}])
        yield self._event(choices=[{"index": index, "delta": delta, **details}])

    def _event(self, **fields: object) -> str:
        return f"data: {json.dumps(self._head | fields)}\n\n"


class ResponsesForm:
    def __init__(self, task_id: str, unfinished: Json) -> None:
        self._unfinished, self._message = unfinished, message_item(task_id, "in_progress")
        self._place = {"item_id": self._message["id"], "output_index": 0, "content_index": 0}
        self._numbers, self._has_begun, self._has_message = itertools.count(), False, False

    def more(self, index: int, text: str) -> Iterator[str]:
        if not self._has_message:
            self._has_message = True
            yield from self._begin()
            yield self._event("output_item.added", output_index=self._place["output_index"], item=self._message)
            yield self._event("content_part.added", **self._place, part=text_part(""))
        if text:
            yield self._event("output_text.delta", **self._place, delta=text, logprobs=[])

    def texts_of(self, whole: Json) -> Sequence[str]:
        return ["".join(item["content"][0]["text"] for item in whole["output"] if item["type"] == "message")]

    def end(self, whole: Json, rests: Sequence[str]) -> Iterator[str]:
        for at, item in enumerate(whole["output"]):
            if item["type"] == "reasoning":
                yield from self._begin()
                yield self._event("output_item.added", output_index=at, item=item)
            elif item["type"] == "message":
                self._place["output_index"] = at
                yield from self.more(0, rests[0])
                yield self._event("output_text.done", **self._place, text=item["content"][0]["text"], logprobs=[])
                yield self._event("content_part.done", **self._place, part=item["content"][0])
            else:
                place = {"item_id": item["id"], "output_index": at}
                yield from self._begin()
                yield self._event(
                    "output_item.added", output_index=at, item=item | {"arguments": "", "status": "in_progress"}
                )
                yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
                yield self._event(
                    "function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"]
                )
            yield self._event("output_item.done", output_index=at, item=item)
        yield self._event(whole["status"], response=whole)

    def fail(self, error: RequestError) -> Iterator[str]:
        failure = {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        yield from self._begin()
        yield self._event("failed", response=self._unfinished | failure)

    def _begin(self) -> Iterator[str]:
        for kind in () if self._has_begun else ("created", "in_progress"):
            yield self._event(kind, response=self._unfinished)
        self._has_begun = True

    def _event(self, kind: str, **fields: object) -> str:
        data = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"
