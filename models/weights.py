"""A checkpoint's tensors, mapped from its safetensors files.

Plugins repack weights into memory of their own. A mapped page can be let go as soon as it has been read, and comes
back from the file if it is ever needed again, so a worker holds one copy where loaded arrays would make two.
"""

import contextlib
import json
import mmap
import os
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ..cache.file_identity import file_identity, is_settled
from ..cache.schema.keys import weights_digest
from ..configs.errors import RequestError, SetupError
from ..configs.polling import polling
from ..configs.settings import WeightFormat
from ..kernels.calls import Codes
from .memo import recall, remember

_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_LARGEST_INT8 = 127
_SHED_INTERVAL_S = 0.05
_PIECE_VALUES = 1 << 20  # quantised at a time


class Weights:
    def __init__(self, paths: Iterable[Path], format: WeightFormat) -> None:
        # int4 is for the decoder alone, so that the encoder has the tensors and the keys that it has as stored.
        self.asked_format = format
        self.format: WeightFormat = "stored" if format == "int4" else format
        self.codes: dict[str, Codes] = {}  # that stand in for tensors, once a decoder has converted those
        self._tensors: dict[str, NDArray[Any]] = {}
        self._maps: list[mmap.mmap] = []
        self._lent: list[NDArray[Any]] = []
        self._files: list[tuple[Path, os.stat_result]] = []
        self._mapped_at_ns = time.time_ns()
        for path in paths:
            try:
                self._map(path)
            except (OSError, SafetensorError) as error:
                raise SetupError(f"cannot read the weights in {path}: {error}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> NDArray[Any]:
        """A view of the file, in its stored type."""
        if name not in self._tensors:
            raise SetupError(f"the weights in {self._files[0][0].parent} lack {name} in f32, f16 or bf16")
        return self._tensors[name]

    @property
    def names(self) -> list[str]:
        return sorted(self._tensors)

    @property
    def loaded_bytes(self) -> int:
        """With int4, a byte a weight is about the mean over the decoder, its head and the encoder."""
        if self.asked_format == "stored":
            return sum(tensor.nbytes for tensor in self._tensors.values())
        return sum(tensor.size for tensor in self._tensors.values())

    def digest(self, prefixes: tuple[str, ...], config: object) -> str:
        """The digest of a config and the tensors under `prefixes`, however they are sharded."""
        names = sorted(name for name in self._tensors if name.startswith(prefixes))
        # The key has all that is hashed, with the files' identities standing for their tensors.
        files = [(str(path), *file_identity(status)) for path, status in self._files]
        if remembered := recall(key := ["digest", config, self.format, names, files]):
            return str(remembered)
        with self.shedding():
            digest = weights_digest(config, self.format, ((name, self._tensors[name]) for name in names))
        if all(self._is_settled(*file) for file in self._files):
            remember(key, digest)
        return digest

    def lend(self, matrix: NDArray[Any], int8: bool) -> tuple[NDArray[Any], NDArray[np.float32] | None]:
        """Values that live as long as this object, for a graph to point at, and in int8 a scale for each row."""
        if not (int8 or self.format == "int8"):
            self._lent.append(np.ascontiguousarray(matrix))
            return self._lent[-1], None
        values = self._scratch(matrix.size).reshape(matrix.shape)  # in a file, so that they can be let go too
        scales = np.empty((len(matrix), 1), np.float32)
        step = max(1, _PIECE_VALUES // matrix.shape[1])
        for rows in (slice(start, start + step) for start in range(0, len(matrix), step)):
            piece = matrix[rows].astype(np.float32)
            scales[rows] = np.maximum(np.abs(piece).max(1, keepdims=True), 1e-12) / _LARGEST_INT8
            values[rows] = np.rint(piece / scales[rows])
        return values, scales

    def map_bytes(self, path: Path) -> NDArray[np.uint8]:
        """Of a further file, whose pages are let go as the checkpoint's are."""
        with path.open("rb") as file:
            self._maps.append(mapping := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))  # for OpenVINO, writable
        return np.frombuffer(mapping, np.uint8)

    def shedding(self) -> contextlib.AbstractContextManager[None]:
        """Keeps letting go of mapped pages while the block reads them."""

        def shed() -> None:
            for mapping in self._maps:
                mapping.madvise(mmap.MADV_DONTNEED)

        return polling(shed, _SHED_INTERVAL_S)

    def check_unchanged(self) -> None:
        """A mapping shows what is written into its file, though not a file that takes its place."""
        for path, mapped in self._files:
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(now := path.stat(), mapped) and now.st_mtime_ns != mapped.st_mtime_ns:
                    raise RequestError(
                        f"{path} was written to while in use: start the pool again", 500, "model_changed"
                    )

    def _is_settled(self, path: Path, mapped: os.stat_result) -> bool:
        """Whether the file is as it was mapped, and any other content would have another identity."""
        try:
            return is_settled(mapped, self._mapped_at_ns) and file_identity(path.stat()) == file_identity(mapped)
        except OSError:
            return False

    def _map(self, path: Path) -> None:
        safe_open(path, "numpy", backend="pread")  # checks the header and the size, but gives only copies
        with path.open("rb") as file:
            self._files.append((path, os.fstat(file.fileno())))
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # OpenVINO wants writable arrays
        self._maps.append(mapping)
        data_start = 8 + int.from_bytes(mapping[:8], "little")
        data = np.frombuffer(mapping, np.uint8, offset=data_start)
        for name, entry in json.loads(mapping[8:data_start]).items():
            if name != "__metadata__" and entry["dtype"] in _DTYPES:
                stored = data[slice(*entry["data_offsets"])]
                self._tensors[name] = stored.view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])

    def _scratch(self, size_bytes: int) -> NDArray[np.int8]:
        try:
            with tempfile.TemporaryFile() as file:
                file.write(bytes(size_bytes))  # or else a full disk would show as a crash
                file.flush()
                self._maps.append(mapping := mmap.mmap(file.fileno(), size_bytes))
        except OSError as error:
            raise SetupError(f"cannot keep int8 weights in the temporary folder: {error.strerror}") from None
        return np.frombuffer(mapping, np.int8)
