"""A decoder's matrices as codes of a few bits: made once from the checkpoint, a piece at a time, and kept on disk."""

import fcntl
import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from ..configs.errors import SetupError
from ..configs.files import private_folder, replacing, user_cache_folder
from ..kernels.calls import GROUP, Codes, Floats

log = logging.getLogger(__name__)

VERSION = "2"  # of the rounding and the file. It is in the decoder's digest.

_PIECE_VALUES = 1 << 17  # A piece's floats stay in the L2 cache through all passes.
_REFITS = 4
_MAX_THREADS = 8
_SMALLEST_SCALE = 1e-12
_IMPORTANCE_RANGE = 0.1, 300  # of the median column's, so that a fit never hangs on one column alone


class Matrix(NamedTuple):
    name: str
    shape: tuple[int, int]
    bits: int
    rows: Callable[[slice], Floats]  # in floats
    input_sizes: Callable[[], Floats]  # a guess at how large each input tends to be, in any unit

    @property
    def part_bytes(self) -> tuple[int, int, int]:
        """Of one row's codes, scales and zeros. The file has all rows' codes, then their scales, then their zeros."""
        return self.shape[1] * self.bits // 8, 4 * self.shape[1] // GROUP, 4 * self.shape[1] // GROUP


def guessed_input_sizes(matrix: NDArray[Any]) -> Floats:
    """Training leaves small weights on large inputs. Each row counts alike, since each has scales of its own."""
    squares = np.square(matrix, dtype=np.float32)
    squares /= squares.mean(1, keepdims=True) + _SMALLEST_SCALE
    sizes: Floats = (squares.mean(0) + _SMALLEST_SCALE) ** -0.5
    return sizes


def quantised(matrix: Floats, bits: int, input_sizes: Floats | None = None) -> Codes:
    """Each group's levels start out evenly between its extremes, and are then fitted to it by least squares.

    A weight's error is multiplied by its input, so the fit holds closest to the weights of large inputs.
    """
    sizes = np.ones(matrix.shape[1], np.float32) if input_sizes is None else input_sizes + _SMALLEST_SCALE
    importance = np.clip((sizes / np.median(sizes)) ** 2, *_IMPORTANCE_RANGE).reshape(-1, GROUP).T
    shares = np.tile(importance / importance.sum(0), len(matrix))  # [GROUP, groups], and so is the next
    groups, top = np.ascontiguousarray(matrix.reshape(-1, GROUP).T), np.float32(2**bits - 1)
    least, mean = groups.min(0), np.einsum("ig,ig->g", shares, groups)
    floor = np.maximum(np.abs(mean) / top, _SMALLEST_SCALE)  # It keeps a zero from lying far outside the codes.
    scales, centred = np.maximum((groups.max(0) - least) / top, floor), groups - mean
    offsets = (mean - least) / scales  # the code of the mean

    def nearest() -> Floats:
        codes: Floats = centred * (1 / scales)
        codes += offsets
        return np.clip(np.rint(codes, out=codes), 0, top, out=codes)

    for _ in range(_REFITS if bits < 8 else 0):
        offsets = np.einsum("ig,ig->g", shares, codes := nearest())
        codes -= offsets
        spread = np.maximum(np.einsum("ig,ig->g", weighted := shares * codes, codes), 0.5 / GROUP)
        scales = np.maximum(np.einsum("ig,ig->g", weighted, centred) / spread, floor)
    whole = np.nan_to_num(nearest()).astype(np.uint8)
    packed = whole if bits == 8 else whole[0::2] | whole[1::2] << 4
    parts = packed.T, scales, offsets - mean / scales
    return Codes(*(np.ascontiguousarray(part).reshape(len(matrix), -1) for part in parts))


def converted(digest: str, matrices: Sequence[Matrix], mapped: Callable[[Path], NDArray[np.uint8]]) -> dict[str, Codes]:
    """The codes by their matrices' names. `digest` covers all that they are made from."""
    folder = user_cache_folder() / "int4"
    try:
        private_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        with (folder / f"{digest[:32]}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # A node's other workers wait, and then find the file.
            data = mapped(_sound_file(folder, digest[:32]) or _write(folder, digest[:32], matrices))
    except OSError as error:
        raise SetupError(f"cannot keep int4 weights in {folder}: {error.strerror}. Set XDG_CACHE_HOME") from None
    found = {}
    for matrix, starts in zip(matrices, _starts(matrices), strict=True):
        rows = matrix.shape[0]
        parts = (
            data[at : at + rows * size].reshape(rows, -1) for at, size in zip(starts, matrix.part_bytes, strict=True)
        )
        found[matrix.name] = Codes(next(parts), *(part.view(np.float32) for part in parts))
    return found


def _starts(matrices: Sequence[Matrix]) -> list[list[int]]:
    starts = list(accumulate((it.shape[0] * size for it in matrices for size in it.part_bytes), initial=0))
    return [starts[3 * place : 3 * place + 3] for place in range(len(matrices))]


def _sound_file(folder: Path, stem: str) -> Path | None:
    """A file's name ends with its checksum. One that is damaged is made again."""
    for path in folder.glob(f"{stem}-*"):
        if path.name == f"{stem}-{_checksum(path)}":
            return path
        path.unlink()
    return None


def _write(folder: Path, stem: str, matrices: Sequence[Matrix]) -> Path:
    def write_piece(matrix: Matrix, starts: list[int], sizes: Floats | None, first: int, count: int) -> None:
        parts: Sequence[NDArray[Any]] = quantised(matrix.rows(slice(first, first + count)), matrix.bits, sizes)
        for part, start, size in zip(parts, starts, matrix.part_bytes, strict=True):
            os.pwrite(file.fileno(), part.data, start + first * size)

    log.warning("Converting the decoder to int4. This is done once, and kept in %s.", folder)
    threads = ThreadPoolExecutor(
        min(_MAX_THREADS, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 4)
    )
    with replacing(whole := folder / stem, folder / f"{stem}.draft") as draft, draft.open("wb") as file, threads:
        for matrix, starts in zip(matrices, _starts(matrices), strict=True):
            count = max(1, _PIECE_VALUES // matrix.shape[1])
            firsts, sizes = range(0, matrix.shape[0], count), matrix.input_sizes() if matrix.bits < 8 else None
            for piece in [threads.submit(write_piece, matrix, starts, sizes, first, count) for first in firsts]:
                piece.result()
        if os.fstat(file.fileno()).st_size != sum(it.shape[0] * sum(it.part_bytes) for it in matrices):
            raise OSError(0, "the disk took only a part of them")
    return whole.rename(folder / f"{stem}-{_checksum(whole)}")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, blake3).hexdigest()[:32]  # type: ignore[type-var]
