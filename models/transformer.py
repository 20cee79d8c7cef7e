"""The decoder of Llama, Qwen2 and Qwen3. A family whose layers mix tokens in another way overrides that part."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import openvino as ov
import openvino.opset13 as op
from numpy.typing import NDArray

from ..kernels import library
from ..kernels.calls import GROUP, Floats, Kernels
from . import int4
from .attention import Attention
from .decoder import DecoderConfig
from .delta_rule import Recurrence
from .kernel_layers import LayerNames, NormConfig, channel_factors, packed_layer, packed_norm
from .layers import Layers, Node, integers, parameter, rotate, split_heads
from .weights import Weights

LAYER_NAMES = LayerNames(
    "input_layernorm",
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.o_proj",
    "post_attention_layernorm",
    ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.down_proj",
)
_HEAD = "lm_head.weight"
# These get 8 bits among int4 layers. The head's errors go straight into the logits. The attention reads a few huge
# channels through tiny weights, which the step of 4 bits would drown.
_SENSITIVE = _HEAD, *(f"{name}.weight" for name in LAYER_NAMES.qkv)


class Mixing(NamedTuple):
    """What the layers of one graph mix their tokens with."""

    attention: Attention
    recurrence: Recurrence
    cos: Node
    sin: Node


class Transformer:
    """A `Decoder`. Biases, and norms of queries and keys, are used wherever the weights have them."""

    _gain_offset = 0.0

    def __init__(self, weights: Weights, prefix: str, config: DecoderConfig, deep_features: int = 0) -> None:
        self.weights, self._prefix, self.config, self.deep_features = weights, prefix, config, deep_features
        self._norm = NormConfig("rms", config.rms_norm_eps)

    @property
    def input_width(self) -> int:
        return self.config.hidden_size * (1 + self.deep_features)

    @property
    def token_embeddings(self) -> NDArray[Any]:
        return self.weights[f"{self._prefix}embed_tokens.weight"]

    @property
    def kv_layers(self) -> int:
        return self.config.num_hidden_layers

    @property
    def state_floats(self) -> int:
        return 0

    def digest(self) -> str:
        coding = ["int4", int4.VERSION] if self.weights.asked_format == "int4" else []
        return self.weights.digest((self._prefix, "lm_head."), [self.config.model_dump(), self.deep_features, *coding])

    def convert(self) -> None:
        if self.weights.asked_format == "int4" and not self.weights.codes:
            self.weights.codes = int4.converted(self.digest(), list(self._coded_matrices()), self.weights.map_bytes)

    def graph(self, attention: Attention, recurrence: Recurrence) -> ov.Model:
        config, layers = self.config, self._layers()
        embeddings = parameter("embeddings", [-1, 1, self.input_width])
        cos, sin = (parameter(name, [-1, 1, 1, config.head_size]) for name in ("cos", "sin"))
        rows, mixing = parameter("rows", [-1], np.int32), Mixing(attention, recurrence, cos, sin)
        x, *features = op.split(embeddings, 2, 1 + self.deep_features).outputs()
        for index in range(config.num_hidden_layers):
            layer = layers.under(f"layers.{index}")
            mixed, out = self._mix(index, layer, layer.rms_norm("input_layernorm", x, config.rms_norm_eps), mixing)
            if index == config.num_hidden_layers - 1:  # all KV is written by now, so rows that nobody reads can go
                x, mixed, *features = (op.gather(tensor, rows, integers(0)) for tensor in (x, mixed, *features))
            x = op.add(x, layer.linear(out, mixed))
            x = op.add(x, layer.gated_mlp("mlp", layer.rms_norm("post_attention_layernorm", x, config.rms_norm_eps)))
            if features:
                x = op.add(x, features.pop(0))
        return ov.Model([self.final_norm(x), *attention.results], [embeddings, cos, sin, rows, *attention.parameters])

    def packed_layers(self, kernels: Kernels) -> list[library.Layer]:
        layers = (self._layers(kernels).under(f"layers.{index}") for index in range(self.config.num_hidden_layers))
        return [self._packed_layer(index, layer, kernels) for index, layer in enumerate(layers)]

    def final_norm(self, x: Node) -> Node:
        return self._layers().rms_norm("norm", x, self.config.rms_norm_eps)

    def head_graph(self, kernels: Kernels | None = None) -> ov.Model:
        hidden, matrix = parameter("hidden", [-1, self.config.hidden_size]), self.weights.codes.get(_HEAD)
        return ov.Model([Layers(self.weights, "", kernels).matmul(hidden, matrix or self._head)], [hidden])

    def _mix(self, index: int, layer: Layers, normal: Node, mixing: Mixing) -> tuple[Node, str]:
        """A layer's [tokens, 1, channels] before its output projection, and that projection's name."""
        config, projections = self.config, layer.under("self_attn")

        def heads(name: str, count: int) -> Node:
            split = split_heads(projections.linear(f"{name}_proj", normal), count, config.head_size)
            if projections.has(f"{name}_norm.weight"):
                split = projections.rms_norm(f"{name}_norm", split, config.rms_norm_eps)
            return rotate(split, mixing.cos, mixing.sin, config.head_size)

        query, key = heads("q", config.num_attention_heads), heads("k", config.kv_heads)
        mixed = mixing.attention.attend(index, query, key, projections.linear("v_proj", normal))
        return self._in_a_row(mixed), LAYER_NAMES.out

    def _packed_layer(self, index: int, layer: Layers, kernels: Kernels) -> library.Layer:
        config = self.config
        names = (name for name in ("self_attn.q_norm", "self_attn.k_norm") if layer.has(f"{name}.weight"))
        head_norms = [packed_norm(layer, name, self._norm) for name in names]
        attention = kernels.attention(config.num_attention_heads, config.kv_heads, config.head_size, 16, head_norms)
        return packed_layer(layer, LAYER_NAMES, self._norm, attention)

    def _in_a_row(self, heads: Node) -> Node:
        return op.reshape(heads, integers([-1, 1, self.config.num_attention_heads * self.config.head_size]), False)

    def _layers(self, kernels: Kernels | None = None) -> Layers:
        return Layers(self.weights, self._prefix, kernels, self._gain_offset)

    @property
    def _head(self) -> NDArray[Any]:
        is_tied = self.config.tie_word_embeddings and _HEAD not in self.weights
        return self.token_embeddings if is_tied else self.weights[_HEAD]

    def _is_coded(self, name: str) -> bool:
        shape = self.weights[name].shape
        return name.startswith(f"{self._prefix}layers.") and len(shape) == 2 and not shape[1] % GROUP

    def _coded_matrices(self) -> Iterator[int4.Matrix]:
        """An MLP's huge channels are shrunk first, as for our kernels, which changes nothing that it computes."""

        @cache
        def row_lengths(mlp: str) -> Floats:
            matrices = (self.weights[f"{mlp}.{name}_proj.weight"] for name in ("gate", "up"))
            return np.array([np.linalg.norm(it.astype(np.float32), axis=1) for it in matrices])

        @cache
        def factors(mlp: str) -> Floats:
            return channel_factors(row_lengths(mlp))

        def input_sizes(name: str, matrix: NDArray[Any]) -> Floats:
            mlp, is_down, _ = name.partition(".down_proj.")
            return row_lengths(mlp)[0] * row_lengths(mlp)[1] if is_down else int4.guessed_input_sizes(matrix)

        def rows(name: str, matrix: NDArray[Any], which: slice) -> Floats:
            piece, (mlp, _, part) = matrix[which].astype(np.float32), name.removesuffix("_proj.weight").rpartition(".")
            parts = [f"{mlp}.{it}_proj.weight" for it in ("up", "down")]
            if name in parts and all(map(self._is_coded, parts)) and f"{mlp}.up_proj.bias" not in self.weights:
                return piece / factors(mlp)[which, None] if part == "up" else piece * factors(mlp)
            return piece

        matrices = {name: self.weights[name] for name in filter(self._is_coded, self.weights.names)}
        for name, matrix in (matrices | ({} if self._head.shape[1] % GROUP else {_HEAD: self._head})).items():
            bits = 8 if name.endswith(_SENSITIVE) else 4
            yield int4.Matrix(name, matrix.shape, bits, partial(rows, name, matrix), partial(input_sizes, name, matrix))
