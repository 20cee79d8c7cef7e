"""SigLIP and SigLIP 2: two towers that give pictures and texts vectors in one space. SmolVLM has the first of them."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import openvino as ov
import openvino.opset13 as op
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel

from ..configs.settings import Detail, Precision
from ..kernels.calls import Kernels
from .checkpoint import Checkpoint
from .kernel_layers import LayerNames, NormConfig
from .layers import Layers, Node, floats, integers, normalise, parameter
from .layout import Item, Kind, Layout, Pixels, Tiling
from .tower import TowerShape, tower_for
from .weights import Weights

_QKV = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
_NAMES = LayerNames("layer_norm1", _QKV, "self_attn.out_proj", "layer_norm2", ("mlp.fc1",), "mlp.fc2")
# A JPEG is decoded at a half, a quarter or an eighth of its size, as long as it keeps this many pixels for each of the
# tile's. That is meant to keep its vector's cosine to that of the whole picture above 0.999.
_DECODED_PIXELS = 3
_VIDEO_FPS, _VIDEO_MAX_FRAMES = 1.0, 16


class SiglipConfig(BaseModel, frozen=True):
    """Published configs leave out values that equal transformers' defaults, so SmolVLM's stand here."""

    hidden_size: int = 1152
    num_hidden_layers: int = 12
    num_attention_heads: int = 16
    image_size: int = 224
    patch_size: int = 32
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class _VisionConfig(SiglipConfig, frozen=True):
    hidden_size: int = 768
    num_attention_heads: int = 12
    patch_size: int = 16
    vision_use_head: Literal[True] = True


class _TextConfig(SiglipConfig, frozen=True):
    hidden_size: int = 768
    num_attention_heads: int = 12
    max_position_embeddings: int = 64


class _Preprocessing(BaseModel, frozen=True):
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    rescale_factor: float = 1 / 255
    resample: Image.Resampling = Image.Resampling.BICUBIC
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True


class Siglip:
    """A tile is a whole picture or frame, squeezed into a square, and its embedding is one vector."""

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        config, self._weights = checkpoint.json("config.json"), weights
        self._config = _VisionConfig.model_validate(config.get("vision_config") or {})
        self._preprocessing = _Preprocessing.model_validate(checkpoint.preprocessing("image"))
        self.text = TextTower(_TextConfig.model_validate(config.get("text_config") or {}), weights)
        self.width, self._edge = self._config.hidden_size, self._config.image_size

    def vision_digest(self) -> str:
        config = [self._config.model_dump(), self._preprocessing.model_dump(), _DECODED_PIXELS]
        return self._weights.digest(("vision_model.",), config)

    def tiling(self, kind: Kind, asked: Tiling, detail: Detail) -> Tiling:
        asked.refuse("split", "longest_edge", "min_pixels", "max_pixels")
        if kind == "image":
            return Tiling()
        return Tiling(fps=float(asked.fps or _VIDEO_FPS), max_frames=asked.max_frames or _VIDEO_MAX_FRAMES)

    def layout(self, item: Item, tiling: Tiling) -> Layout:
        return Layout("", item.sampling.count if item.sampling else 1, 1, 1, size=(self._edge, self._edge))

    def tiles(self, item: Item, tiling: Tiling) -> Iterator[Pixels]:
        for frame in item.frames(_DECODED_PIXELS * self._edge):
            yield np.asarray(frame.resize((self._edge, self._edge), self._preprocessing.resample))

    def blank_tile(self) -> Pixels:
        return np.zeros((self._edge, self._edge, 3), np.uint8)

    def encoder_graph(self, precision: Precision, kernels: Kernels | None = None) -> ov.Model:
        layers, scaling = Layers(self._weights, "vision_model.", kernels), self._preprocessing
        pixels = parameter("pixels", [self._edge, self._edge, 3], np.uint8)
        normal = normalise(pixels, scaling.image_mean, scaling.image_std, scaling.rescale_factor)
        patches = siglip(layers, self._config, precision, normal)
        return ov.Model([_pool(layers.under("head"), self._config, patches)], [pixels])

    def encoder_inputs(self, tile: Pixels) -> dict[str, NDArray[Any]]:
        return {"pixels": tile}


class TextTower:
    """Its tile is a text's token ids, padded to `tokens`. It was trained to attend to the padding too."""

    def __init__(self, config: _TextConfig, weights: Weights) -> None:
        self._config, self._weights, self.tokens = config, weights, config.max_position_embeddings

    def digest(self) -> str:
        return self._weights.digest(("text_model.",), self._config.model_dump())

    def blank_tile(self) -> NDArray[Any]:
        return np.zeros(self.tokens, int)

    def encoder_graph(self, precision: Precision, kernels: Kernels | None = None) -> ov.Model:
        layers = Layers(self._weights, "text_model.", kernels)
        words = parameter("words", [1, self.tokens, self._config.hidden_size])
        x = op.add(words, floats(layers.tensor("embeddings.position_embedding.weight")[None]))
        last = op.gather(_transformer(layers, self._config, precision, x), integers([self.tokens - 1]), integers(1))
        normal = layers.layer_norm("final_layer_norm", last, self._config.layer_norm_eps)
        return ov.Model([layers.linear("head", normal)], [words])

    def encoder_inputs(self, tile: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return {"words": self._weights["text_model.embeddings.token_embedding.weight"][tile][None].astype(np.float32)}


def siglip(layers: Layers, config: SiglipConfig, precision: Precision, pixels: Node) -> Node:
    """Normalised [edge, edge, 3] pixels to [1, patches, hidden]."""
    x = _transformer(layers, config, precision, _embed_patches(layers.under("embeddings"), config, pixels))
    return layers.layer_norm("post_layernorm", x, config.layer_norm_eps)


def _transformer(layers: Layers, config: SiglipConfig, precision: Precision, x: Node) -> Node:
    norm = NormConfig("layer", config.layer_norm_eps)
    tower = tower_for(layers, precision, TowerShape(_NAMES, norm, config.hidden_size, config.num_attention_heads))
    stack = [layers.under(f"encoder.layers.{index}") for index in range(config.num_hidden_layers)]
    return tower.leave(tower.run(stack, tower.enter(x)))


def _pool(head: Layers, config: SiglipConfig, patches: Node) -> Node:
    """[1, patches, hidden] to [1, 1, hidden], by attention with one learnt query.

    The query is folded into the keys' weights, and the patches are mixed before they become values. So no patch goes
    through a linear layer.
    """
    heads, width = config.num_attention_heads, config.hidden_size
    to_query, to_key, to_value = head.tensor("attention.in_proj_weight").astype(np.float32).reshape(3, heads, -1, width)
    query_bias, _, value_bias = head.tensor("attention.in_proj_bias").astype(np.float32).reshape(3, heads, -1)
    query = (to_query @ head.tensor("probe").astype(np.float32).ravel() + query_bias) * (width // heads) ** -0.5
    scores = op.matmul(floats(np.einsum("hd,hdi->hi", query, to_key)[None]), patches, False, True)
    mixed = op.reshape(op.matmul(op.softmax(scores, 2), patches, False, False), integers([heads, 1, width]), False)
    values = op.add(op.matmul(mixed, floats(to_value), False, True), floats(value_bias[:, None]))
    x = head.linear("attention.out_proj", op.reshape(values, integers([1, 1, width]), False))
    inner = head.linear("mlp.fc1", head.layer_norm("layernorm", x, config.layer_norm_eps))
    return op.add(x, head.linear("mlp.fc2", op.gelu(inner, "tanh")))


def group_squares(x: Node, side: int, square: int, channels: int) -> Node:
    """A [side, side, channels] grid to one row for each `square` x `square` piece of it: [1, pieces, values]."""
    count = side // square
    pieces = op.reshape(x, integers([count, square, count, square * channels]), False)
    return op.reshape(op.transpose(pieces, integers([0, 2, 1, 3])), integers([1, count * count, -1]), False)


def _embed_patches(layers: Layers, config: SiglipConfig, pixels: Node) -> Node:
    """The patches do not overlap, so their convolution is one matmul."""
    if spare := config.image_size % config.patch_size:  # A convolution never reaches these last rows and columns.
        pixels = op.slice(pixels, integers([0, 0]), integers([config.image_size - spare] * 2), integers([1, 1]))
    kernel = layers.tensor("patch_embedding.weight").transpose(0, 2, 3, 1).reshape(config.hidden_size, -1)
    offsets = layers.tensor("position_embedding.weight").astype(np.float32) + layers.tensor("patch_embedding.bias")
    patches = group_squares(pixels, config.image_size, config.patch_size, channels=3)
    return op.add(layers.matmul(patches, kernel), floats(offsets[None]))
