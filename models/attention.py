"""What a decoder asks of attention, and the plain kind that needs no special operation."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
import openvino.opset13 as op

from ..kernels.calls import Segment
from .layers import ELEMENT_TYPES, Node, integers, parameter


class Window(NamedTuple):
    """Tokens `start` to `end` of one sequence, and the blocks that hold its KV up to `end`."""

    start: int
    end: int
    blocks: Sequence[int]
    segments: Sequence[Segment] = ()  # for recurrent layers, with their ends as places in the sequence


def packed_segments(windows: Sequence[Window]) -> list[Segment]:
    """Those of all windows, with their ends as places among the step's tokens."""
    firsts = accumulate((window.end - window.start for window in windows), initial=0)
    return [
        segment._replace(end=first + segment.end - window.start)
        for window, first in zip(windows, firsts, strict=False)
        for segment in window.segments
    ]


class Attention(Protocol):
    """Adds attention layers to one graph, and collects the inputs and outputs that they need."""

    parameters: list[Node]
    results: list[Node]

    def attend(self, layer: int, query: Node, key: Node, value: Node) -> Node:
        """Each, and the result, is [tokens, ...] with its heads in order."""


def cache_names(layer: int) -> tuple[str, str]:
    return f"key_cache.{layer}", f"value_cache.{layer}"


class PlainAttention:
    """For one window. Its past goes in as [1, kv_heads, past, head_size], and its own keys and values come out."""

    def __init__(self, heads: int, kv_heads: int, head_size: int, kv_dtype: np.dtype[Any]) -> None:
        self._shape = [kv_heads, heads // kv_heads, head_size]
        self._kv_type = ELEMENT_TYPES[kv_dtype.name]
        mask = parameter("mask", [-1, -1])  # [tokens, past + tokens], added to the scores
        self._mask = op.tile(mask, integers([1, 1, heads // kv_heads, 1]))
        self.parameters, self.results = [mask], list[Node]()

    def attend(self, layer: int, query: Node, key: Node, value: Node) -> Node:
        kv_heads, group, head_size = self._shape
        whole = []
        for name, new in zip(cache_names(layer), (key, value), strict=True):
            self.parameters.append(parameter(name, [1, kv_heads, -1, head_size], self._kv_type))
            self.results.append(_regroup(new, [1, -1, kv_heads, head_size], [0, 2, 1, 3]))
            whole.append(op.concat([op.convert(self.parameters[-1], np.float32), self.results[-1]], 2))
        # The heads that share a KV head go one below the other, so that no KV has to be repeated.
        stacked = _regroup(query, [-1, kv_heads, group, head_size], [1, 2, 0, 3])
        stacked = op.reshape(stacked, integers([1, kv_heads, -1, head_size]), False)
        mixed = op.scaled_dot_product_attention(stacked, *whole, self._mask, causal=False)
        return _regroup(mixed, [kv_heads, group, -1, head_size], [2, 0, 1, 3])


def _regroup(x: Node, shape: list[int], order: list[int]) -> Node:
    return op.transpose(op.reshape(x, integers(shape), False), integers(order))
