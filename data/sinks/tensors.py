"""An export: one .safetensors file, or a folder of bounded ones with an index that says which holds each name.

It is written in flat memory, whereas the library's own writer needs all tensors at once.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ...cache.schema.keys import canonical, digest
from ...configs.errors import SetupError
from ...configs.files import replacing
from ...storage.locks import locked
from ...storage.scratch import scratch_database
from ..rows import Row, printable

Tensors = Mapping[str, NDArray[Any]]

MAX_HEADER_BYTES = 100_000_000  # safetensors opens no file with a longer one
_TYPES = {"<f4": "F32", "<f8": "F64", "<i8": "I64"}
_ALIGNMENT_BYTES = 8
INDEX_NAME = "embeddings.safetensors.index.json"
_INDEX_START = b'{"writer":"prefill-pool",'
_OURS = re.compile(r"prefill-pool-[0-9a-f]{8}-\d{5,}\.safetensors|\.prefill-pool-[0-9a-f]{8}\.draft")
_SCHEMA = "CREATE TABLE names (name TEXT PRIMARY KEY, place INTEGER, medium TEXT) WITHOUT ROWID"
_SUFFIXES = ("deepstack", "image_grid_thw", "video_grid_thw", "second_per_grid_ts", "timestamps")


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


def check_folder(folder: Path) -> None:
    if os.path.lexists(index := folder / INDEX_NAME):
        with index.open("rb") as file:
            if file.read(len(_INDEX_START)) != _INDEX_START:
                raise SetupError(f"{index} is not as prefill-pool wrote it: move it, or name another folder")


class Shards:
    """Each export's shards have names of their own, so an earlier export stays whole until the index is replaced."""

    def __init__(self, folder: Path, metadata: Mapping[str, str], shard_bytes: int) -> None:
        self._folder, self._metadata, self._shard_bytes = folder, metadata, shard_bytes
        self._prefix, self._count, self._is_indexed = f"prefill-pool-{secrets.token_hex(4)}-", 0, False
        self._shard: TensorFile | None = None
        folder.mkdir(exist_ok=True)
        self._lock = contextlib.ExitStack()
        self._lock.enter_context(locked(folder, f"another export is writing to {folder}"))
        # New shards take the permissions of the earlier export's most private file.
        earlier = [*folder.glob(INDEX_NAME), *folder.glob("prefill-pool-*.safetensors")]
        self._like = min(earlier, key=lambda path: path.stat().st_mode & 0o077, default=None)
        self._places = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def earlier_names(self) -> Iterator[str]:
        """The tensors of the export that this one would replace. Its index has each on a line of its own."""
        if (path := self._folder / INDEX_NAME).exists():
            with path.open(encoding="utf-8", newline="\n") as index:
                yield from (json.JSONDecoder().raw_decode(line)[0] for line in index if line.startswith('"'))

    def add(self, tensors: Tensors) -> None:
        """One item's tensors share a shard. If they alone are larger than a shard, they get one to themselves."""
        if not (self._shard and self._shard.takes(tensors, self._shard_bytes)):
            self._finish_shard()
            self._count += 1
            self._shard = TensorFile(self._folder / f"{self._prefix}{self._count:05}.safetensors", self._metadata)
        self._shard.add(tensors)
        for name in tensors:
            separator = b",\n" if self._places.tell() else b"\n"
            self._places.write(separator + compact(name) + b":" + compact(self._shard.path.name))

    def finish(self) -> None:
        self._finish_shard()
        check_folder(self._folder)
        with replacing(self._folder / INDEX_NAME) as draft, draft.open("wb") as index:
            index.write(_INDEX_START + b'"metadata":' + compact(self._metadata) + b',"weight_map":{')
            self._places.seek(0)
            shutil.copyfileobj(self._places, index)
            index.write(b"\n}}\n")
        self._is_indexed = True

    def close(self) -> None:
        """Deletes the shards of earlier exports if this one has finished, and else its own."""
        if self._shard:
            self._shard.close()
        for path in self._folder.iterdir():
            if _OURS.fullmatch(path.name) and path.name.startswith(self._prefix) != self._is_indexed:
                path.unlink(missing_ok=True)
        self._places.close()
        self._lock.close()

    def _finish_shard(self) -> None:
        if self._shard:
            self._shard.finish(self._like)
            self._shard.close()


class ExportNames:
    """The last row with a name has it. An earlier one is left out if its medium is the same, and else fails."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows, self._index = rows, scratch_database(_SCHEMA)
        entries = ((printable(row.name), place, _medium(row)) for place, row in enumerate(rows))
        self._index.executemany("REPLACE INTO names VALUES (?, ?, ?)", entries)
        [(self.names, self.name_bytes)] = self._index.execute("SELECT count(*), sum(length(name)) FROM names")

    def __iter__(self) -> Iterator[Row]:
        for place, row in enumerate(self._rows):
            row = row._replace(name=printable(row.name))
            stem, _, suffix = row.name.rpartition(":")
            owner = self._owner(row.name)
            if not owner or owner[1] != _medium(row):
                yield row._replace(url="", fault="a later row gives this name to another medium")
            elif row.name == "__metadata__" or (suffix in _SUFFIXES and self._owner(stem)):
                yield row._replace(url="", fault="an export needs this name for itself")
            elif owner[0] == place:
                yield row

    def __len__(self) -> int:
        """It takes a pass over the rows."""
        return sum(1 for _ in self)

    def close(self) -> None:
        self._index.close()

    def _owner(self, name: str) -> tuple[int, str] | None:
        return next(self._index.execute("SELECT place, medium FROM names WHERE name = ?", (name,)), None)


def _medium(row: Row) -> str:
    return digest(canonical(row.url))[:32]
