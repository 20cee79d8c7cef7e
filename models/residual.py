"""How a vision transformer reads from its residual stream and writes to it, in OpenVINO's floats or in its int8."""

from collections.abc import Sequence
from typing import Any, Protocol

import ml_dtypes
import numpy as np
import openvino.opset13 as op
from numpy.typing import NDArray

from ..configs.settings import Precision, is_int8
from .kernel_layers import Norm
from .layers import Layers, Node, floats, integers, rms_normal

Floats = NDArray[np.float32]

_CLIP_DEVIATIONS = 4.5  # A standard normal passes this once in 150,000 values.


class Stream(Protocol):
    def enter(self, x: Node) -> Node:
        """[1, patches, hidden], as the stream holds it."""

    def read(self, layer: Layers, norm: str, linears: Sequence[str], x: Node) -> list[Node]:
        """The stream through a norm, and then through each of the linear layers."""

    def gelu(self, x: Node) -> Node:
        """The kind that tanh defines."""

    def write(self, layer: Layers, linear: str, x: Node) -> Node:
        """A linear layer whose result is to be added to the stream."""

    def leave(self, x: Node) -> Node:
        """The reverse of `enter`."""


def residual_stream(precision: Precision, norm: Norm, hidden_size: int) -> Stream:
    if is_int8(precision):
        return Int8Stream(norm, hidden_size, writes_int8=precision == "int8-f32")
    return FloatStream(norm)


class FloatStream:
    def __init__(self, norm: Norm) -> None:
        self._norm = norm

    def enter(self, x: Node) -> Node:
        return x

    def read(self, layer: Layers, norm: str, linears: Sequence[str], x: Node) -> list[Node]:
        normal = (layer.layer_norm if self._norm.kind == "layer" else layer.rms_norm)(norm, x, self._norm.epsilon)
        return [layer.linear(name, normal) for name in linears]

    def gelu(self, x: Node) -> Node:
        return op.gelu(x, "tanh")

    def write(self, layer: Layers, linear: str, x: Node) -> Node:
        return layer.linear(linear, x)

    def leave(self, x: Node) -> Node:
        return x


class Int8Stream:
    """It needs no calibration data, and no scale spans two tokens.

    A few huge channels would ruin int8, so the stream is held rotated, which spreads them over all channels. The
    rotation is folded into the weights and keeps means and lengths, so norms work as before. Their output is then close
    to a standard normal whatever the picture, and one fixed scale suits it. AMX takes only such a fixed scale.

    What `write` takes has no such bound. With `writes_int8` the plugin scales it as it goes, by token and group of
    channels. That is slower than native bf16, so there these layers stay in bf16.
    """

    def __init__(self, norm: Norm, hidden_size: int, writes_int8: bool) -> None:
        self._norm, self._hidden_size, self._writes_int8 = norm, hidden_size, writes_int8
        # A circular convolution with a chirp. A gain of 1 at every frequency makes it a rotation, and a phase of 0 at
        # frequency 0 keeps means.
        frequencies = np.arange(hidden_size // 2 + 1)
        self._chirp = np.exp(2j * np.pi * frequencies**2 / hidden_size).astype(np.complex64)
        self._chirp[-1] = 1  # The highest frequency of real values has no phase.
        self._rotation = self._rotate(np.eye(hidden_size, dtype=np.float32))

    def enter(self, x: Node) -> Node:
        # Not the constant of `leave`: given one for both directions, the CPU plugin returns garbage in f32.
        return op.matmul(x, floats(np.ascontiguousarray(self._rotation.T)), False, True)

    def read(self, layer: Layers, norm: str, linears: Sequence[str], x: Node) -> list[Node]:
        kind, epsilon = self._norm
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

    def gelu(self, x: Node) -> Node:
        """The two kinds differ by 0.0005 at most, which is lost in int8's rounding, and this one is faster."""
        return op.gelu(x, "erf")

    def write(self, layer: Layers, linear: str, x: Node) -> Node:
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
        return np.fft.irfft(np.fft.rfft(values) * self._chirp, self._hidden_size).astype(np.float32, copy=False)


def _weight_and_bias(layer: Layers, name: str) -> tuple[Floats, Floats]:
    return layer.tensor(f"{name}.weight").astype(np.float32), layer.bias(name)
