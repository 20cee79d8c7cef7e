"""Lets a function that calls the kernels stand in an OpenVINO graph.

An operation that is written in Python needs no C++ extension, which would be tied to one release of OpenVINO. A call
costs about 0.1 ms, so each does much: a whole stack of layers, or one large product.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import openvino as ov
from numpy.typing import NDArray

from .calls import Floats

Output = Callable[[Sequence[int]], Floats]  # gives the operation's result this shape, and returns it to be filled in
Owner = TypeVar("Owner")  # the kernels, or whatever else holds what the function needs
Function = Callable[[Owner, Output, list[NDArray[Any]]], None]  # The list holds the operation's inputs.

# OpenVINO never frees an operation that is written in Python. So that the packed weights do not stay too, an operation
# holds nothing but a weak reference, and its function lives as long as its owner.
_FUNCTIONS = weakref.WeakKeyDictionary[Any, list[Function[Any]]]()


def kernel_node(owner: Owner, function: Function[Owner], inputs: Sequence[Any], shape: Sequence[Any]) -> ov.Op:
    """Its one result is in f32. The caller keeps `owner` for as long as it runs the graph."""
    (functions := _FUNCTIONS.setdefault(owner, [])).append(function)
    outputs = [node.output(0) for node in inputs]
    return _Operation(outputs, ov.PartialShape(shape), weakref.ref(owner), len(functions) - 1)


class _Operation(ov.Op):  # type: ignore[misc]
    class_type_info = ov.DiscreteTypeInfo("Kernel", "prefill_pool")

    def __init__(self, inputs: Sequence[Any], shape: ov.PartialShape, owner: weakref.ref[Any], index: int) -> None:
        self._shape, self._owner, self._index = shape, owner, index
        super().__init__(self, inputs)

    def validate_and_infer_types(self) -> None:
        self.set_output_type(0, ov.Type.f32, self._shape)

    def clone_with_new_inputs(self, inputs: Sequence[Any]) -> "_Operation":
        return _Operation(inputs, self._shape, self._owner, self._index)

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

        owner = self._owner()
        assert owner, "a graph has outlived its kernels"
        _FUNCTIONS[owner][self._index](owner, output, [tensor.data for tensor in inputs])
        return True
