"""The decoder on our own kernels, over a paged KV cache in their layout."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from ..kernels.calls import Kernels, Segment, Sequences
from ..kernels.operation import Output, kernel_node
from .attention import Window
from .decoder import Decoder
from .layers import parameter


def sequence_inputs(windows: Sequence[Window]) -> dict[str, NDArray[np.int32]]:
    positions = np.concatenate([np.arange(window.start, window.end) for window in windows])
    first_blocks = np.cumsum([0, *(len(window.blocks) for window in windows[:-1])])
    tables = np.repeat(first_blocks, [window.end - window.start for window in windows])
    fields = positions, positions + 1, tables, list(chain.from_iterable(window.blocks for window in windows))
    return {name: np.array(field, np.int32) for name, field in zip(Sequences._fields, fields, strict=True)}


class KernelDecoder:
    def __init__(self, decoder: Decoder, kernels: Kernels) -> None:
        self._decoder, self._kernels, self._layers = decoder, kernels, decoder.packed_layers(kernels)
        self.block_bytes = kernels.block_bytes(next(it.attention for it in self._layers if it.attention.heads))
        self.segments: list[Segment] = []  # The caller changes this very list before each run of the graph.

    def graph(self, kv: NDArray[np.uint8]) -> ov.Model:
        """As `Decoder.graph`, with `sequence_inputs`. It reads and writes `kv`: [kv_layers, blocks, bytes]."""
        config, layers, segments = self._decoder.config, self._layers, self.segments
        width, deep_features = config.hidden_size, self._decoder.deep_features

        def run(kernels: Kernels, output: Output, inputs: list[NDArray[Any]]) -> None:
            embeddings, cos, sin, rows, *fields = inputs
            x, *features = np.split(embeddings[:, 0], 1 + deep_features, axis=1)
            x, sequences, (kept, places) = x.copy(), Sequences(*fields), np.unique(rows, return_inverse=True)
            for index, added in enumerate(features):
                kernels.run_layers(layers[index : index + 1], x, sequences, (cos, sin), kv[index : index + 1])
                x += added
            if rest := layers[len(features) :]:
                kernels.run_layers(rest, x, sequences, (cos, sin), kv[len(features) :], kept, segments)
            output([len(rows), 1, width])[:, 0] = x[places if rest else rows]

        parameters = [parameter("embeddings", [-1, 1, self._decoder.input_width])]
        parameters += [parameter(name, [-1, 1, 1, config.head_size]) for name in ("cos", "sin")]
        parameters += [parameter(name, [-1], np.int32) for name in ("rows", *Sequences._fields)]
        x = kernel_node(self._kernels, run, parameters, [-1, 1, width])
        return ov.Model([self._decoder.final_norm(x)], parameters)
