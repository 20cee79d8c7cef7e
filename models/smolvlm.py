"""SmolVLM, SmolVLM2 and granite-docling: SigLIP on square tiles, a pixel shuffle, and Llama."""

import math
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, Literal

import numpy as np
import openvino as ov
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel

from ..configs.errors import RequestError
from ..configs.settings import Detail, Precision
from ..kernels.calls import Kernels
from .checkpoint import Checkpoint
from .decoder import DecoderConfig
from .family import Placeholder
from .layers import Layers, normalise, parameter
from .layout import Item, Kind, Layout, Pixels, Sampling, Tiling
from .siglip import SiglipConfig, group_squares, siglip
from .transformer import Transformer
from .weights import Weights

# SmolVLM has tokens for rows and columns up to here. granite-docling's end at 4, and later ones are spelled out.
_MAX_GRID_SIDE = 6
_MEDIUM_GRID_SIDE = 2
_MARK = "<fake_token_around_image>"
_WHOLE = f"{_MARK}<global-img><image>{_MARK}"
_SMALL_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_SMALL_NUMBERS += [f"{stem}teen" for stem in ("thir", "four", "fif", "six", "seven", "eigh", "nine")]
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


class Llama(DecoderConfig, frozen=True):
    model_type: Literal["llama"] = "llama"


class Config(BaseModel, frozen=True):
    model_type: str
    text_config: Llama
    vision_config: SiglipConfig
    scale_factor: int = 2
    tie_word_embeddings: bool = False


class Edge(BaseModel, frozen=True):
    longest_edge: int


class VideoSampling(BaseModel, frozen=True):
    fps: float = 1
    max_frames: int = 64
    video_size: Edge | None = None


class Preprocessing(BaseModel, frozen=True):
    size: Edge
    max_image_size: Edge
    video_sampling: VideoSampling = VideoSampling()
    do_image_splitting: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    rescale_factor: float = 1 / 255
    resample: Literal[1] = 1  # LANCZOS
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True


class SmolVLM:
    tile_markers = frozenset({"<image>"})

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        self._weights = weights
        self._config = config = Config.model_validate(checkpoint.json("config.json"))
        self._preprocessing = Preprocessing.model_validate(checkpoint.preprocessing("image"))
        text = config.text_config.model_copy(update={"tie_word_embeddings": config.tie_word_embeddings})
        self.decoder = Transformer(weights, "model.text_model.", text)
        self.placeholders: dict[Kind, Placeholder] = {"image": Placeholder({"type": "image"}, "<image>")}
        if config.model_type == "smolvlm":  # its published template has no branch for video, so it goes in as text
            self.placeholders["video"] = Placeholder({"type": "text", "text": "<video>"}, "<video>")
        self._edge = self._preprocessing.max_image_size.longest_edge
        self._patches_a_side = self._edge // config.vision_config.patch_size

    def vision_digest(self) -> str:
        tiling_defaults = {"size", "do_image_splitting", "video_sampling"}  # an item's digest has the values in force
        config = [
            self._config.model_dump(include={"vision_config", "scale_factor"}),
            self._preprocessing.model_dump(exclude=tiling_defaults),
        ]
        return self._weights.digest(("model.vision_model.", "model.connector."), config)

    def tiling(self, kind: Kind, asked: Tiling, detail: Detail) -> Tiling:
        asked.refuse("min_pixels", "max_pixels")
        if (asked.longest_edge or 0) > (most := _MAX_GRID_SIDE * self._edge):
            raise RequestError(
                f"mm_processor_kwargs.size.longest_edge is {asked.longest_edge}; this model takes {most} at most"
            )
        if kind == "video":
            video = self._preprocessing.video_sampling
            return Tiling(
                longest_edge=video.video_size.longest_edge if video.video_size else self._edge,
                fps=float(asked.fps or video.fps),
                max_frames=asked.max_frames or video.max_frames,
            )
        split = self._preprocessing.do_image_splitting if asked.split is None else asked.split
        usual_edge = self._preprocessing.size.longest_edge
        if detail == "medium":
            usual_edge = min(usual_edge, _MEDIUM_GRID_SIDE * self._edge)
        return Tiling(split and detail != "low", asked.longest_edge or usual_edge)

    def layout(self, item: Item, tiling: Tiling) -> Layout:
        rows, columns = self._grid(item.size, tiling)
        text = _video_text(item.sampling) if item.sampling else _picture_text(rows, columns)
        size = max(1, columns) * self._edge, max(1, rows) * self._edge
        side = self._patches_a_side // self._config.scale_factor
        return Layout(text, text.count("<image>"), side, side, size=size)

    def tiles(self, item: Item, tiling: Tiling) -> Iterator[Pixels]:
        """Each is [edge, edge, 3]: a frame's crops if it is split, then a view of the whole."""
        for frame in item.frames():
            rows, columns = self._grid(frame.size, tiling)
            frame = frame.resize(_fit(frame.size, tiling), Image.Resampling.LANCZOS)
            if rows:
                frame = frame.resize((columns * self._edge, rows * self._edge), Image.Resampling.LANCZOS)
                for row in np.split(np.asarray(frame), rows):
                    yield from map(np.ascontiguousarray, np.hsplit(row, columns))
            yield np.asarray(frame.resize((self._edge, self._edge), Image.Resampling.LANCZOS))

    def decoder_inputs(self, kind: Kind, layout: Layout) -> dict[str, Any]:
        return {}

    def blank_tile(self) -> Pixels:
        return np.zeros((self._edge, self._edge, 3), np.uint8)

    def encoder_graph(self, precision: Precision, kernels: Kernels | None = None) -> ov.Model:
        layers = Layers(self._weights, "model.", kernels)
        vision, scaling = self._config.vision_config, self._preprocessing
        pixels = parameter("pixels", [self._edge, self._edge, 3], np.uint8)
        normal = normalise(pixels, scaling.image_mean, scaling.image_std, scaling.rescale_factor)
        patches = siglip(layers.under("vision_model"), vision, precision, normal)
        shuffled = group_squares(patches, self._patches_a_side, self._config.scale_factor, vision.hidden_size)
        return ov.Model([layers.linear("connector.modality_projection.proj", shuffled)], [pixels])

    def encoder_inputs(self, tile: Pixels) -> dict[str, NDArray[Any]]:
        return {"pixels": tile}

    def _grid(self, size: tuple[int, int], tiling: Tiling) -> tuple[int, int]:
        """Rows and columns of crops, if any. The arithmetic follows transformers', rounding included."""
        width, height = _fit(size, tiling)
        long_side = math.ceil(max(width, height) / self._edge)
        if not tiling.split or long_side == 1:
            return 0, 0
        short_side = max(1, math.ceil(_short_edge((width, height), long_side * self._edge) / self._edge))
        return (short_side, long_side) if width >= height else (long_side, short_side)


def _picture_text(rows: int, columns: int) -> str:
    lines = [
        "".join(f"{_MARK}<row_{row}_col_{column}><image>" for column in range(1, columns + 1))
        for row in range(1, rows + 1)
    ]
    return "\n".join([*lines, "", _WHOLE]) if lines else _WHOLE


def _video_text(sampling: Sampling) -> str:
    """The wording that the model was trained on."""
    count, duration = _in_words(sampling.count), timedelta(seconds=int(sampling.duration_s))
    frames = "".join(f"\nFrame from {int(t) // 60:02}:{int(t) % 60:02}:{_WHOLE}" for t in sampling.times_s)
    return f"You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n{frames}\n\n"


def _in_words(number: int) -> str:
    """Spells a number below a thousand."""
    if number < 20:
        return _SMALL_NUMBERS[number]
    if number < 100:
        return _TENS[number // 10 - 2] + f"-{_in_words(number % 10)}" * bool(number % 10)
    return f"{_in_words(number // 100)} hundred" + f" and {_in_words(number % 100)}" * bool(number % 100)


def _short_edge(size: tuple[int, int], long_edge: int) -> int:
    width, height = size
    return int(long_edge / (width / height) if width >= height else long_edge * (width / height))


def _fit(size: tuple[int, int], tiling: Tiling) -> tuple[int, int]:
    long_edge = tiling.longest_edge
    assert long_edge
    short_edge = _short_edge(size, long_edge)
    short_edge = max(1, short_edge + short_edge % 2)
    return (long_edge, short_edge) if size[0] >= size[1] else (short_edge, long_edge)
