"""Three ways to run the decoder over blocks of KV. Where they keep the blocks in one layout, they share them."""

import math
import platform
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from ..cache.schema.keys import canonical
from ..configs.settings import MIB
from ..kernels.calls import BLOCK_TOKENS, Segment, zeros
from ..models.attention import PlainAttention, Window, cache_names, packed_segments
from ..models.decoder import Decoder, DecoderConfig
from ..models.delta_rule import Recurrence
from ..models.kernel_decoder import KernelDecoder, sequence_inputs
from ..models.layers import shared_tensor
from ..models.paged_attention import PagedAttention, window_inputs
from .devices import DTYPES, Device

Floats = NDArray[np.float32]

DEFAULT_KV_BYTES, _DEFAULT_KV_TOKENS = 768 * MIB, 12288  # whichever is more
_MAX_DEFAULT_KV_TOKENS = 65536  # A small model would fill those bytes with prefixes that no request comes back to.
_STANDARD_BLOCK_SIZE = 32  # as paged attention has it on an x86 CPU, and as users' caches hold it


class AttentionBackend(Protocol):
    block_size: int  # tokens
    block_count: int
    # [layers * 2, blocks, kv_heads, block_size, head_size] as a rule, and always with blocks on its second axis.
    # None where the device keeps the cache to itself.
    kv: NDArray[Any] | None
    layout: str  # for the blocks' keys; empty where `kv` is as above, with the standard block size

    def run(self, inputs: Mapping[str, Floats], windows: Sequence[Window], rows: NDArray[np.int32]) -> Floats:
        """`inputs` have a row for each token of the windows. Returns the final hidden states of `rows`."""


class KernelBackend:
    """Runs all windows in one call, on our own kernels."""

    block_size, layout = BLOCK_TOKENS, "int16 panels"

    def __init__(self, decoder: Decoder, device: Device, kv_bytes: int | None) -> None:
        self._kernels, config = device.new_kernels(), decoder.config
        assert self._kernels
        packed = KernelDecoder(decoder, self._kernels)
        self._segments, token_bytes = packed.segments, decoder.kv_layers * packed.block_bytes // self.block_size
        self.block_count = _block_count(config, token_bytes, self.block_size, kv_bytes)
        kv = zeros(decoder.kv_layers, self.block_count, packed.block_bytes)
        self.kv: NDArray[Any] | None = kv
        self._request = device.compile(packed.graph(kv)).create_infer_request()

    def run(self, inputs: Mapping[str, Floats], windows: Sequence[Window], rows: NDArray[np.int32]) -> Floats:
        self._segments[:] = packed_segments(windows)
        return _infer(self._request, {**inputs, **sequence_inputs(windows), "rows": rows})


class PagedBackend:
    """Runs all windows in one call, on OpenVINO's paged attention."""

    def __init__(self, decoder: Decoder, device: Device, kv_bytes: int | None) -> None:
        config, self._recurrence = decoder.config, _recurrence(decoder, device)
        graph = decoder.graph(PagedAttention(config.kv_heads, config.head_size), self._recurrence)
        compiled = compile_balanced(device, graph)
        self._request = compiled.create_infer_request()
        ports = [compiled.input(name) for name in _all_cache_names(decoder)]
        shapes = [[side.get_length() for side in list(port.partial_shape)[1:]] for port in ports]
        self.block_size: int = shapes[1][1]  # a block of values is [kv_heads, block_size, head_size] everywhere
        self.block_count = _block_count(config, _float_token_bytes(decoder, device), self.block_size, kv_bytes)
        self.kv: NDArray[Any] | None = None
        if device.name == "CPU":
            self.kv = np.zeros((len(ports), self.block_count, *shapes[0]), DTYPES[device.precision])
        for index, (port, shape) in enumerate(zip(ports, shapes, strict=True)):
            if self.kv is None:
                full_shape = ov.Shape([self.block_count, *shape])
                tensor = compiled.get_context().create_tensor(port.element_type, full_shape, {})
            else:
                tensor = shared_tensor(self.kv[index])
            self._request.set_tensor(port.any_name, tensor)
        standard = [config.kv_heads, _STANDARD_BLOCK_SIZE, config.head_size]
        self.layout = ""
        if any(shape != standard for shape in shapes) or not self._writes_a_row_a_token(decoder):
            # The layout is OpenVINO's secret, so only the same build on the same kind of machine can be trusted.
            self.layout = canonical([ov.get_version(), platform.machine(), device.name, shapes])

    def run(self, inputs: Mapping[str, Floats], windows: Sequence[Window], rows: NDArray[np.int32]) -> Floats:
        self._recurrence.segments = packed_segments(windows)
        return _infer(self._request, {**inputs, **window_inputs(windows), "rows": rows})

    def _writes_a_row_a_token(self, decoder: Decoder) -> bool:
        """Looks where a first token's KV lands, since a block can keep its shape and yet be in another order."""
        if self.kv is None:
            return False
        rotary = decoder.config.rope_scaling
        inputs = rotary.inputs(rotary.positions(1, []), decoder.config.head_size)
        inputs["embeddings"] = np.ones((1, 1, decoder.input_width), np.float32)
        self.run(
            inputs,
            [Window(0, 1, [0], [Segment(1, None, np.empty(decoder.state_floats, np.float32))])],
            np.zeros(1, np.int32),
        )
        written = self.kv[:, 0] != 0
        self.kv[:, 0] = 0
        return bool(written[:, :, 0].any() and not written[:, :, 1:].any())


class PlainBackend:
    """Makes one call for each window, with its past copied in and its new KV copied out."""

    block_size, layout = _STANDARD_BLOCK_SIZE, ""

    def __init__(self, decoder: Decoder, device: Device, kv_bytes: int | None) -> None:
        config, dtype = decoder.config, DTYPES[device.precision]
        attention = PlainAttention(config.num_attention_heads, config.kv_heads, config.head_size, dtype)
        self._recurrence = _recurrence(decoder, device)
        self._request = device.compile(decoder.graph(attention, self._recurrence)).create_infer_request()
        self._names = _all_cache_names(decoder)
        self.block_count = _block_count(config, _float_token_bytes(decoder, device), self.block_size, kv_bytes)
        shape = len(self._names), self.block_count, config.kv_heads, self.block_size, config.head_size
        self._kv = np.zeros(shape, dtype)
        self.kv: NDArray[Any] | None = self._kv

    def run(self, inputs: Mapping[str, Floats], windows: Sequence[Window], rows: NDArray[np.int32]) -> Floats:
        hidden, first = dict[int, Floats](), 0
        for window in windows:  # in order, since one may rest on blocks that an earlier one fills
            own = slice(first, first := first + window.end - window.start)
            own_rows = rows[(own.start <= rows) & (rows < own.stop)]
            own_inputs = {name: array[own] for name, array in inputs.items()} | {"rows": own_rows - own.start}
            hidden.update(zip(own_rows, self._run_window(own_inputs, window), strict=True))
        return np.stack([hidden[row] for row in rows])

    def _run_window(self, inputs: Mapping[str, NDArray[Any]], window: Window) -> Floats:
        tokens, self._recurrence.segments = np.arange(window.start, window.end), packed_segments([window])
        past = window.blocks[: max(1, math.ceil(window.start / self.block_size))]  # devices dislike empty tensors
        heads_first = np.ascontiguousarray(self._kv[:, past].swapaxes(1, 2))
        for name, cache in zip(self._names, heads_first, strict=True):
            self._request.set_tensor(name, shared_tensor(cache.reshape(1, len(cache), -1, cache.shape[-1])))
        unwritten = np.arange(len(past) * self.block_size) >= window.start
        is_hidden = np.hstack([np.tile(unwritten, (len(tokens), 1)), tokens > tokens[:, None]])
        hidden, *new = self._request.infer({**inputs, "mask": np.where(is_hidden, np.float32("-inf"), 0)}).values()
        blocks, offsets = np.take(window.blocks, tokens // self.block_size), tokens % self.block_size
        for cache, written in zip(self._kv, new, strict=True):
            cache[blocks, :, offsets] = written[0].swapaxes(0, 1)
        final: Floats = hidden[:, 0]
        return final


def compile_balanced(device: Device, graph: ov.Model) -> ov.CompiledModel:
    """A step is hundreds of short operations. With fixed shares of each, all threads would wait for the slowest."""
    has_threads = device.name == "CPU" and device.threads != 1
    return device.compile(graph, TBB_PARTITIONER="AUTO") if has_threads else device.compile(graph)


def _infer(request: ov.InferRequest, inputs: Mapping[str, NDArray[Any]]) -> Floats:
    for name, array in inputs.items():
        request.set_tensor(name, ov.Tensor(array))
    hidden: Floats = request.infer()[0][:, 0]
    return hidden


def _recurrence(decoder: Decoder, device: Device) -> Recurrence:
    """It computes in f32 at any precision, so it takes our kernels wherever they are."""
    return Recurrence(device.any_kernels() if decoder.state_floats else None)


def _all_cache_names(decoder: Decoder) -> list[str]:
    return [name for layer in range(decoder.kv_layers) for name in cache_names(layer)]


def _float_token_bytes(decoder: Decoder, device: Device) -> int:
    return (
        2 * decoder.kv_layers * decoder.config.kv_heads * decoder.config.head_size * DTYPES[device.precision].itemsize
    )


def _block_count(config: DecoderConfig, token_bytes: int, block_size: int, kv_bytes: int | None) -> int:
    default = max(DEFAULT_KV_BYTES, min(config.max_position_embeddings, _DEFAULT_KV_TOKENS) * token_bytes)
    default = min(default, _MAX_DEFAULT_KV_TOKENS * token_bytes)
    return max(2, (default if kv_bytes is None else kv_bytes) // (token_bytes * block_size))  # the warm-up needs two
