"""What Qwen2.5-VL and Qwen3-VL share: a tile is a whole picture of any size, or a pair of frames."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
import openvino as ov
import openvino.opset13 as op
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, model_validator

from ..configs.errors import RequestError
from ..configs.settings import Detail, Precision, is_int8
from ..kernels.calls import Kernels
from .checkpoint import Checkpoint
from .decoder import DecoderConfig
from .family import Placeholder
from .layers import Layers, Node, floats, graph_to, integers, normalise, parameter
from .layout import Item, Kind, Layout, Pixels, Sampling, Tiling
from .rotary import frequencies, rotary_inputs
from .transformer import Transformer
from .weights import Weights

PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
NORM_EPSILON = 1e-6
# The published limit is 16,384 tokens a picture, and a CPU would need many minutes for each photo from a phone.
_DEFAULT_TOKENS: dict[Kind, int] = {"image": 1280, "video": 256}
_REDUCED_TOKENS: dict[Detail, dict[Kind, int]] = {
    "low": {"image": 256, "video": 64},
    "medium": {"image": 640, "video": 128},
}
_DEFAULT_FPS, _DEFAULT_MAX_FRAMES = 2.0, 64


class VisionConfig(BaseModel, frozen=True):
    hidden_size: int
    depth: int
    patch_size: int
    num_heads: int = 16
    spatial_merge_size: Literal[2] = 2
    temporal_patch_size: Literal[2] = 2


class Preprocessing(BaseModel, frozen=True):
    min_pixels: int
    max_pixels: int
    image_mean: tuple[float, float, float]
    image_std: tuple[float, float, float]
    rescale_factor: float = 1 / 255
    resample: Literal[3] = 3  # BICUBIC
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True

    @model_validator(mode="before")
    @classmethod
    def _read_size(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Newer files keep the numbers of pixels under names meant for edges."""
        size = config.get("size") or {}
        least, most = size.get("shortest_edge"), size.get("longest_edge")
        return config | {
            "min_pixels": config.get("min_pixels") or least,
            "max_pixels": config.get("max_pixels") or most,
        }


class QwenVL(ABC):
    tile_markers = frozenset({"<|image_pad|>", "<|video_pad|>"})
    placeholders: ClassVar[dict[Kind, Placeholder]] = {
        "image": Placeholder({"type": "image"}, PICTURE),
        "video": Placeholder({"type": "video"}, VIDEO),
    }

    def __init__(
        self, checkpoint: Checkpoint, weights: Weights, vision: VisionConfig, rope: dict[str, Any], deep_features: int
    ) -> None:
        """`rope` holds what the family uses where the config is silent."""
        self._weights, self._vision = weights, vision
        self._token_edge = 2 * vision.patch_size  # four patches become one token
        self._head_size = vision.hidden_size // vision.num_heads
        self._preprocessing = {
            kind: Preprocessing.model_validate(checkpoint.preprocessing(kind)) for kind in self.placeholders
        }
        config = checkpoint.json("config.json")
        text = config.get("text_config") or config
        text = text | {"rope_scaling": rope | (text.get("rope_scaling") or {})}
        text["tie_word_embeddings"] = bool(text.get("tie_word_embeddings") or config.get("tie_word_embeddings"))
        is_nested = "model.language_model.norm.weight" in weights  # transformers has saved both ways
        self._prefix, prefix = ("model.visual.", "model.language_model.") if is_nested else ("visual.", "model.")
        self.decoder = self._new_decoder(weights, prefix, text, deep_features)

    def vision_digest(self) -> str:
        scaling = self._preprocessing["image"].model_dump(exclude={"min_pixels", "max_pixels"})
        return self._weights.digest((self._prefix,), [self._vision.model_dump(), scaling])

    def tiling(self, kind: Kind, asked: Tiling, detail: Detail) -> Tiling:
        asked.refuse("split", "longest_edge")
        own, token_pixels = self._preprocessing[kind], self._token_edge**2
        most = asked.max_pixels or max(min(own.max_pixels, _DEFAULT_TOKENS[kind] * token_pixels), asked.min_pixels or 0)
        if (asked.min_pixels or 0) > most:
            raise RequestError("mm_processor_kwargs.min_pixels is above max_pixels")
        if detail in _REDUCED_TOKENS:
            most = min(most, _REDUCED_TOKENS[detail][kind] * token_pixels)
        least = min(most, asked.min_pixels or own.min_pixels)
        if kind == "image":
            return Tiling(min_pixels=least, max_pixels=most)
        fps, max_frames = float(asked.fps or _DEFAULT_FPS), asked.max_frames or _DEFAULT_MAX_FRAMES
        return Tiling(min_pixels=least, max_pixels=most, fps=fps, max_frames=max_frames)

    def layout(self, item: Item, tiling: Tiling) -> Layout:
        columns, rows = self._grid(item.size, tiling)
        layout = (
            self._video_layout(item.sampling, rows, columns) if item.sampling else Layout(PICTURE, 1, rows, columns)
        )
        return replace(layout, size=(columns * self._token_edge, rows * self._token_edge))

    def tiles(self, item: Item, tiling: Tiling) -> Iterator[Pixels]:
        """Each is [2, height, width, 3]. A picture, or a last frame on its own, is there twice."""
        columns, rows = self._grid(item.size, tiling)
        size = columns * self._token_edge, rows * self._token_edge
        frames = (np.asarray(frame.resize(size, Image.Resampling.BICUBIC)) for frame in item.frames())
        return (np.stack([first, next(frames, first)]) for first in frames)

    def decoder_inputs(self, kind: Kind, layout: Layout) -> dict[str, Any]:
        """The grid counts patches, of which a token has two each way."""
        grid = {f"{kind}_grid_thw": [layout.tiles, 2 * layout.rows, 2 * layout.columns]}
        return grid | (self._video_times(layout) if kind == "video" else {})

    def blank_tile(self) -> Pixels:
        return np.zeros((2, 2 * self._token_edge, 2 * self._token_edge, 3), np.uint8)

    def encoder_graph(self, precision: Precision, kernels: Kernels | None = None) -> ov.Model:
        scaling, channel_values = self._preprocessing["image"], 2 * self._vision.patch_size**2
        patches = parameter("patches", [1, -1, 3 * channel_values], np.uint8)
        cos, sin = (parameter(name, [1, 1, -1, self._head_size]) for name in ("cos", "sin"))
        mean, deviation = (np.repeat(values, channel_values) for values in (scaling.image_mean, scaling.image_std))
        layers = Layers(self._weights, self._prefix, kernels)
        normal = normalise(patches, mean, deviation, scaling.rescale_factor)
        if is_int8(precision):  # Without this idle step, the plugin takes scaled pixels for int8 values, and fails.
            normal = op.maximum(normal, floats(-1e4))
        x = layers.linear("patch_embed.proj", normal)
        return graph_to(self._tower(layers, precision, x, (cos, sin)))

    def encoder_inputs(self, tile: Pixels) -> dict[str, NDArray[Any]]:
        """Patches go token by token, so that each four in a row are merged."""
        rows, columns = self._patch_places(tile)
        edge = self._vision.patch_size
        grid = tile.reshape(2, -1, edge, tile.shape[2] // edge, edge, 3).transpose(1, 3, 5, 0, 2, 4)
        waves = frequencies(10000.0, self._head_size // 4)
        angles = np.hstack([np.outer(rows, waves), np.outer(columns, waves)])
        return {"patches": grid[rows, columns].reshape(1, len(rows), -1), **rotary_inputs(angles[None, None])}

    @abstractmethod
    def _video_layout(self, sampling: Sampling, rows: int, columns: int) -> Layout: ...

    @abstractmethod
    def _video_times(self, layout: Layout) -> dict[str, Any]: ...

    @abstractmethod
    def _tower(self, layers: Layers, precision: Precision, x: Node, rotation: tuple[Node, Node]) -> Node:
        """[1, patches, hidden] to the embedding."""

    def _new_decoder(self, weights: Weights, prefix: str, text: dict[str, Any], deep_features: int) -> Transformer:
        return Transformer(weights, prefix, DecoderConfig.model_validate(text), deep_features)

    def _merge_patches(self, x: Node) -> Node:
        return op.reshape(x, integers([1, -1, 4 * self._vision.hidden_size]), False)

    def _patch_places(self, tile: Pixels) -> NDArray[Any]:
        """Each patch's row, and each one's column."""
        rows, columns = (side // self._token_edge for side in tile.shape[1:3])
        places = np.indices((2 * rows, 2 * columns)).reshape(2, rows, 2, columns, 2)
        return places.transpose(0, 1, 3, 2, 4).reshape(2, -1)

    def _grid(self, size: tuple[int, int], tiling: Tiling) -> tuple[int, int]:
        """Columns and rows of tokens. The arithmetic follows transformers', rounding included."""
        assert tiling.min_pixels and tiling.max_pixels
        edge, (width, height) = self._token_edge, size
        columns, rows = round(width / edge), round(height / edge)
        if columns * rows * edge**2 > tiling.max_pixels:
            shrink = math.sqrt(width * height / tiling.max_pixels)
            return max(1, math.floor(width / shrink / edge)), max(1, math.floor(height / shrink / edge))
        if columns * rows * edge**2 < tiling.min_pixels:
            grow = math.sqrt(tiling.min_pixels / (width * height))
            return math.ceil(width * grow / edge), math.ceil(height * grow / edge)
        return columns, rows
