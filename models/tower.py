"""The layers of a vision transformer: in OpenVINO's floats, in its int8, or on our own kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import openvino.opset13 as op
from numpy.typing import NDArray

from ..configs.settings import Precision, is_int8
from ..kernels.calls import BLOCK_TOKENS, Floats, Kernels, Sequences
from ..kernels.operation import Output, kernel_node
from .kernel_layers import LayerNames, NormConfig, packed_layer
from .layers import Layers, Node, floats, integers, join_heads, rms_normal, rotate, split_heads

_CLIP_DEVIATIONS = 4.5  # A standard normal passes this once in 150,000 values.


class TowerShape(NamedTuple):
    names: LayerNames
    norm: NormConfig
    hidden_size: int
    heads: int
    rotation: Sequence[Node] = ()  # the cosines and sines of rotary positions, each [1, 1, patches, head_size]

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads


class PatchWindows(NamedTuple):
    """For layers that attend within windows. Those at the edges are padded to the full size."""

    size: int  # in patches
    members: Node  # [windows, size]: the patches of each
    mask: Node  # [windows, 1, 1, size], added to the scores
    seats: Node  # [patches]: each one's place among all windows


class Tower:
    """In OpenVINO's floats. Each layer reads from the residual stream, and adds its result to it."""

    _gelu_kind = "tanh"

    def __init__(self, shape: TowerShape) -> None:
        self._shape = shape

    def enter(self, x: Node) -> Node:
        """Turns [1, patches, hidden] into the form in which this tower holds the stream."""
        return x

    def run(self, layers: Sequence[Layers], x: Node, windows: PatchWindows | None = None) -> Node:
        names = self._shape.names
        for layer in layers:
            parts = self._read(layer, names.attention_norm, names.qkv, x)
            mixed = self._attend(parts if len(parts) == 3 else op.split(parts[0], 2, 3).outputs(), windows)
            x = op.add(x, self._write(layer, names.out, join_heads(mixed, self._shape.hidden_size)))
            first, *gated = self._read(layer, names.mlp_norm, names.up, x)
            activated = op.multiply(op.swish(first), *gated) if gated else op.gelu(first, self._gelu_kind)
            x = op.add(x, self._write(layer, names.down, activated))
        return x

    def leave(self, x: Node) -> Node:
        """The reverse of `enter`."""
        return x

    def _read(self, layer: Layers, norm: str, linears: Sequence[str], x: Node) -> list[Node]:
        """The stream through a norm, and then through each of the linear layers."""
        kind, epsilon = self._shape.norm
        normal = (layer.layer_norm if kind == "layer" else layer.rms_norm)(norm, x, epsilon)
        return [layer.linear(name, normal) for name in linears]

    def _write(self, layer: Layers, linear: str, x: Node) -> Node:
        """A linear layer whose result is to be added to the stream."""
        return layer.linear(linear, x)

    def _attend(self, parts: list[Node], windows: PatchWindows | None) -> Node:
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


class Int8Tower(Tower):
    """In OpenVINO's int8. It needs no calibration data, and no scale spans two tokens.

    A few huge channels would ruin int8, so the stream is held rotated, which spreads them over all channels. The
    rotation is folded into the weights and keeps means and lengths, so norms work as before. Their output is then close
    to a standard normal whatever the picture, and one fixed scale suits it. AMX takes only such a fixed scale.

    What `_write` takes has no such bound. With `writes_int8` the plugin scales it as it goes, by token and group of
    channels. That is slower than native bf16, so there these layers stay in bf16.
    """

    _gelu_kind = "erf"  # The two kinds differ by 0.0005 at most, which is lost in int8's rounding, and this is faster.

    def __init__(self, shape: TowerShape, writes_int8: bool) -> None:
        super().__init__(shape)
        self._writes_int8, hidden_size = writes_int8, shape.hidden_size
        # A circular convolution with a chirp. A gain of 1 at every frequency makes it a rotation, and a phase of 0 at
        # frequency 0 keeps means.
        frequencies = np.arange(hidden_size // 2 + 1)
        self._chirp = np.exp(2j * np.pi * frequencies**2 / hidden_size).astype(np.complex64)
        self._chirp[-1] = 1  # The highest frequency of real values has no phase.
        self._rotation = self._rotate(np.eye(hidden_size, dtype=np.float32))

    def enter(self, x: Node) -> Node:
        # Not the constant of `leave`: given one for both directions, the CPU plugin returns garbage in f32.
        return op.matmul(x, floats(np.ascontiguousarray(self._rotation.T)), False, True)

    def _read(self, layer: Layers, norm: str, linears: Sequence[str], x: Node) -> list[Node]:
        kind, epsilon = self._shape.norm
        normal = op.mvn(x, integers([-1]), True, epsilon, "inside_sqrt") if kind == "layer" else rms_normal(x, epsilon)
        limits = floats(-_CLIP_DEVIATIONS), floats(_CLIP_DEVIATIONS * 127 / 128)
        steps = op.fake_quantize(normal, *limits, *limits, 256)
        gain, shift = _weight_and_bias(layer, norm)
        outputs = []
        for weight, bias in (_weight_and_bias(layer, name) for name in linears):
            folded = weight * gain
            if kind == "layer":  # The input's mean is 0, so this changes no result, and frees some of int8's range.
                folded -= folded.mean(1, keepdims=True)
            product = layer.matmul(steps, self._rotate(folded), int8=True)
            outputs.append(op.add(product, floats(bias + weight @ shift)))
        return outputs

    def _write(self, layer: Layers, linear: str, x: Node) -> Node:
        weight, bias = _weight_and_bias(layer, linear)
        rotated: NDArray[Any] = self._rotate(np.ascontiguousarray(weight.T)).T
        product = layer.matmul(
            x, rotated if self._writes_int8 else rotated.astype(ml_dtypes.bfloat16), self._writes_int8
        )
        return op.add(product, floats(self._rotate(bias)))

    def leave(self, x: Node) -> Node:
        return op.matmul(x, floats(self._rotation), False, True)

    def _rotate(self, values: Floats) -> Floats:
        """Along the last axis."""
        return np.fft.irfft(np.fft.rfft(values) * self._chirp, self._shape.hidden_size).astype(np.float32, copy=False)


class KernelTower(Tower):
    """On our own kernels, where one operation runs a whole stack of layers."""

    def __init__(self, kernels: Kernels, precision: Precision, shape: TowerShape) -> None:
        super().__init__(shape)
        self._kernels = kernels
        self._attention = kernels.attention(shape.heads, shape.heads, shape.head_size, 8 if is_int8(precision) else 16)

    def run(self, layers: Sequence[Layers], x: Node, windows: PatchWindows | None = None) -> Node:
        window_size = windows.size if windows else 0
        packed = [packed_layer(layer, self._shape.names, self._shape.norm, self._attention) for layer in layers]

        def run(kernels: Kernels, output: Output, inputs: list[NDArray[Any]]) -> None:
            given, *rotation = inputs
            window_of = rotation.pop() // window_size if window_size else np.zeros(given.shape[1], np.int32)
            (result := output(given.shape))[:] = given
            kernels.run_layers(packed, result, _within(window_of), rotation)

        inputs = [x, *self._shape.rotation, *([windows.seats] if windows else [])]
        return kernel_node(self._kernels, run, inputs, list(x.get_output_partial_shape(0)))


def tower_for(layers: Layers, precision: Precision, shape: TowerShape) -> Tower:
    if layers.kernels:
        return KernelTower(layers.kernels, precision, shape)
    return Int8Tower(shape, writes_int8=precision == "int8-f32") if is_int8(precision) else Tower(shape)


def _weight_and_bias(layer: Layers, name: str) -> tuple[Floats, Floats]:
    return layer.tensor(f"{name}.weight").astype(np.float32), layer.bias(name)


def _within(window_of: NDArray[np.int32]) -> Sequences:
    """Each window as a sequence, in which every patch sees all the others."""
    sizes = np.bincount(window_of)
    positions = np.empty_like(window_of)
    window_starts = np.repeat(sizes.cumsum() - sizes, sizes)
    positions[np.argsort(window_of, kind="stable")] = np.arange(len(window_of)) - window_starts
    blocks = -(-sizes // BLOCK_TOKENS)
    fields = positions, sizes[window_of], (blocks.cumsum() - blocks)[window_of], np.arange(blocks.sum())
    return Sequences(*(field.astype(np.int32) for field in fields))
