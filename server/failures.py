"""Why a batch's lines failed, in a few groups."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..pipeline.responses import Json

_MAX_READ_BYTES = 32 << 20
_MAX_REASONS = 10
_MAX_MESSAGE_CHARACTERS = 500
_MAX_LINES_NAMED = 5
_LINE_FIELD = re.compile(rb', "line": (\d+), "fingerprint": ')  # Within a JSON string, the quotes would be escaped.
_LINE_PREFIX = re.compile(r"line \d+: ")
# What differs between two lines that failed for one reason: a quotation, a file's name, a URL, or a number.
_PARTICULARS = re.compile(
    r"""(?<!\w)'[^']*'|"[^"]*"|(?<=cannot read ).*?(?=: )|\S*[./]\w\S*|\b(?![45]\d\d\b)\w*\d\w*"""
)


def standing_failures(replies: BinaryIO) -> Iterator[bytes]:
    """The failed replies that no later reply replaces. A job that resumes a batch tries its failed lines again."""
    offsets: dict[bytes, int] = {}
    offset = 0
    for raw in replies:
        if raw.endswith(b"\n") and (line := _LINE_FIELD.search(raw)):  # The last reply may be half written.
            offsets.pop(line[1], None)
            if b'"error": {' in raw and json.loads(raw)["error"]:
                offsets[line[1]] = offset
        offset += len(raw)
    for offset in offsets.values():
        replies.seek(offset)
        yield replies.readline()


def failure_reasons(replies: Path) -> Json:
    """The commonest reasons first, each in the words of its first line. Only a long file's start is `counted`."""
    counts: Counter[str] = Counter()
    reasons: dict[str, Json] = {}
    with replies.open("rb") as file:
        start = io.BytesIO(file.read(_MAX_READ_BYTES))
    for reply in map(json.loads, standing_failures(start)):
        message = _LINE_PREFIX.sub("", reply["error"]["message"], count=1)[:_MAX_MESSAGE_CHARACTERS]
        kind = _PARTICULARS.sub("", message)
        counts[kind] += 1
        lines = reasons.setdefault(kind, {"message": message, "lines": []})["lines"]
        if len(lines) < _MAX_LINES_NAMED:
            lines.append(reply["line"])
    commonest = [reasons[kind] | {"count": count} for kind, count in counts.most_common(_MAX_REASONS)]
    return {"reasons": commonest, "counted": counts.total()}
