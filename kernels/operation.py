"""Lets a function that calls the kernels stand in an OpenVINO graph.

An operation that is written in Python needs no C++ extension, which would be tied to one release of OpenVINO. A call
costs about 0.1 ms, so each does much: a whole stack of layers, or one large product.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import openvino as ov
from numpy.typing import NDArray

from .calls import Floats, Kernels

Output = Callable[[Sequence[int]], Floats]  # gives the operation's result this shape, and returns it to be filled in
Function = Callable[[Kernels, Output, list[NDArray[Any]]], None]  # The list holds the operation's inputs.

# OpenVINO never frees an operation that is written in Python. So that the packed weights do not stay too, an operation
# holds nothing but a weak reference, and its function lives as long as its kernels.
_FUNCTIONS = weakref.WeakKeyDictionary[Kernels, list[Function]]()


def kernel_node(kernels: Kernels, function: Function, inputs: Sequence[Any], shape: Sequence[Any]) -> ov.Op:
    """Its one result is in f32. The caller keeps `kernels` for as long as it runs the graph."""
    (functions := _FUNCTIONS.setdefault(kernels, [])).append(function)
    outputs = [node.output(0) for node in inputs]
    return _Operation(outputs, ov.PartialShape(shape), weakref.ref(kernels), len(functions) - 1)


class _Operation(ov.Op):  # type: ignore[misc]
    class_type_info = ov.DiscreteTypeInfo("Kernel", "prefill_pool")

    def __init__(
        self, inputs: Sequence[Any], shape: ov.PartialShape, kernels: weakref.ref[Kernels], index: int
    ) -> None:
        self._shape, self._kernels, self._index = shape, kernels, index
        super().__init__(self, inputs)

    def validate_and_infer_types(self) -> None:
        self.set_output_type(0, ov.Type.f32, self._shape)

    def clone_with_new_inputs(self, inputs: Sequence[Any]) -> "_Operation":
        return _Operation(inputs, self._shape, self._kernels, self._index)

    def get_type_info(self) -> ov.DiscreteTypeInfo:
        return self.class_type_info

    def visit_attributes(self, visitor: Any) -> bool:
        # OpenVINO merges operations that have equal inputs and attributes.
        visitor.on_attributes({"function": self._index})
        return True

    def has_evaluate(self) -> bool:
        return True

    def evaluate(self, outputs: Sequence[ov.Tensor], inputs: Sequence[ov.Tensor]) -> bool:
        def output(shape: Sequence[int]) -> Floats:
            outputs[0].shape = ov.Shape(shape)
            result: Floats = outputs[0].data
            return result

        kernels = self._kernels()
        assert kernels, "a graph has outlived its kernels"
        _FUNCTIONS[kernels][self._index](kernels, output, [tensor.data for tensor in inputs])
        return True
