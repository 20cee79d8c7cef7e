"""Writes a .safetensors file of any size in flat memory. The library's own writer needs all tensors at once."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ...configs.errors import SetupError
from ...configs.files import replacing

Tensors = Mapping[str, NDArray[Any]]

MAX_HEADER_BYTES = 100_000_000  # safetensors opens no file with a longer one
_TYPES = {"<f4": "F32", "<f8": "F64", "<i8": "I64"}
_ALIGNMENT_BYTES = 8


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


class TensorFile:
    """The header comes first, but is known last. So it and the tensors wait in unnamed files beside the output."""

    def __init__(self, path: Path, metadata: Mapping[str, str]) -> None:
        self.path = path
        self._header = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115
        self._data = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115
        self._header.write(b'{"__metadata__":' + compact(metadata))

    def expect(self, name_bytes: int, items: int) -> None:
        """Refuses at once what could not fit the header even if each item were one tiny tensor."""
        if name_bytes + items * len(_entry("", "F32", (1, 1), 0, 4)) > MAX_HEADER_BYTES:
            raise self._too_many()

    def earlier_names(self) -> Iterator[str]:
        """The tensors of the file that this one would replace."""
        with contextlib.suppress(OSError, SafetensorError), safe_open(self.path, "np") as file:
            yield from file.keys()

    def takes(self, tensors: Tensors, max_bytes: float = float("inf")) -> bool:
        header_bytes = self._header.tell() + len(self._entries(tensors)) + _ALIGNMENT_BYTES
        data_bytes = self._data.tell() + sum(tensor.nbytes for tensor in tensors.values())
        return header_bytes <= MAX_HEADER_BYTES and _ALIGNMENT_BYTES + header_bytes + data_bytes <= max_bytes

    def add(self, tensors: Tensors) -> None:
        if not self.takes(tensors):
            raise self._too_many()
        self._header.write(self._entries(tensors))
        self._data.writelines(tensor.tobytes() for tensor in tensors.values())

    def finish(self, like: Path | None = None) -> None:
        """The file takes the permissions of `like`, or else keeps its own."""
        self._header.write(b"}")
        self._header.write(b" " * (-self._header.tell() % _ALIGNMENT_BYTES))
        with replacing(self.path, like=like) as draft, draft.open("wb") as file:
            file.write(self._header.tell().to_bytes(8, "little"))
            for part in (self._header, self._data):
                part.seek(0)
                shutil.copyfileobj(part, file)

    def close(self) -> None:
        self._header.close()
        self._data.close()

    def _entries(self, tensors: Tensors) -> bytes:
        entries, start = b"", self._data.tell()
        for name, tensor in tensors.items():
            entries += _entry(name, _TYPES[tensor.dtype.str], tensor.shape, start, start + tensor.nbytes)
            start += tensor.nbytes
        return entries

    def _too_many(self) -> SetupError:
        return SetupError(
            f"one .safetensors file cannot list so many tensors, since its header ends at {MAX_HEADER_BYTES:,} bytes: "
            "give a folder as the output, which gets shards"
        )


def _entry(name: str, dtype: str, shape: tuple[int, ...], start: int, end: int) -> bytes:
    return b"," + compact(name) + b":" + compact({"dtype": dtype, "shape": shape, "data_offsets": [start, end]})
