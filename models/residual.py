"""How a transformer's layers read from its residual stream and write to it: in floats, or in int8."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import openvino.opset13 as op
from numpy.typing import NDArray

from .layers import Layers, Node, floats, integers, matmul

_CLIP_DEVIATIONS = 4.5


class Stream(Protocol):
    def enter(self, values: NDArray[Any]) -> NDArray[Any]:
        """Constant [..., hidden] values, as the stream holds them."""

    def read(self, layer: Layers, norm: str, linears: Sequence[str], x: Node) -> list[Node]:
        """A layer norm, then each of the linear layers."""

    def write(self, layer: Layers, linear: str, x: Node) -> Node:
        """A linear layer whose result is added to the stream."""

    def leave(self, x: Node) -> Node: ...


class FloatStream:
    def __init__(self, epsilon: float) -> None:
        self._epsilon = epsilon

    def enter(self, values: NDArray[Any]) -> NDArray[Any]:
        return values

    def read(self, layer: Layers, norm: str, linears: Sequence[str], x: Node) -> list[Node]:
        normal = layer.layer_norm(norm, x, self._epsilon)
        return [layer.linear(name, normal, bias=True) for name in linears]

    def write(self, layer: Layers, linear: str, x: Node) -> Node:
        return layer.linear(linear, x, bias=True)

    def leave(self, x: Node) -> Node:
        return x


class Int8Stream:
    """Needs no calibration data.

    A few huge channels ruin plain int8, so the stream is held rotated, which spreads them over all channels. The
    rotation is folded into the weights, and keeps means and variances, so layer norms work as before. Their output is
    then close to a standard normal whatever the picture, and one fixed scale suits it. Inputs of `write` have no such
    bound: the plugin scales those as it goes, by token and group of channels.
    """

    def __init__(self, epsilon: float, hidden_size: int) -> None:
        self._epsilon, self._hidden_size = epsilon, hidden_size
        # A circular convolution with a chirp. Gain 1 at every frequency makes it a rotation; phase 0 at 0 keeps means.
        frequencies = np.arange(hidden_size // 2 + 1)
        self._chirp = np.exp(2j * np.pi * frequencies**2 / hidden_size).astype(np.complex64)
        self._chirp[-1] = 1

    def enter(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.fft.irfft(np.fft.rfft(values.astype(np.float32)) * self._chirp, self._hidden_size).astype(np.float32)

    def read(self, layer: Layers, norm: str, linears: Sequence[str], x: Node) -> list[Node]:
        limits = -_CLIP_DEVIATIONS, _CLIP_DEVIATIONS * 127 / 128
        normal = op.mvn(x, integers([-1]), True, self._epsilon, "inside_sqrt")
        quantised = op.fake_quantize(normal, *map(floats, limits * 2), 256)
        gain, shift = _weight_and_bias(layer, norm)
        outputs = []
        for weight, bias in (_weight_and_bias(layer, name) for name in linears):
            folded = weight * gain
            folded -= folded.mean(1, keepdims=True)  # the input's mean is 0, so this only frees range
            outputs.append(_int8_linear(quantised, self.enter(folded), bias + weight @ shift))
        return outputs

    def write(self, layer: Layers, linear: str, x: Node) -> Node:
        weight, bias = _weight_and_bias(layer, linear)
        return _int8_linear(x, self.enter(weight.T).T, self.enter(bias))

    def leave(self, x: Node) -> Node:
        return matmul(x, self.enter(np.eye(self._hidden_size)))


def _weight_and_bias(layer: Layers, name: str) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    return layer.tensor(f"{name}.weight").astype(np.float32), layer.tensor(f"{name}.bias").astype(np.float32)


def _int8_linear(x: Node, weight: NDArray[np.float32], bias: NDArray[np.float32]) -> Node:
    scales = np.maximum(np.abs(weight).max(1, keepdims=True), 1e-12) / 127  # [outputs, 1]
    steps = op.constant(np.ascontiguousarray(np.rint(weight / scales), np.int8))
    return op.add(op.matmul(x, op.multiply(op.convert(steps, np.float32), floats(scales)), False, True), floats(bias))
