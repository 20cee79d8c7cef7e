"""The Llama decoder. It takes embeddings, and never learns which of them came from pictures."""

from typing import Any, Literal

import numpy as np
import openvino as ov
import openvino.opset13 as op
from numpy.typing import NDArray
from pydantic import BaseModel, model_validator

from .layers import Layers, Node, integers, matmul, parameter, split_heads
from .paged_attention import PagedAttention


class LlamaConfig(BaseModel, frozen=True):
    """Published configs leave out values that equal transformers' defaults, so those stand here."""

    model_type: Literal["llama"] = "llama"
    vocab_size: int = 32000
    hidden_size: int = 4096
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_type: Literal["default"] = "default"
    rope_scaling: None = None
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _lift_rope_parameters(cls, config: dict[str, Any]) -> dict[str, Any]:
        """transformers 5 saves them one level down."""
        return config | (config.get("rope_parameters") or {})

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def rotary_inputs(self, positions: NDArray[Any]) -> dict[str, NDArray[np.float32]]:
        """Computed outside the graph, where a 16-bit precision cannot round the angles."""
        frequencies = self.rope_theta ** -(np.arange(0, self.head_size, 2) / self.head_size)
        angles = np.outer(positions, np.tile(frequencies, 2))[:, None, None]  # [tokens, 1, 1, head_size]
        return {"cos": np.cos(angles).astype(np.float32), "sin": np.sin(angles).astype(np.float32)}


def decoder_graph(layers: Layers, config: LlamaConfig) -> ov.Model:
    """Packed [tokens, 1, hidden] embeddings to the final hidden states of `rows`, filling the KV cache on the way."""
    embeddings = parameter("embeddings", [-1, 1, config.hidden_size])
    cos, sin = (parameter(name, [-1, 1, 1, config.head_size]) for name in ("cos", "sin"))
    rows = parameter("rows", [-1], np.int32)
    attend = PagedAttention(config.kv_heads, config.head_size)

    def rotated(x: Node, heads: int) -> Node:
        x = split_heads(x, heads, config.head_size)
        half, step, axis = integers([config.head_size // 2]), integers([1]), integers([3])
        first = op.slice(x, integers([0]), half, step, axis)
        second = op.slice(x, half, integers([np.iinfo(np.int32).max]), step, axis)
        turned = op.concat([op.multiply(second, np.float32(-1)), first], -1)
        return op.add(op.multiply(x, cos), op.multiply(turned, sin))

    x = embeddings
    for index in range(config.num_hidden_layers):
        layer = layers.under(f"layers.{index}")
        normal = layer.rms_norm("input_layernorm", x, config.rms_norm_eps)
        query, key, value = (layer.linear(f"self_attn.{name}_proj", normal) for name in "qkv")
        mixed = attend(index, rotated(query, config.num_attention_heads), rotated(key, config.kv_heads), value)
        mixed = op.reshape(mixed, integers([-1, 1, config.num_attention_heads * config.head_size]), False)
        if index == config.num_hidden_layers - 1:  # all KV is written by now, so rows that nobody reads can go
            x, mixed = (op.gather(tensor, rows, integers(0)) for tensor in (x, mixed))
        x = op.add(x, layer.linear("self_attn.o_proj", mixed))
        normal = layer.rms_norm("post_attention_layernorm", x, config.rms_norm_eps)
        gated = op.multiply(op.swish(layer.linear("mlp.gate_proj", normal)), layer.linear("mlp.up_proj", normal))
        x = op.add(x, layer.linear("mlp.down_proj", gated))
    return ov.Model([layers.rms_norm("norm", x, config.rms_norm_eps)], [embeddings, cos, sin, rows, *attend.parameters])


def head_graph(matrix: NDArray[Any]) -> ov.Model:
    """[rows, hidden] to [rows, vocabulary] logits."""
    hidden = parameter("hidden", [-1, matrix.shape[1]])
    return ov.Model([matmul(hidden, matrix)], [hidden])
