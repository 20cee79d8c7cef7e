"""The decoder on our own kernels, over a paged KV cache in their layout."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from ..kernels.calls import Kernels, Sequences
from ..kernels.operation import Output, kernel_node
from .attention import Window
from .decoder import Decoder
from .kernel_layers import LayerNames, NormConfig, packed_layer, packed_norm
from .layers import Layers, parameter

_NAMES = LayerNames(
    "input_layernorm",
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.o_proj",
    "post_attention_layernorm",
    ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.down_proj",
)


def sequence_inputs(windows: Sequence[Window]) -> dict[str, NDArray[np.int32]]:
    positions = np.concatenate([np.arange(window.start, window.end) for window in windows])
    first_blocks = np.cumsum([0, *(len(window.blocks) for window in windows[:-1])])
    tables = np.repeat(first_blocks, [window.end - window.start for window in windows])
    fields = positions, positions + 1, tables, list(chain.from_iterable(window.blocks for window in windows))
    return {name: np.array(field, np.int32) for name, field in zip(Sequences._fields, fields, strict=True)}


class KernelDecoder:
    def __init__(self, decoder: Decoder, kernels: Kernels) -> None:
        self._decoder, self._kernels, config = decoder, kernels, decoder.config
        self._tensors, norm = Layers(decoder.weights, decoder.prefix, kernels), NormConfig("rms", config.rms_norm_eps)
        self._layers = []
        for layer in (self._tensors.under(f"layers.{index}") for index in range(config.num_hidden_layers)):
            names = (name for name in ("self_attn.q_norm", "self_attn.k_norm") if layer.has(f"{name}.weight"))
            head_norms = [packed_norm(layer, name, norm) for name in names]
            attention = kernels.attention(config.num_attention_heads, config.kv_heads, config.head_size, 16, head_norms)
            self._layers.append(packed_layer(layer, _NAMES, norm, attention))
        self.block_bytes = kernels.block_bytes(self._layers[0].attention)  # of one layer

    def graph(self, kv: NDArray[np.uint8]) -> ov.Model:
        """As `Decoder.graph`, with `sequence_inputs`. It reads and writes `kv`, which is [layers, blocks, bytes]."""
        config, layers = self._decoder.config, self._layers
        width, deep_features = config.hidden_size, self._decoder.deep_features

        def run(kernels: Kernels, output: Output, inputs: list[NDArray[Any]]) -> None:
            embeddings, cos, sin, rows, *fields = inputs
            x, *features = np.split(embeddings[:, 0], 1 + deep_features, axis=1)
            x, sequences, (kept, places) = x.copy(), Sequences(*fields), np.unique(rows, return_inverse=True)
            for index, added in enumerate(features):
                kernels.run_layers(layers[index : index + 1], x, sequences, (cos, sin), kv[index : index + 1])
                x += added
            if rest := layers[len(features) :]:
                kernels.run_layers(rest, x, sequences, (cos, sin), kv[len(features) :], kept)
            output([len(rows), 1, width])[:, 0] = x[places if rest else rows]

        parameters = [parameter("embeddings", [-1, 1, self._decoder.input_width])]
        parameters += [parameter(name, [-1, 1, 1, config.head_size]) for name in ("cos", "sin")]
        parameters += [parameter(name, [-1], np.int32) for name in ("rows", *Sequences._fields)]
        x = kernel_node(self._kernels, run, parameters, [-1, 1, width])
        return ov.Model([self._tensors.rms_norm("norm", x, config.rms_norm_eps)], parameters)
