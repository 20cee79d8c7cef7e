"""Layers that families share, in OpenVINO's opset. They are spelled the way its plugins know how to fuse."""

from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as op
from numpy.typing import ArrayLike, NDArray

from ..kernels.calls import GROUP, Codes, Kernels
from ..kernels.operation import Output, kernel_node
from .weights import Weights

Node = Any  # an OpenVINO node, or one output of it

ELEMENT_TYPES = {"bfloat16": ov.Type.bf16, "float16": ov.Type.f16, "float32": ov.Type.f32, "int8": ov.Type.i8}


def floats(values: ArrayLike) -> Node:
    return op.constant(np.asarray(values, np.float32))


def integers(values: ArrayLike) -> Node:
    return op.constant(np.asarray(values, np.int32))


def parameter(name: str, shape: list[int], dtype: object = np.float32) -> Node:
    node = op.parameter(shape, dtype, name=name)
    node.output(0).set_names({name})
    return node


def graph_to(output: Node) -> ov.Model:
    """The graph that computes `output`, with all parameters that it depends on."""
    seen, pending = dict[int, Node](), [output]
    while pending:
        if (node := pending.pop()).get_instance_id() not in seen:
            seen[node.get_instance_id()] = node
            pending += [value.get_node() for value in node.input_values()]
    return ov.Model([output], [node for node in seen.values() if node.get_type_name() == "Parameter"])


def shared_tensor(array: NDArray[Any]) -> ov.Tensor:
    """A tensor over the array's memory. OpenVINO does not know numpy's bfloat16, so the type is given apart."""
    return ov.Tensor(array.view(np.uint8), ov.Shape(array.shape), ELEMENT_TYPES[array.dtype.name])


class Layers:
    """Builds layers from the tensors under one prefix of a checkpoint. With `kernels`, products run on those."""

    def __init__(
        self, weights: Weights, prefix: str = "", kernels: Kernels | None = None, gain_offset: float = 0
    ) -> None:
        """`gain_offset` is what a family adds to the stored gain of an RMS norm."""
        self._weights, self._prefix, self.kernels, self._gain_offset = weights, prefix, kernels, gain_offset

    def under(self, name: str) -> "Layers":
        return Layers(self._weights, f"{self._prefix}{name}.", self.kernels, self._gain_offset)

    def has(self, name: str) -> bool:
        return self._prefix + name in self._weights

    def tensor(self, name: str) -> NDArray[Any]:
        return self._weights[self._prefix + name]

    def matrix(self, name: str) -> NDArray[Any] | Codes:
        """A linear layer's [outputs, inputs]. A convolution over patches that do not overlap is such a layer too."""
        weight = self.tensor(f"{name}.weight")
        return self._weights.codes.get(f"{self._prefix}{name}.weight") or weight.reshape(len(weight), -1)

    def gain(self, name: str) -> NDArray[np.float32]:
        return self.tensor(f"{name}.weight").astype(np.float32) + np.float32(self._gain_offset)

    def bias(self, name: str) -> NDArray[np.float32]:
        """Zeros for a layer that has none."""
        if self.has(f"{name}.bias"):
            return self.tensor(f"{name}.bias").astype(np.float32)
        return np.zeros(len(self.tensor(f"{name}.weight")), np.float32)

    def matmul(self, x: Node, matrix: NDArray[Any] | Codes, int8: bool = False) -> Node:
        """`matrix` is [outputs, inputs], and stays in its stored type: widening it would double a worker's memory."""
        if self.kernels:
            return _kernel_matmul(self.kernels, x, matrix)
        if isinstance(matrix, Codes):
            return op.matmul(x, _decoded(matrix), False, True)
        matrix, scales = self._weights.lend(matrix, int8)
        widened = op.convert(ov.op.Constant(shared_tensor(matrix), shared_memory=True), "f32")
        if scales is not None:
            return op.matmul(x, op.multiply(widened, floats(scales)), False, True)
        widened.get_rt_info()["decompression_0"] = ""  # or else the plugin would keep a widened copy
        return op.matmul(x, widened, False, True)

    def linear(self, name: str, x: Node) -> Node:
        product = self.matmul(x, self.matrix(name))
        return op.add(product, floats(self.tensor(f"{name}.bias"))) if self.has(f"{name}.bias") else product

    def gated_mlp(self, name: str, x: Node) -> Node:
        gate, up = (self.linear(f"{name}.{part}_proj", x) for part in ("gate", "up"))
        return self.linear(f"{name}.down_proj", op.multiply(op.swish(gate), up))

    def layer_norm(self, name: str, x: Node, epsilon: float) -> Node:
        normal = op.mvn(x, integers([-1]), True, epsilon, "inside_sqrt")
        return op.add(op.multiply(normal, floats(self.tensor(f"{name}.weight"))), floats(self.tensor(f"{name}.bias")))

    def rms_norm(self, name: str, x: Node, epsilon: float) -> Node:
        return op.multiply(floats(self.gain(name)[None, None]), rms_normal(x, epsilon))


def _decoded(matrix: Codes) -> Node:
    """Plugins know this pattern, and decode as they multiply."""
    shape, element_type = (
        [len(matrix.codes), matrix.scales.shape[1], GROUP],
        ov.Type.u4 if matrix.bits == 4 else ov.Type.u8,
    )
    codes = ov.op.Constant(ov.Tensor(matrix.codes.reshape(-1), ov.Shape(shape), element_type), shared_memory=True)
    zeros, scales = (floats(part[..., None]) for part in (matrix.zeros, matrix.scales))
    return op.reshape(op.multiply(op.subtract(op.convert(codes, "f32"), zeros), scales), integers(matrix.shape), False)


def _kernel_matmul(kernels: Kernels, x: Node, matrix: NDArray[Any] | Codes) -> Node:
    packed = kernels.pack(matrix, None, 16)

    def run(kernels: Kernels, output: Output, inputs: list[NDArray[Any]]) -> None:
        kernels.linear(packed, inputs[0], output([*inputs[0].shape[:-1], packed.outputs]))

    return kernel_node(kernels, run, [x], [*list(x.get_output_partial_shape(0))[:-1], ov.Dimension(packed.outputs)])


def rms_normal(x: Node, epsilon: float) -> Node:
    mean_square = op.reduce_mean(op.power(x, floats([[[2]]])), integers([-1]), True)
    return op.multiply(x, op.power(op.sqrt(op.add(mean_square, floats([[[epsilon]]]))), floats([[[-1]]])))


def split_heads(x: Node, heads: int, head_size: int) -> Node:
    """[batch, tokens, heads * head_size] to [batch, heads, tokens, head_size]"""
    return op.transpose(op.reshape(x, integers([0, 0, heads, head_size]), True), integers([0, 2, 1, 3]))


def join_heads(x: Node, width: int) -> Node:
    """The reverse of `split_heads`."""
    return op.reshape(op.transpose(x, integers([0, 2, 1, 3])), integers([0, 0, width]), True)


def rotate(x: Node, cos: Node, sin: Node, head_size: int) -> Node:
    """Rotary position embedding of [batch, heads, tokens, head_size]."""
    half, step, axis = integers([head_size // 2]), integers([1]), integers([3])
    first = op.slice(x, integers([0]), half, step, axis)
    second = op.slice(x, half, integers([np.iinfo(np.int32).max]), step, axis)
    turned = op.concat([op.multiply(second, np.float32(-1)), first], -1)
    return op.add(op.multiply(x, cos), op.multiply(turned, sin))


def normalise(pixels: Node, mean: ArrayLike, deviation: ArrayLike, rescale_factor: float) -> Node:
    """Centring comes first, since pixels less 127.5 are exact in 16 bits."""
    centred = op.subtract(op.convert(pixels, np.float32), floats(np.divide(mean, rescale_factor)))
    return op.multiply(centred, floats(np.divide(rescale_factor, deviation)))
