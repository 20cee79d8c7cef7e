"""OpenAI's Responses API as another spelling of a chat completion. Nothing is stored, so a request stands alone."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, JsonValue, model_validator

from .records import Record

Json = dict[str, Any]

_STORED = ("previous_response_id", "conversation", "prompt", "background")
_RENAMED = {"max_output_tokens": "max_tokens"}
_ECHOED: Json = {"instructions": None, "max_output_tokens": None, "metadata": None, "temperature": 0, "top_p": 1}
_ECHOED |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "text": {"format": {"type": "text"}}}
_NOT_STORED = "this server stores no conversations: send all earlier turns in input"


class _TextOptions(Record):
    neutral: ClassVar = {"verbosity": ("medium",)}

    format: Json = {"type": "text"}  # noqa: RUF012 (pydantic copies it)


class _Reasoning(Record):
    harmless = frozenset({"summary"})  # All of the reasoning comes back, in place of one.

    effort: str = "none"


class ResponsesRequest(Record):
    """What it has in common with a chat is passed on as it is, and checked there."""

    model_config = Record.model_config | {"extra": "allow"}
    neutral: ClassVar = {
        "background": (False,),
        "truncation": ("disabled",),
        "include": ([], ["reasoning.encrypted_content"]),  # Reasoning comes in plain text.
    }

    input: Annotated[str, Field(min_length=1)] | Annotated[list[Json], Field(min_length=1, max_length=4096)]
    instructions: str | None = None
    text: _TextOptions = _TextOptions()
    reasoning: _Reasoning = _Reasoning()
    tools: list[Json] = []  # noqa: RUF012
    tool_choice: Literal["none", "auto", "required"] | dict[str, JsonValue] = "auto"

    @model_validator(mode="after")
    def _refuse_what_it_cannot_give(self) -> "ResponsesRequest":
        given = self.model_extra or {}
        if stored := next((name for name in _STORED if name in given), None):
            raise ValueError(f"{stored}: {_NOT_STORED}")
        if of_chats := given.keys() & {"messages", "n", "logprobs", "response_format"}:
            raise ValueError(f"{min(of_chats)} is a field of /v1/chat/completions, and not of /v1/responses")
        return self

    def as_chat(self) -> Json:
        """Raises ValueError for an item that a chat cannot hold."""
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        body = {_RENAMED.get(name, name): value for name, value in (self.model_extra or {}).items()}
        form, choice = self.text.format, self.tool_choice
        return body | {
            "messages": [*system, *_messages(items)],
            "reasoning_effort": self.reasoning.effort,
            "response_format": _nested(form) if form.get("type") == "json_schema" else form,
            "tools": list(map(_nested, self.tools)),
            "tool_choice": choice if isinstance(choice, str) else _nested(choice),
        }


def echo_of(request: Json) -> Json:
    """The fields that a response repeats."""
    return {name: default if request.get(name) is None else request[name] for name, default in _ECHOED.items()}


def unfinished_response(task_id: str, created: int, echo: Json) -> Json:
    own = {"id": f"resp_{task_id}", "object": "response", "created_at": created, "status": "in_progress", "output": []}
    return own | {"error": None, "incomplete_details": None, "store": False, "usage": None} | echo


def message_item(task_id: str, status: str, *texts: str) -> Json:
    content = [text_part(text) for text in texts]
    return {"type": "message", "id": f"msg_{task_id}", "status": status, "role": "assistant", "content": content}


def text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def response_of(chat: Json, task_id: str, echo: Json) -> Json:
    [choice], usage = chat["choices"], chat["usage"]
    is_whole, text = choice["finish_reason"] in ("stop", "tool_calls"), choice["message"]["content"]
    status = "completed" if is_whole else "incomplete"
    calls = [
        {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"], "status": status, **call["function"]}
        for call in choice["message"].get("tool_calls", ())
    ]
    thoughts = [
        {"type": "reasoning_text", "text": it} for it in filter(None, [choice["message"].get("reasoning_content")])
    ]
    reasoning = [{"type": "reasoning", "id": f"rs_{task_id}", "summary": [], "content": thoughts}] * len(thoughts)
    return unfinished_response(task_id, chat["created"], echo) | {
        "status": status,
        "incomplete_details": None if is_whole else {"reason": "max_output_tokens"},
        "output": reasoning + ([] if text is None else [message_item(task_id, status, text)]) + calls,
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"],
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {
                "reasoning_tokens": usage.get("completion_tokens_details", {}).get("reasoning_tokens", 0)
            },
            "total_tokens": usage["total_tokens"],
        },
        "prefill_pool": chat["prefill_pool"],
    }


def _nested(flat: Json) -> Json:
    """A chat has the fields beside `type` in an object of that type's name."""
    return {"type": flat.get("type"), str(flat.get("type")): _without(flat, "type")}


def _messages(items: list[Json]) -> Iterator[Json]:
    """An item of reasoning belongs to the reply that follows it."""
    thoughts: Json = {}
    for item in items:
        if item.get("type") == "reasoning":
            parts = content if isinstance(content := item.get("content"), list) else []
            thoughts = {"reasoning_content": "".join(str(it.get("text", "")) for it in parts if isinstance(it, dict))}
        else:
            yield _message(item) | thoughts
            thoughts = {}


def _message(item: Json) -> Json:
    fields = _without(item, "type", "id", "status", "call_id", "phase")
    match item.get("type") or "message":
        case "message":
            return fields | {"content": _parts(item.get("content"))}
        case "function_call":
            return {"role": "assistant", "tool_calls": [{"function": fields}]}
        case "function_call_output":
            return _without(fields, "output") | {"role": "tool", "content": _parts(item.get("output"))}
        case "item_reference":
            raise ValueError(f"input: item_reference: {_NOT_STORED}")
        case kind:
            raise ValueError(f"input: an item of type {str(kind)[:100]!r} is not supported")


def _parts(content: object) -> object:
    return [_part(it) if isinstance(it, dict) else it for it in content] if isinstance(content, list) else content


def _part(part: Json) -> Json:
    fields = _without(part, "type")
    match part.get("type"):
        case "input_text" | "output_text":
            return {"type": "text"} | _without(fields, "annotations", "logprobs", "parsed")
        case "input_image":
            url = fields.pop("image_url", None) or fields.pop("file_id", None)
            return {"type": "image_url", "image_url": _source(url, fields)} | fields
        case "input_file":
            if "file_url" not in fields:
                return {"type": "file", "file": fields}
            return {"type": "file", "file_url": _source(fields.pop("file_url"), fields)} | _without(fields, "filename")
    return part


def _source(url: object, fields: Json) -> Json:
    """Takes the detail out of the part's `fields`. `submit` writes the URL of an upload as an object."""
    source, detail = url if isinstance(url, dict) else {"url": url}, fields.pop("detail", "auto")
    return source if detail == "auto" else source | {"detail": detail}


def _without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names and value is not None}
