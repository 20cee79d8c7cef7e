"""A batch file in OpenAI's format, read line by line."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from pydantic_core import from_json

from ..configs.errors import RequestError

MAX_LINE_BYTES = 128 << 20
_MAX_VALUES = 2_000_000
_FIELDS = {"custom_id", "method", "url", "body"}


@dataclass(frozen=True)
class Line:
    """`fault` is set where the line cannot run."""

    custom_id: str | None = None
    url: str = ""
    body: object = None
    fault: RequestError | None = None


def raw_lines(file: BinaryIO) -> Iterator[tuple[int, int, bytes]]:
    """Each line that is not blank, with its number and offset. Of one past the limit, only a start that shows it."""
    offset = number = 0
    while raw := file.readline(MAX_LINE_BYTES + 1):
        number, length, rest = number + 1, len(raw), raw
        while rest and not rest.endswith(b"\n"):
            rest = file.readline(1 << 20)
            length += len(rest)
        if raw.strip(b"\xef\xbb\xbf \t\r\n"):
            yield number, offset, raw
        offset += length


def parse_object(raw: bytes) -> dict[str, Any]:
    """Of a line, or of a body sent over HTTP."""
    if len(raw) > _MAX_VALUES and sum(map(raw.count, b",[{")) > _MAX_VALUES:  # each would become a Python object
        raise RequestError(f"more than the limit of {_MAX_VALUES:,} commas and opening brackets", 413, "too_large")
    try:
        record = from_json(raw.decode("utf-8-sig"), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        cause = str(error).replace("at line 1 column", "at column")
        raise RequestError(f"not one whole JSON object in UTF-8: {cause}", code="invalid_json") from None
    if not isinstance(record, dict):
        raise RequestError("not a JSON object: each request is one, by itself", code="invalid_json")
    return record


def parse_line(raw: bytes) -> Line:
    if len(raw) > MAX_LINE_BYTES:
        message = f"the line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB"
        return Line(fault=RequestError(message, 413, "too_large"))
    try:
        record = parse_object(raw)
    except RequestError as error:
        return Line(fault=RequestError(*error.args))  # without the traceback, which holds the line
    custom_id = record.get("custom_id")
    if not isinstance(custom_id, str) or not custom_id:
        return Line(fault=RequestError("custom_id is missing, empty or not a string"))
    if fault := _envelope_fault(record):
        return Line(custom_id, fault=RequestError(fault))
    return Line(custom_id, record["url"], record["body"])


def _envelope_fault(record: dict[str, object]) -> str | None:
    if unknown := sorted(record.keys() - _FIELDS):
        return f"{unknown[0][:100]}: unknown field; a line has custom_id, method, url and body"
    if str(record.get("method", "POST")).upper() != "POST":
        return "method should be POST"
    if not isinstance(record.get("url"), str):
        return "url is missing or not a string"
    return None if "body" in record else "body is missing"
