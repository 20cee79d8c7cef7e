"""Attention over a paged KV cache. The only module that touches OpenVINO's private operation for it."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as op
from numpy.typing import NDArray

from .attention import Window, cache_names
from .layers import Node, floats, integers, parameter

_VECTOR_INPUTS = ("past_lens", "subsequence_begins", "block_indices", "block_indices_begins")


def window_inputs(windows: Sequence[Window]) -> dict[str, NDArray[Any]]:
    vectors = (
        [window.start for window in windows],
        np.cumsum([0, *(window.end - window.start for window in windows)]),
        list(chain.from_iterable(window.blocks for window in windows)),
        np.cumsum([0, *(len(window.blocks) for window in windows)]),
    )
    inputs = {name: np.array(vector, np.int32) for name, vector in zip(_VECTOR_INPUTS, vectors, strict=True)}
    return inputs | {"max_context_len": np.array(max(window.end for window in windows), np.int32)}


class PagedAttention:
    """For many windows at once, over caches that it reads and writes in place."""

    def __init__(self, kv_heads: int, head_size: int) -> None:
        self._kv_heads, self._head_size = kv_heads, head_size
        self._vectors = [parameter(name, [-1], np.int32) for name in _VECTOR_INPUTS]
        self._max_context = parameter("max_context_len", [], np.int32)
        self.parameters = [*self._vectors, self._max_context]
        self.results: list[Node] = []
        self._common = [  # inputs that all layers share
            *self._vectors,
            floats(head_size**-0.5),
            integers(0),  # no sliding window
            floats([]),  # no ALiBi
            self._max_context,
            # The rest switch off scores, cache rotation, sparse attention, sinks, eviction and custom masks.
            *(integers([]) for _ in range(3)),
            *(floats([]) for _ in range(2)),
            *(integers(0) for _ in range(2)),
            floats(np.zeros((0, 0, 0, 0))),
            integers(0),
            *(integers([]) for _ in range(4)),
            op.constant(np.zeros(0, np.uint8)),
            integers([]),
        ]

    def attend(self, layer: int, query: Node, key: Node, value: Node) -> Node:
        caches = [parameter(name, [-1] * 4, ov.Type.dynamic) for name in cache_names(layer)]
        self.parameters += caches
        inputs = [*(op.reshape(x, integers([0, -1]), True) for x in (query, key, value)), *caches, *self._common]
        node = ov.op._PagedAttentionExtension([x.output(0) for x in inputs])
        for part in "kv":
            node.get_rt_info()[f"num_{part}_heads"] = self._kv_heads
            node.get_rt_info()[f"{part}_head_size"] = self._head_size
        return node.output(0)
