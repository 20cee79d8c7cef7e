"""A vision encoder or a text tower, compiled for one device."""

import time
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import openvino as ov
from cachetools import LRUCache
from numpy.typing import NDArray

from ..configs.errors import RequestError
from ..models.family import EncoderGraph
from ..models.registry import EmbeddingModel, Model
from .devices import DTYPES, Device

_MAX_STATIC_SHAPES = 4  # compiled at once; each holds the weights anew

Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # of each input; empty leaves them as the graph has them


class Encoder:
    """Compiles for its first tile, so that a job whose tiles are all cached never pays for it. For one thread."""

    def __init__(self, model: Model | EmbeddingModel, device: Device, tower: EncoderGraph | None = None) -> None:
        self._tower, self._weights, self._device = tower or model.family, model.weights, device
        self._requests: LRUCache[Shapes, ov.InferRequest] = LRUCache(_MAX_STATIC_SHAPES)
        self._kernels = device.new_kernels()
        self.last_tile_s = 0.0  # without compiling

    def warm_up(self) -> None:
        """Compiles now, so that a device which cannot run the encoder fails at start-up and no request waits."""
        self._infer(self._tower.blank_tile())

    def encode(self, tile: NDArray[Any]) -> NDArray[Any]:
        """The tile's [tokens, width] embedding, in the stored precision, so that a later hit gives the same bits."""
        embedding = self._infer(tile).astype(DTYPES[self._device.precision])
        if not np.isfinite(embedding).all():
            raise RequestError("the vision encoder returned values that are not finite", 500, "device_error")
        self._weights.check_unchanged()
        return embedding

    @cached_property
    def _graph(self) -> ov.Model:
        self._weights.check_unchanged()  # reading past the end of a file that was cut would end the process
        with self._weights.shedding():
            return self._tower.encoder_graph(self._device.precision, self._kernels)

    def _infer(self, tile: NDArray[Any]) -> NDArray[np.float32]:
        given = self._tower.encoder_inputs(tile)
        inputs = {port.any_name: given[port.any_name] for port in self._graph.inputs}
        shapes = tuple((name, array.shape) for name, array in inputs.items() if self._device.needs_static_shapes)
        # Both compiling and the first call after it read the weights.
        with nullcontext() if shapes in self._requests else self._weights.shedding():
            if shapes not in self._requests:
                self._requests[shapes] = self._compile(shapes)
            began_s = time.perf_counter()
            embedding: NDArray[np.float32] = self._requests[shapes].infer(inputs, share_outputs=True)[0][0]
            self.last_tile_s = time.perf_counter() - began_s
        return embedding

    def _compile(self, shapes: Shapes) -> ov.InferRequest:
        graph = self._graph.clone()
        graph.reshape({name: list(shape) for name, shape in shapes})
        return self._device.compile(graph).create_infer_request()
