"""SmolVLM and SmolVLM2: SigLIP on square tiles, a pixel shuffle, and Llama."""

import math
from typing import Any, Literal

import numpy as np
import openvino as ov
import openvino.opset13 as op
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel

from ..configs.errors import RequestError
from .checkpoint import Checkpoint
from .layers import Layers, floats, parameter
from .llama import LlamaConfig, decoder_graph, head_graph
from .siglip import SiglipConfig, group_squares, siglip
from .tiling import Grid, Tiling

_MAX_GRID_SIDE = 6  # the vocabulary names rows and columns up to here


class Config(BaseModel, frozen=True):
    text_config: LlamaConfig
    vision_config: SiglipConfig
    scale_factor: int = 2
    tie_word_embeddings: bool = False


class Edge(BaseModel, frozen=True):
    longest_edge: int


class Preprocessing(BaseModel, frozen=True):
    size: Edge
    max_image_size: Edge
    do_image_splitting: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    rescale_factor: float = 1 / 255
    resample: Literal[1] = 1  # LANCZOS
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True


class SmolVLM:
    image_token = "<image>"

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._config = Config.model_validate(checkpoint.json("config.json"))
        self._preprocessing = Preprocessing.model_validate(checkpoint.json("preprocessor_config.json"))
        self.text = self._config.text_config
        self.tile_edge = self._preprocessing.max_image_size.longest_edge
        self._patches_a_side = self.tile_edge // self._config.vision_config.patch_size
        self.tile_tokens = (self._patches_a_side // self._config.scale_factor) ** 2

    def digests(self) -> tuple[str, str]:
        """Of all that decides what the encoder computes, and the same for the language model."""
        tiling_defaults = {"size", "do_image_splitting"}  # an item's digest has the values in force
        vision = [
            self._config.model_dump(include={"vision_config", "scale_factor"}),
            self._preprocessing.model_dump(exclude=tiling_defaults),
        ]
        language = self._config.model_dump(include={"text_config", "tie_word_embeddings"})
        return (
            self.checkpoint.digest(("model.vision_model.", "model.connector."), vision),
            self.checkpoint.digest(("model.text_model.", "lm_head."), language),
        )

    def tiling(self, split: bool | None, longest_edge: int | None) -> Tiling:
        most = _MAX_GRID_SIDE * self.tile_edge
        if longest_edge and longest_edge > most:
            raise RequestError(
                f"mm_processor_kwargs.size.longest_edge is {longest_edge}; this model takes {most} at most"
            )
        return Tiling(
            split=self._preprocessing.do_image_splitting if split is None else split,
            longest_edge=longest_edge or self._preprocessing.size.longest_edge,
        )

    def grid(self, size: tuple[int, int], tiling: Tiling) -> Grid:
        """For a picture of `size` (width, height). The arithmetic follows transformers', rounding included."""
        if not tiling.split:
            return Grid()
        width, height = _fit(size, tiling.longest_edge)
        long_side = math.ceil(max(width, height) / self.tile_edge)
        short_edge = _short_edge((width, height), long_side * self.tile_edge)
        short_side = max(1, math.ceil(short_edge / self.tile_edge))
        if long_side == 1:
            return Grid()
        return Grid(short_side, long_side) if width >= height else Grid(long_side, short_side)

    def cut(self, picture: Image.Image, tiling: Tiling) -> list[NDArray[np.uint8]]:
        """The [edge, edge, 3] tiles of an RGB picture, in the prompt's order."""
        grid, edge = self.grid(picture.size, tiling), self.tile_edge
        picture = picture.resize(_fit(picture.size, tiling.longest_edge), Image.Resampling.LANCZOS)
        crops = []
        if grid.rows:
            picture = picture.resize((grid.columns * edge, grid.rows * edge), Image.Resampling.LANCZOS)
            crops = [crop for row in np.split(np.asarray(picture), grid.rows) for crop in np.hsplit(row, grid.columns)]
        whole = np.asarray(picture.resize((edge, edge), Image.Resampling.LANCZOS))
        return [*map(np.ascontiguousarray, crops), whole]

    def layout(self, grid: Grid) -> str:
        """The text that stands for a picture, with one `image_token` for each tile."""
        mark, lines = "<fake_token_around_image>", []
        for row in range(1, grid.rows + 1):
            lines.append("".join(f"{mark}<row_{row}_col_{column}><image>" for column in range(1, grid.columns + 1)))
        whole = f"{mark}<global-img><image>{mark}"
        return "\n".join([*lines, "", whole]) if lines else whole

    def encoder_graph(self) -> ov.Model:
        """One tile's pixels to its [1, tile_tokens, hidden] embedding."""
        layers, vision = Layers(self.checkpoint, "model."), self._config.vision_config
        pixels = parameter("pixels", [self.tile_edge, self.tile_edge, 3], np.uint8)
        mean, deviation = np.array(self._preprocessing.image_mean), np.array(self._preprocessing.image_std)
        # Centring comes first, since pixels less 127.5 are exact in 16 bits.
        centred = op.subtract(op.convert(pixels, np.float32), floats(mean / self._preprocessing.rescale_factor))
        normal = op.multiply(centred, floats(self._preprocessing.rescale_factor / deviation))
        patches = siglip(layers.under("vision_model"), vision, normal)
        shuffled = group_squares(patches, self._patches_a_side, self._config.scale_factor, vision.hidden_size)
        return ov.Model([layers.linear("connector.modality_projection.proj", shuffled)], [pixels])

    def decoder_graph(self) -> ov.Model:
        return decoder_graph(Layers(self.checkpoint, "model.text_model."), self.text)

    def head_graph(self) -> ov.Model:
        tied = self._config.tie_word_embeddings
        return head_graph(self.token_embeddings() if tied else self.checkpoint.tensor("lm_head.weight"))

    def token_embeddings(self) -> NDArray[Any]:
        return self.checkpoint.tensor("model.text_model.embed_tokens.weight")


def _short_edge(size: tuple[int, int], long_edge: int) -> int:
    width, height = size
    return int(long_edge / (width / height) if width >= height else long_edge * (width / height))


def _fit(size: tuple[int, int], long_edge: int) -> tuple[int, int]:
    short_edge = _short_edge(size, long_edge)
    short_edge = max(1, short_edge + short_edge % 2)
    return (long_edge, short_edge) if size[0] >= size[1] else (short_edge, long_edge)
