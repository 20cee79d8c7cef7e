"""An export as a folder: .safetensors files of a bounded size, and an index that says which holds each name."""

import contextlib
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...configs.errors import SetupError
from ...configs.files import replacing
from ...storage.locks import locked
from .tensor_file import TensorFile, Tensors, compact

INDEX_NAME = "embeddings.safetensors.index.json"
_INDEX_START = b'{"writer":"prefill-pool",'
_OURS = re.compile(r"prefill-pool-[0-9a-f]{8}-\d{5,}\.safetensors|\.prefill-pool-[0-9a-f]{8}\.draft")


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
