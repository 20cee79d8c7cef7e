"""Rotary position embedding: plain, or multimodal with a position in time, row and column."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from .layout import Layout

Positions = NDArray[np.int32]  # [tokens, 3]; text has the same position on all three axes


def frequencies(theta: float, count: int) -> NDArray[np.float64]:
    return theta ** -(np.arange(count) / count)


def rotary_inputs(angles: NDArray[Any]) -> dict[str, NDArray[np.float32]]:
    """The cosines and sines of [..., head_size / 2] angles. In the graph, a 16-bit precision would round those."""
    return {name: np.tile(wave(angles).astype(np.float32), 2) for name, wave in [("cos", np.cos), ("sin", np.sin)]}


class Rotary(BaseModel, frozen=True, extra="forbid"):
    rope_theta: float = 10000.0
    rope_type: Literal["default", "mrope"] = "default"
    type: Literal["default", "mrope"] = "default"
    mrope_section: tuple[int, int, int] | None = None  # how many frequencies follow each axis
    mrope_interleaved: bool = False

    def positions(self, length: int, tiles: Iterable[tuple[int, Layout]]) -> Positions:
        """The positions of a whole sequence, given where its tiles start, so that any chunk can run on any prefix."""
        positions = np.repeat(np.arange(length, dtype=np.int32)[:, None], 3, axis=1)
        end = origin = moment = 0
        for start, layout in tiles if self.mrope_section else ():
            origin, moment = (origin, moment + 1) if start == end else (int(positions[start, 0]), 0)
            end = start + layout.tile_tokens
            rows, columns = np.divmod(np.arange(layout.tile_tokens), layout.columns)
            time = np.full_like(rows, int(np.float32(moment) * np.float32(layout.time_step)))  # as transformers rounds
            positions[start:end] = origin + np.stack([time, rows, columns], axis=1)
            positions[end:] = (positions[end - 1].max() + 1 + np.arange(length - end))[:, None]
        return positions

    def inputs(self, positions: Positions, head_size: int) -> dict[str, NDArray[np.float32]]:
        """The decoder's inputs `cos` and `sin`, each [tokens, 1, 1, head_size]."""
        angles = positions[:, self._axes(head_size // 2)] * frequencies(self.rope_theta, head_size // 2)
        return rotary_inputs(angles[:, None, None])

    def _axes(self, count: int) -> NDArray[Any]:
        """Which axis each frequency follows."""
        if self.mrope_section and not self.mrope_interleaved:
            return np.repeat([0, 1, 2], self.mrope_section)
        axes = np.zeros(count, int)
        for axis, section in enumerate(self.mrope_section or ()):
            axes[axis : 3 * section : 3] = axis
        return axes
