"""Layers that families share, in OpenVINO's opset. They are spelled the way its plugins know how to fuse."""

from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as op
from numpy.typing import ArrayLike, NDArray

from .checkpoint import Checkpoint

Node = Any  # an OpenVINO node, or one output of it


def floats(values: ArrayLike) -> Node:
    return op.constant(np.asarray(values, np.float32))


def integers(values: ArrayLike) -> Node:
    return op.constant(np.asarray(values, np.int32))


def parameter(name: str, shape: list[int], dtype: object = np.float32) -> Node:
    node = op.parameter(shape, dtype, name=name)
    node.output(0).set_names({name})
    return node


def matmul(x: Node, matrix: NDArray[Any]) -> Node:
    """`matrix` is [outputs, inputs], in its stored type: widening it here would double a worker's memory."""
    element_type = {"bfloat16": ov.Type.bf16, "float16": ov.Type.f16, "float32": ov.Type.f32}[matrix.dtype.name]
    weights = ov.Tensor(element_type, ov.Shape(matrix.shape))
    weights.data.view(np.uint8)[...] = np.ascontiguousarray(matrix).view(np.uint8)
    widened = op.convert(ov.op.Constant(weights, shared_memory=True), np.float32)
    widened.get_rt_info()["decompression_0"] = ""  # or else the plugin would keep a widened copy
    return op.matmul(x, widened, False, True)


class Layers:
    """Builds layers from the tensors under one prefix of a checkpoint."""

    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        self._checkpoint, self._prefix = checkpoint, prefix

    def under(self, name: str) -> "Layers":
        return Layers(self._checkpoint, f"{self._prefix}{name}.")

    def tensor(self, name: str) -> NDArray[Any]:
        return self._checkpoint.tensor(self._prefix + name)

    def linear(self, name: str, x: Node, bias: bool = False) -> Node:
        product = matmul(x, self.tensor(f"{name}.weight"))
        return op.add(product, floats(self.tensor(f"{name}.bias"))) if bias else product

    def layer_norm(self, name: str, x: Node, epsilon: float) -> Node:
        normal = op.mvn(x, integers([-1]), True, epsilon, "inside_sqrt")
        return op.add(op.multiply(normal, floats(self.tensor(f"{name}.weight"))), floats(self.tensor(f"{name}.bias")))

    def rms_norm(self, name: str, x: Node, epsilon: float) -> Node:
        mean_square = op.reduce_mean(op.power(x, floats([[[2]]])), integers([-1]), True)
        inverse = op.power(op.sqrt(op.add(mean_square, floats([[[epsilon]]]))), floats([[[-1]]]))
        return op.multiply(floats(self.tensor(f"{name}.weight")[None, None]), op.multiply(x, inverse))


def split_heads(x: Node, heads: int, head_size: int) -> Node:
    """[batch, tokens, heads * head_size] to [batch, heads, tokens, head_size]"""
    return op.transpose(op.reshape(x, integers([0, 0, heads, head_size]), True), integers([0, 2, 1, 3]))
