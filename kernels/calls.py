"""The kernels, called with NumPy's arrays."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import library

Floats = NDArray[np.float32]
Integers = NDArray[np.int32]
Bits = Literal[8, 16]
Activation = Literal["gelu", "gated_silu"] | None

BLOCK_TOKENS = _PANEL = 32
# The proofs that no sum can overflow hold up to these sizes.
MAX_INPUTS, MAX_TOKENS = 1 << 17, 1 << 19
_PIECE_VALUES = 1 << 20  # of a matrix, widened to floats at a time
_NORMS = {"layer": 1, "rms": 2}
_ACTIVATIONS: dict[Activation, int] = {None: 0, "gelu": 1, "gated_silu": 2}


class Norm(NamedTuple):
    kind: Literal["layer", "rms"]
    epsilon: float
    gain: NDArray[Any]
    shift: NDArray[Any] | None = None


class Sequences(NamedTuple):
    """Which keys each token of a step sees. kernels.h explains the fields."""

    positions: Integers
    lengths: Integers
    tables: Integers
    blocks: Integers


def zeros(*shape: int) -> NDArray[np.uint8]:
    """Zero bytes, aligned to a page and in huge pages if the system has them. Memory is taken as it is written to."""
    memory = mmap.mmap(-1, max(1, math.prod(shape)), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, math.prod(shape)).reshape(shape)


class Kernels:
    """Owns the arrays that its structures point at. Its buffers serve one call at a time."""

    def __init__(self, build: Path, threads: int) -> None:
        self._library, self._threads = library.load(build), threads
        self._owned: list[NDArray[Any]] = []
        self._buffers: dict[str, NDArray[np.uint8]] = {}

    def pack(
        self,
        matrix: NDArray[Any],
        bias: Floats | None,
        bits: Bits,
        norm: Norm | None = None,
        activation: Activation = None,
    ) -> library.Linear:
        """`matrix` is [outputs, inputs], in any type. With a gate, it is the gate's matrix above the gated one's."""
        columns, inputs = matrix.shape
        if inputs > MAX_INPUTS:
            raise ValueError(f"a layer has {inputs} inputs, and the kernels take {MAX_INPUTS} at most")
        outputs, order = columns, np.arange(columns)
        if activation == "gated_silu":  # The last half panel is filled up with columns that nobody reads.
            outputs = columns // 2
            halves = np.minimum(np.arange(outputs + -outputs % (_PANEL // 2)), outputs - 1).reshape(-1, _PANEL // 2)
            order = np.hstack([halves, halves + outputs]).ravel()
        panels = zeros(math.ceil(len(order) / _PANEL), self._library.panel_bytes(inputs, bits))
        biases = np.zeros(len(panels) * _PANEL, np.float32)
        biases[: len(order)] = 0 if bias is None else bias[order]
        step, count = self._step(0, inputs), max(1, _PIECE_VALUES // (inputs * _PANEL)) * _PANEL
        for start in range(0, len(order), count):
            piece = np.ascontiguousarray(matrix[order[start : start + count]], np.float32)
            if norm and norm.shift is not None:
                biases[start : start + len(piece)] += np.einsum("oi,i", piece, norm.shift.astype(np.float32))
            self._library.pack_weights(
                step, _address(piece), len(piece), inputs, bits, _address(panels[start // _PANEL])
            )
        self._owned.append(panels)
        layer = library.Linear(inputs, outputs, bits, activation=_ACTIVATIONS[activation])
        layer.panels, layer.bias = _address(panels), self._own(biases)
        if norm:
            layer.norm, layer.epsilon, layer.gain = _NORMS[norm.kind], norm.epsilon, self._own(norm.gain)
        return layer

    def attention(
        self, heads: int, kv_heads: int, head_size: int, bits: Bits, norms: Sequence[Norm] = ()
    ) -> library.Attention:
        """`norms` are of queries and of keys."""
        attention = library.Attention(heads, kv_heads, head_size, bits)
        if norms:
            attention.epsilon = norms[0].epsilon
            attention.query_gain, attention.key_gain = (self._own(norm.gain) for norm in norms)
        return attention

    def block_bytes(self, attention: library.Attention) -> int:
        """The size of one layer's keys and values, for `BLOCK_TOKENS` tokens."""
        return int(attention.kv_heads * self._library.kv_block_bytes(attention.head_size, attention.bits))

    def linear(self, layer: library.Linear, x: Floats, y: Floats, adds: bool = False) -> None:
        step = self._step(x.size // layer.inputs, layer.inputs)
        assert y.size == step.tokens * layer.outputs
        self._library.linear(step, layer, _address(x), _address(y), adds)

    def attend(
        self,
        attention: library.Attention,
        qkv: Floats,
        y: Floats,
        sequences: Sequences,
        cache: NDArray[np.uint8],
        rotation: Sequence[Floats] = (),
    ) -> None:
        attention.cache = _address(cache)
        step = self._step(len(qkv), attention.head_size, sequences, rotation)
        self._library.attend(step, attention, _address(qkv), _address(y))

    def run_layers(
        self,
        layers: Sequence[library.Layer],
        x: Floats,
        sequences: Sequences,
        rotation: Sequence[Floats] = (),
        caches: NDArray[np.uint8] | None = None,
        kept: Integers | None = None,
    ) -> None:
        """Overwrites `x`. Without `caches`, which is [layers, blocks, bytes], keys and values last for one layer."""
        first, tokens, stack = layers[0], len(sequences.positions), (library.Layer * len(layers))(*layers)
        if caches is None:
            size_bytes = (int(sequences.blocks.max()) + 1) * self.block_bytes(first.attention)
            start, stride = self._buffer("cache", size_bytes), 0
        else:
            start, stride = _address(caches), caches.strides[0]
        for index, layer in enumerate(stack):
            layer.attention.cache = start + index * stride
        widest = max(first.qkv.outputs, first.up.outputs, first.qkv.inputs)
        narrow, wide = self._buffer("narrow", 4 * tokens * first.out.inputs), self._buffer("wide", 4 * tokens * widest)
        rows = (None, 0) if kept is None else (_address(kept), len(kept))
        step = self._step(tokens, widest, sequences, rotation)
        self._library.run_layers(step, stack, len(stack), _address(x), narrow, wide, *rows)

    def _step(
        self, tokens: int, widest: int, sequences: Sequences | None = None, rotation: Sequence[Floats] = ()
    ) -> library.Step:
        step = library.Step(tokens, self._threads)
        if sequences:
            if (longest := int(sequences.lengths.max())) > MAX_TOKENS:
                raise ValueError(f"a sequence has {longest} tokens, and the kernels take {MAX_TOKENS} at most")
            step.sequences = library.Sequences(*map(_address, sequences), longest)
        if rotation:
            step.cos, step.sin = map(_address, rotation)
        step.scratch_bytes = self._library.scratch_bytes(widest, step.sequences.longest)
        step.scratch = self._buffer("scratch", self._threads * step.scratch_bytes)
        return step

    def _buffer(self, name: str, size_bytes: int) -> int:
        """A buffer's address. It is kept from call to call, since fresh pages would cost a tenth of a tile's time."""
        if len(self._buffers.get(name, ())) < size_bytes:
            self._buffers[name] = zeros(size_bytes)
        return _address(self._buffers[name])

    def _own(self, values: NDArray[Any]) -> int:
        self._owned.append(np.array(values, np.float32))
        return _address(self._owned[-1])


def _address(array: NDArray[Any]) -> int:
    assert array.flags.c_contiguous and array.dtype in (np.float32, np.int32, np.uint8)
    return int(array.ctypes.data)
