"""How a picture or a video is cut into tiles, and what stands for it in a prompt.

A tile is what the encoder takes in one call and the caches hold as one entry: a crop, a picture, a frame or a pair.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..configs.errors import RequestError

Kind = Literal["image", "video"]
Pixels = NDArray[np.uint8]

_REQUEST_NAMES = {"split": "do_image_splitting", "longest_edge": "size.longest_edge"}


@dataclass(frozen=True)
class Tiling:
    """Options as a request gives them, or as a family resolves them: then all that apply have a value."""

    split: bool | None = None
    longest_edge: int | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    fps: float | None = None
    max_frames: int | None = None

    @property
    def options(self) -> dict[str, object]:
        """Without those that do not apply, so that a new option leaves the digests of stored items as they are."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def refuse(self, *names: str) -> None:
        for name in self.options.keys() & names:
            raise RequestError(f"mm_processor_kwargs.{_REQUEST_NAMES.get(name, name)} does not apply to this model")


class Item(Protocol):
    """A picture or a video, which reads no more of its file than it is asked for."""

    @property
    def size(self) -> tuple[int, int]:
        """Upright width and height."""

    @property
    def sampling(self) -> "Sampling | None":
        """None for a picture."""

    def frames(self, least_pixels: int | None = None) -> Iterator[Image.Image]:
        """Upright RGB. They may be smaller where that is quicker, but keep `least_pixels` along each edge."""


@dataclass(frozen=True)
class Sampling:
    """The frames shown at `count` times, `stride_s` apart from the start."""

    count: int
    stride_s: float
    duration_s: float

    @property
    def times_s(self) -> list[float]:
        return [round(index * self.stride_s, 6) for index in range(self.count)]


@dataclass(frozen=True)
class Layout:
    text: str  # with one of the family's `tile_markers` for each tile
    tiles: int
    rows: int  # of tokens, in each tile
    columns: int
    time_step: float = 0.0  # in positions, between tiles that no text separates
    size: tuple[int, int] = (0, 0)  # the width and height in pixels that a picture or a frame is resized to
    times_s: tuple[float, ...] = ()  # of each tile, where the decoder is to be given them

    @property
    def tile_tokens(self) -> int:
        return self.rows * self.columns
