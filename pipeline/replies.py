"""A reply is one line of OpenAI's batch output: a request's id, and its response or error. This is a file of them."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Literal, NamedTuple

from pydantic_core import from_json

from ..configs.errors import RequestError, SetupError, as_request_error
from ..storage.reader import Unreadable
from .responses import Json, error_response, new_id

_REPLY_START = b'{"id": "batch_req_'
_SYNC_INTERVAL_S = 1.0
_TEXT_OR_NONE = {str, type(None)}

# What became of a request. An unverified answer is kept though its media cannot be read. A deferred request waits for
# a server's batch, and a skipped one lies past the limit. An unasked one is a follow-up that earlier answers ruled out.
Fate = Literal["answered", "failed", "kept", "unverified", "deferred", "skipped", "unasked"]


class Outcome(NamedTuple):
    fate: Fate
    reply: Json
    place: int | None = None  # where a journal has this very reply already
    cause: str = ""  # why it is unverified
    line: bytes = b""  # the reply `serialised`, if a node has done that

    @classmethod
    def of(cls, reply: Json) -> "Outcome":
        return cls("failed" if reply["error"] else "answered", reply)


def answered_reply(number: int, custom_id: str | None, response: Json) -> Json:
    return _reply(number, custom_id, 200, response)


def unasked_reply(number: int) -> Json:
    """It is never saved, since it follows from the replies that are."""
    return {"line": number, "error": None, "response": None}


def failed_reply(number: int, custom_id: str | None, cause: BaseException) -> Json:
    fault = as_request_error(cause)
    error = RequestError(f"line {number}: {fault.message}", fault.status, fault.code)
    reply = _reply(number, custom_id, error.status, error_response(error))
    unread = {"media_unread": True} if isinstance(cause, Unreadable) else {}
    return reply | {"error": {"code": error.code, "message": error.message}} | unread


def error_message(reply: Json) -> str:
    """Without the number, for a user who has seen no lines."""
    return str(reply["error"]["message"]).removeprefix(f"line {reply['line']}: ")


def _reply(number: int, custom_id: str | None, status: int, body: Json) -> Json:
    reply_id = new_id()
    response = {"status_code": status, "request_id": f"req_{reply_id}", "body": body}
    fields = {"id": f"batch_req_{reply_id}", "custom_id": custom_id, "response": response}
    return fields | {"error": None, "line": number, "fingerprint": None}


def serialised(reply: Json) -> bytes:
    return json.dumps(reply).encode() + b"\n"


def parsed_line(line: bytes) -> Json:
    reply: Json = from_json(line, cache_strings="keys")
    return reply


class ReplyFile:
    """`read` is for any thread."""

    def __init__(self, file: IO[bytes], name: Path | str) -> None:
        """`file` is unbuffered. If it can be written, `scan` mends what a kill has left at its end."""
        self._file, self.name, self._synced_s = file, name, time.monotonic()

    def scan(self, is_strict: bool = True) -> Iterator[tuple[int, int, Json]]:
        """Each reply with its offset and length. A strict scan refuses a file that holds anything else."""
        offset = self._file.seek(0)
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            for number, raw in enumerate(lines, 1):
                if reply := _parsed(raw):
                    yield offset, len(raw), reply
                    if not raw.endswith(b"\n") and self._file.writable():
                        self.append([b"\n"])
                        return
                elif _is_torn(raw):
                    if self._file.writable():
                        self._file.truncate(offset)
                    return
                elif raw.strip() and is_strict:
                    raise SetupError(f"line {number} of {self.name} is not an output row, so the file is left alone")
                offset += len(raw)

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, offset).removesuffix(b"\n") + b"\n"

    def append(self, lines: Iterable[bytes]) -> int:
        """Returns the offset of the first line."""
        offset = self._file.seek(0, os.SEEK_END)
        for data in lines:
            while data:  # A disk that is filling up takes a part, and refuses the rest.
                data = data[self._file.write(data) :]
        if time.monotonic() - self._synced_s > _SYNC_INTERVAL_S:
            self.sync()
        return offset

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced_s = time.monotonic()


def _is_torn(raw: bytes) -> bool:
    """The start of a reply, perhaps with the zeros that a power cut leaves. A whole one of OpenAI's begins alike."""
    if raw.endswith(b"\n") or not _REPLY_START.startswith(raw.rstrip(b"\0")[: len(_REPLY_START)]):
        return False
    with contextlib.suppress(ValueError):
        from_json(raw)
        return False
    return True


def _parsed(raw: bytes) -> Json | None:
    try:
        reply = parsed_line(raw)
        names = reply["id"], reply["custom_id"], reply["fingerprint"], reply.get("content_fingerprint")
        is_reply = {*map(type, names)} <= _TEXT_OR_NONE and isinstance(reply["response"]["status_code"], int)
        return reply if is_reply else None
    except (ValueError, LookupError, TypeError):
        return None
