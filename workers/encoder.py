"""The vision encoder, compiled for one device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..configs.errors import RequestError
from ..models.registry import Family
from .devices import DTYPES, Device


class Encoder:
    def __init__(self, family: Family, device: Device) -> None:
        self._request = device.compile(family.encoder_graph()).create_infer_request()
        self._dtype = DTYPES[device.precision]
        self._infer(np.zeros((family.tile_edge, family.tile_edge, 3), np.uint8))  # the first call allocates

    def encode(self, pixels: NDArray[np.uint8]) -> NDArray[Any]:
        """[tile_tokens, hidden], already in the stored precision, so that a later hit gives the same bits."""
        embedding = self._infer(pixels).astype(self._dtype)
        if not np.isfinite(embedding).all():
            raise RequestError("the vision encoder returned values that are not finite", 500, "device_error")
        return embedding

    def _infer(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        embedding: NDArray[np.float32] = self._request.infer([pixels], share_outputs=True)[0][0]
        return embedding
