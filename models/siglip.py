"""The SigLIP vision transformer."""

from typing import Literal

import numpy as np
import openvino.opset13 as op
from pydantic import BaseModel

from ..configs.settings import Precision
from .kernel_layers import LayerNames, NormConfig
from .layers import Layers, Node, floats, integers
from .tower import TowerShape, tower_for

_QKV = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
_NAMES = LayerNames("layer_norm1", _QKV, "self_attn.out_proj", "layer_norm2", ("mlp.fc1",), "mlp.fc2")


class SiglipConfig(BaseModel, frozen=True):
    """Published configs leave out values that equal transformers' defaults, so those stand here."""

    hidden_size: int = 1152
    num_hidden_layers: int = 12
    num_attention_heads: int = 16
    image_size: int = 224
    patch_size: int = 32
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


def siglip(layers: Layers, config: SiglipConfig, precision: Precision, pixels: Node) -> Node:
    """Normalised [edge, edge, 3] pixels to [1, patches, hidden]."""
    norm = NormConfig("layer", config.layer_norm_eps)
    tower = tower_for(layers, precision, TowerShape(_NAMES, norm, config.hidden_size, config.num_attention_heads))
    x = tower.enter(_embed_patches(layers.under("embeddings"), config, pixels))
    x = tower.run([layers.under(f"encoder.layers.{index}") for index in range(config.num_hidden_layers)], x)
    return layers.layer_norm("post_layernorm", tower.leave(x), config.layer_norm_eps)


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
