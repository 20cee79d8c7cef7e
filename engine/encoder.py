"""The vision encoder, compiled for one device."""

from functools import lru_cache
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from ..configs.errors import RequestError
from ..models.layout import Pixels
from ..models.registry import Model
from .devices import DTYPES, Device

_MAX_STATIC_SHAPES = 4  # compiled at once; each holds the weights anew

Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # of each input; empty leaves them as the graph has them


class Encoder:
    def __init__(self, model: Model, device: Device) -> None:
        self._family, self._weights, self._device = model.family, model.weights, device
        self._graph = model.family.encoder_graph()
        self._request_for = lru_cache(_MAX_STATIC_SHAPES)(self._compile)
        self._infer(model.family.blank_tile())  # the first call allocates

    def encode(self, tile: Pixels) -> NDArray[Any]:
        """[tokens, width], already in the stored precision, so that a later hit gives the same bits."""
        embedding = self._infer(tile).astype(DTYPES[self._device.precision])
        if not np.isfinite(embedding).all():
            raise RequestError("the vision encoder returned values that are not finite", 500, "device_error")
        self._weights.check_unchanged()
        return embedding

    def _infer(self, tile: Pixels) -> NDArray[np.float32]:
        given = self._family.encoder_inputs(tile)
        inputs = {port.any_name: given[port.any_name] for port in self._graph.inputs}
        shapes = tuple((name, array.shape) for name, array in inputs.items() if self._device.needs_static_shapes)
        embedding: NDArray[np.float32] = self._request_for(shapes).infer(inputs, share_outputs=True)[0][0]
        return embedding

    def _compile(self, shapes: Shapes) -> ov.InferRequest:
        graph = self._graph.clone()
        graph.reshape({name: list(shape) for name, shape in shapes})
        return self._device.compile(graph).create_infer_request()
