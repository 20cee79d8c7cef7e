"""What a model family provides. docs/families.md explains how to add one."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import openvino as ov
from numpy.typing import NDArray

from ..configs.settings import Detail, Precision
from ..kernels.calls import Kernels
from .decoder import Decoder
from .layout import Item, Kind, Layout, Pixels, Tiling


class Placeholder(NamedTuple):
    part: dict[str, str]  # what the chat template is given for an item
    text: str  # what it then writes, which the item's layout replaces


class EncoderGraph(Protocol):
    """What an `Encoder` runs."""

    def blank_tile(self) -> NDArray[Any]:
        """A tile to warm the encoder up with."""

    def encoder_graph(self, precision: Precision, kernels: Kernels | None = None) -> ov.Model:
        """From `encoder_inputs` to a [1, tokens, width] embedding. Some precisions come with kernels."""

    def encoder_inputs(self, tile: NDArray[Any]) -> dict[str, NDArray[Any]]: ...


class VisionSide(EncoderGraph, Protocol):
    """What every family has, with a decoder or without."""

    def vision_digest(self) -> str:
        """A digest of all that decides a layout or an embedding, apart from the item and its tiling."""

    def tiling(self, kind: Kind, asked: Tiling, detail: Detail) -> Tiling: ...

    def layout(self, item: Item, tiling: Tiling) -> Layout:
        """Where the item's tiles lie in a prompt. This must not decode any frame."""

    def tiles(self, item: Item, tiling: Tiling) -> Iterator[Pixels]:
        """The pixels of the item's tiles, in the prompt's order."""


class Family(VisionSide, Protocol):
    """A family that answers questions."""

    @property
    def decoder(self) -> Decoder: ...

    @property
    def placeholders(self) -> Mapping[Kind, Placeholder]:
        """A placeholder for each kind of item that the model takes."""

    @property
    def tile_markers(self) -> frozenset[str]:
        """Special tokens, each repeated in the prompt for all positions that a tile fills."""

    def decoder_inputs(self, kind: Kind, layout: Layout) -> dict[str, Any]:
        """What another engine's decoder needs beside an item's embedding, under vLLM's names and fit for JSON."""
