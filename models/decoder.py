"""The decoder of Llama, Qwen2 and Qwen3. It takes embeddings, and never learns which of them came from pictures."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import openvino as ov
import openvino.opset13 as op
from numpy.typing import NDArray
from pydantic import BaseModel, model_validator

from ..kernels.calls import Kernels
from .attention import Attention
from .layers import Layers, Node, integers, parameter, rotate, split_heads
from .rotary import Rotary
from .weights import Weights


class DecoderConfig(BaseModel, frozen=True):
    """Published configs leave out values that equal transformers' defaults, so Llama's stand here."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_scaling: Rotary
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu"] = "silu"
    use_sliding_window: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _gather_rope_parameters(cls, config: dict[str, Any]) -> dict[str, Any]:
        """transformers 5 saves them together, and 4 apart."""
        theta = {"rope_theta": config["rope_theta"]} if "rope_theta" in config else {}
        rope = theta | (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})
        return config | {"rope_scaling": rope}

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


@dataclass(frozen=True)
class Decoder:
    """Biases, and norms of queries and keys, are used wherever the weights have them."""

    weights: Weights
    prefix: str
    config: DecoderConfig
    # An embedding holds this many more hidden states, added after the first layers. They are zero for text.
    deep_features: int = 0

    @property
    def input_width(self) -> int:
        return self.config.hidden_size * (1 + self.deep_features)

    @property
    def token_embeddings(self) -> NDArray[Any]:
        return self.weights[f"{self.prefix}embed_tokens.weight"]

    def digest(self) -> str:
        return self.weights.digest((self.prefix, "lm_head."), [self.config.model_dump(), self.deep_features])

    def graph(self, attention: Attention) -> ov.Model:
        """Packed [tokens, 1, input_width] embeddings to the final hidden states of `rows`, and what attention adds."""
        config, layers = self.config, Layers(self.weights, self.prefix)
        embeddings = parameter("embeddings", [-1, 1, self.input_width])
        cos, sin = (parameter(name, [-1, 1, 1, config.head_size]) for name in ("cos", "sin"))
        rows = parameter("rows", [-1], np.int32)
        x, *features = op.split(embeddings, 2, 1 + self.deep_features).outputs()

        def heads(layer: Layers, name: str, normal: Node, count: int) -> Node:
            split = split_heads(layer.linear(f"{name}_proj", normal), count, config.head_size)
            if layer.has(f"{name}_norm.weight"):
                split = layer.rms_norm(f"{name}_norm", split, config.rms_norm_eps)
            return rotate(split, cos, sin, config.head_size)

        for index in range(config.num_hidden_layers):
            layer, projections = layers.under(f"layers.{index}"), layers.under(f"layers.{index}.self_attn")
            normal = layer.rms_norm("input_layernorm", x, config.rms_norm_eps)
            query = heads(projections, "q", normal, config.num_attention_heads)
            key = heads(projections, "k", normal, config.kv_heads)
            mixed = attention.attend(index, query, key, projections.linear("v_proj", normal))
            mixed = op.reshape(mixed, integers([-1, 1, config.num_attention_heads * config.head_size]), False)
            if index == config.num_hidden_layers - 1:  # all KV is written by now, so rows that nobody reads can go
                x, mixed, *features = (op.gather(tensor, rows, integers(0)) for tensor in (x, mixed, *features))
            x = op.add(x, projections.linear("o_proj", mixed))
            x = op.add(x, layer.gated_mlp("mlp", layer.rms_norm("post_attention_layernorm", x, config.rms_norm_eps)))
            if features:
                x = op.add(x, features.pop(0))
        hidden = layers.rms_norm("norm", x, config.rms_norm_eps)
        return ov.Model([hidden, *attention.results], [embeddings, cos, sin, rows, *attention.parameters])

    def head_graph(self, kernels: Kernels | None = None) -> ov.Model:
        """[rows, hidden] to [rows, vocabulary] logits."""
        is_tied = self.config.tie_word_embeddings and "lm_head.weight" not in self.weights
        hidden = parameter("hidden", [-1, self.config.hidden_size])
        matrix = self.token_embeddings if is_tied else self.weights["lm_head.weight"]
        return ov.Model([Layers(self.weights, "", kernels).matmul(hidden, matrix)], [hidden])
