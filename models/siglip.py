"""The SigLIP vision transformer."""

from typing import Literal

import numpy as np
import openvino.opset13 as op
from pydantic import BaseModel

from ..configs.settings import Precision
from .layers import Layers, Node, floats, integers, join_heads, split_heads
from .residual import Norm, residual_stream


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
    stream = residual_stream(precision, Norm("layer", config.layer_norm_eps), config.hidden_size)
    x = stream.enter(_embed_patches(layers.under("embeddings"), config, pixels))
    for index in range(config.num_hidden_layers):
        layer = layers.under(f"encoder.layers.{index}")
        projections = stream.read(layer, "layer_norm1", [f"self_attn.{name}_proj" for name in "qkv"], x)
        x = op.add(x, stream.write(layer, "self_attn.out_proj", _attention(config, *projections)))
        [widened] = stream.read(layer, "layer_norm2", ["mlp.fc1"], x)
        x = op.add(x, stream.write(layer, "mlp.fc2", stream.gelu(widened)))
    return layers.layer_norm("post_layernorm", stream.leave(x), config.layer_norm_eps)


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


def _attention(config: SiglipConfig, query: Node, key: Node, value: Node) -> Node:
    heads, head_size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    query = op.multiply(query, floats(head_size**-0.5))  # Here it joins the query's layer, and costs no pass.
    query, key, value = (split_heads(x, heads, head_size) for x in (query, key, value))
    mixed = op.matmul(op.softmax(op.matmul(query, key, False, True), 3), value, False, False)
    return join_heads(mixed, config.hidden_size)
