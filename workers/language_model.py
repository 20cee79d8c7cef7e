"""The language model and its KV cache, compiled for one device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from ..configs.errors import SetupError
from ..models.paged_attention import Window, cache_names, window_inputs
from ..models.registry import Family
from .devices import DTYPES, Device

Floats = NDArray[np.float32]


class LanguageModel:
    def __init__(self, family: Family, device: Device, kv_cache_bytes: int) -> None:
        self._config = family.text
        self._token_embeddings = family.token_embeddings()
        self._head = device.compile(family.head_graph()).create_infer_request()
        compiled = device.compile(family.decoder_graph())
        self._decoder = compiled.create_infer_request()

        ports = [compiled.input(name) for layer in range(self._config.num_hidden_layers) for name in cache_names(layer)]
        shapes = [[side.get_length() for side in list(port.partial_shape)[1:]] for port in ports]
        self.block_size: int = shapes[1][1]  # a block of values is [kv_heads, block_size, head_size] everywhere
        self.block_bytes = sum(map(math.prod, shapes)) * DTYPES[device.precision].itemsize
        self.block_count = max(2, kv_cache_bytes // self.block_bytes)  # the warm-up needs two
        # [layers * 2, blocks, kv_heads, block_size, head_size], or None where the device keeps the cache to itself
        self.kv: NDArray[Any] | None = None
        if device.name == "CPU":
            self.kv = np.zeros((len(ports), self.block_count, *shapes[0]), DTYPES[device.precision])
        for index, (port, shape) in enumerate(zip(ports, shapes, strict=True)):
            full_shape = ov.Shape([self.block_count, *shape])
            if self.kv is None:
                tensor = compiled.get_context().create_tensor(port.element_type, full_shape, {})
            else:
                tensor = ov.Tensor(self.kv[index].view(np.uint8), full_shape, port.element_type)
            self._decoder.set_tensor(port.any_name, tensor)
        self._warm_up(device)

    def embed(self, token_ids: Sequence[int]) -> Floats:
        return self._token_embeddings[token_ids].astype(np.float32)

    def forward(self, embeddings: Floats, windows: Sequence[Window], rows: Sequence[int]) -> Floats:
        """Runs the windows' packed [tokens, hidden] embeddings, and returns the final hidden states of `rows`."""
        positions = np.concatenate([np.arange(window.start, window.end) for window in windows])
        # A window's last token attends to all its KV, so a fault anywhere shows there.
        last_rows = np.cumsum([window.end - window.start for window in windows]) - 1
        inputs = {"embeddings": embeddings[:, None], "rows": np.array([*rows, *last_rows], np.int32)}
        for name, array in (inputs | window_inputs(windows) | self._config.rotary_inputs(positions)).items():
            self._decoder.set_tensor(name, ov.Tensor(array))
        hidden: Floats = self._decoder.infer()[0][:, 0]
        if not np.isfinite(hidden).all():  # before any of this step's KV can be shared
            raise FloatingPointError("the language model returned values that are not finite")
        return hidden[: len(rows)]

    def logits(self, hidden: Floats) -> Floats:
        logits: Floats = self._head.infer([hidden])[0]
        return logits

    def _warm_up(self, device: Device) -> None:
        """Also proves that the device keeps KV from one call to the next, which every answer rests on."""
        end = self.block_size + 2
        embeddings = self.embed(list(range(end)))
        self.forward(embeddings[:-1], [Window(0, end - 1, [0, 1])], [])
        chunked = self.forward(embeddings[-1:], [Window(end - 1, end, [0, 1])], [0])
        whole = self.forward(embeddings, [Window(0, end, [1, 0])], [end - 1])
        self.logits(whole)
        if not np.linalg.norm(chunked - whole) <= 0.2 * np.linalg.norm(whole):
            raise SetupError(f"paged attention gives wrong results on {device.name} in {device.precision}")
