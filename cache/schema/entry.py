"""The stored form of a tensor.

    magic (4 bytes) | checksum (32) | header length (4, little-endian) | JSON header | the tensor, row-major

The checksum covers the key too, so a value that lands under another key is refused like a damaged one.
"""

import json
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .keys import Key, digest

MAGIC = b"PPT1"
_BODY_START = len(MAGIC) + 32
_OPTIONAL = ("miss", "marks")  # in a header; not every release writes or reads them
_DTYPES = {np.dtype(t).name: np.dtype(t) for t in (np.float32, np.float16, ml_dtypes.bfloat16, np.uint8)}


@dataclass(frozen=True)
class Entry:
    tensor: NDArray[Any]
    cause: str = ""  # the task that this was computed for, so that stats credit it whichever worker did the work
    miss: str = ""  # why that task had to compute it
    marks: str = ""  # of what led up to it in that task's prompt

    @classmethod
    def of_text(cls, text: str) -> "Entry":
        return cls(np.frombuffer(text.encode(errors="backslashreplace"), np.uint8))

    @property
    def text(self) -> str:
        return self.tensor.tobytes().decode()


def pack(key: Key, entry: Entry) -> bytes:
    fields = {"dtype": entry.tensor.dtype.name, "shape": entry.tensor.shape, "cause": entry.cause}
    header = json.dumps(fields | {name: text for name in _OPTIONAL if (text := getattr(entry, name))}).encode()
    header += b" " * (-len(header) % 8)  # aligns the tensor
    body = b"".join([len(header).to_bytes(4, "little"), header, entry.tensor.tobytes()])
    return b"".join([MAGIC, bytes.fromhex(digest(key, body)), body])


def unpack(key: Key, value: bytes) -> Entry | None:
    """None for a value that is cut, damaged or foreign."""
    body = memoryview(value)[_BODY_START:]
    if value[:_BODY_START] != MAGIC + bytes.fromhex(digest(key, body)):
        return None
    header_end = 4 + int.from_bytes(body[:4], "little")
    try:
        header = json.loads(bytes(body[4:header_end]))
        tensor = np.frombuffer(body[header_end:], _DTYPES[header["dtype"]]).reshape(header["shape"])
        return Entry(tensor, header["cause"], *(header.get(name, "") for name in _OPTIONAL))
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
