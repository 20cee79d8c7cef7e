"""The layers of a vision transformer, as OpenVINO's operations or on our own kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import openvino.opset13 as op
from numpy.typing import NDArray

from ..configs.settings import Precision, is_int8
from ..kernels.calls import BLOCK_TOKENS, Kernels, Sequences
from ..kernels.operation import Output, kernel_node
from .kernel_layers import LayerNames, Norm, packed_layer
from .layers import Layers, Node, floats, integers, join_heads, rotate, split_heads
from .residual import residual_stream


class TowerShape(NamedTuple):
    names: LayerNames
    norm: Norm
    hidden_size: int
    heads: int
    rotation: Sequence[Node] = ()  # the cosines and sines of rotary positions, each [1, 1, patches, head_size]

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads


class Windows(NamedTuple):
    """For layers that attend within windows. Those at the edges are padded to the full size."""

    size: int  # in patches
    members: Node  # [windows, size]: the patches of each
    mask: Node  # [windows, 1, 1, size], added to the scores
    seats: Node  # [patches]: each one's place among all windows


class Tower(Protocol):
    def enter(self, x: Node) -> Node:
        """[1, patches, hidden], as the layers hold it."""

    def run(self, layers: Sequence[Layers], x: Node, windows: Windows | None = None) -> Node: ...

    def leave(self, x: Node) -> Node:
        """The reverse of `enter`."""


def tower_for(layers: Layers, precision: Precision, shape: TowerShape) -> Tower:
    return KernelTower(layers.kernels, precision, shape) if layers.kernels else GraphTower(precision, shape)


class GraphTower:
    def __init__(self, precision: Precision, shape: TowerShape) -> None:
        self._shape, self._stream = shape, residual_stream(precision, shape.norm, shape.hidden_size)

    def enter(self, x: Node) -> Node:
        return self._stream.enter(x)

    def run(self, layers: Sequence[Layers], x: Node, windows: Windows | None = None) -> Node:
        stream, names = self._stream, self._shape.names
        for layer in layers:
            parts = stream.read(layer, names.attention_norm, names.qkv, x)
            mixed = self._attend(parts if len(parts) == 3 else op.split(parts[0], 2, 3).outputs(), windows)
            x = op.add(x, stream.write(layer, names.out, join_heads(mixed, self._shape.hidden_size)))
            first, *gated = stream.read(layer, names.mlp_norm, names.up, x)
            activated = op.multiply(op.swish(first), *gated) if gated else stream.gelu(first)
            x = op.add(x, stream.write(layer, names.down, activated))
        return x

    def leave(self, x: Node) -> Node:
        return self._stream.leave(x)

    def _attend(self, parts: list[Node], windows: Windows | None) -> Node:
        """From queries, keys and values to [1, heads, patches, head_size]."""
        heads, head_size, rotation = self._shape.heads, self._shape.head_size, self._shape.rotation
        if not rotation:  # The scale then joins the query's layer, and costs no pass.
            parts[0] = op.multiply(parts[0], floats(head_size**-0.5))
        query, key, value = (split_heads(part, heads, head_size) for part in parts)
        if not rotation:
            return op.matmul(op.softmax(op.matmul(query, key, False, True), 3), value, False, False)
        query, key = (rotate(part, rotation[0], rotation[1], head_size) for part in (query, key))
        if not windows:
            return op.scaled_dot_product_attention(query, key, value)
        gathered = (op.gather(op.squeeze(x, integers([0])), windows.members, integers(1)) for x in (query, key, value))
        swap = integers([1, 0, 2, 3])  # to and from [windows, heads, patches, head_size]
        mixed = op.scaled_dot_product_attention(*(op.transpose(x, swap) for x in gathered), windows.mask)
        in_a_row = op.reshape(op.transpose(mixed, swap), integers([1, heads, -1, head_size]), False)
        return op.gather(in_a_row, windows.seats, integers(2))


class KernelTower:
    def __init__(self, kernels: Kernels, precision: Precision, shape: TowerShape) -> None:
        self._kernels, self._shape = kernels, shape
        self._attention = kernels.attention(shape.heads, shape.heads, shape.head_size, 8 if is_int8(precision) else 16)

    def enter(self, x: Node) -> Node:
        return x

    def run(self, layers: Sequence[Layers], x: Node, windows: Windows | None = None) -> Node:
        window_size = windows.size if windows else 0
        packed = [packed_layer(layer, self._shape.names, self._shape.norm, self._attention) for layer in layers]

        def run(kernels: Kernels, output: Output, inputs: list[NDArray[Any]]) -> None:
            given, *rotation = inputs
            window_of = rotation.pop() // window_size if window_size else np.zeros(given.shape[1], np.int32)
            (result := output(given.shape))[:] = given
            kernels.run_layers(packed, result, _within(window_of), rotation)

        inputs = [x, *self._shape.rotation, *([windows.seats] if windows else [])]
        return kernel_node(self._kernels, run, inputs, list(x.get_output_partial_shape(0)))

    def leave(self, x: Node) -> Node:
        return x


def _within(window_of: NDArray[np.int32]) -> Sequences:
    """Each window as a sequence, in which every patch sees all the others."""
    sizes = np.bincount(window_of)
    positions = np.empty_like(window_of)
    positions[np.argsort(window_of, kind="stable")] = np.arange(len(window_of)) - np.repeat(
        sizes.cumsum() - sizes, sizes
    )
    blocks = -(-sizes // BLOCK_TOKENS)
    fields = positions, sizes[window_of], (blocks.cumsum() - blocks)[window_of], np.arange(blocks.sum())
    return Sequences(*(field.astype(np.int32) for field in fields))
