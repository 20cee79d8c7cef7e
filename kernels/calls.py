"""The kernels, called with NumPy's arrays."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import library

Floats = NDArray[np.float32]
Integers = NDArray[np.int32]
Bits = Literal[8, 16]
Activation = Literal["gelu", "gated_silu"] | None

BLOCK_TOKENS = _PANEL = 32
GROUP = 32
DELTA_HEAD: Final = 128
DELTA_TAPS: Final = 4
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


class Segment(NamedTuple):
    """Tokens that take a sequence from one recurrent state to another. They begin where the segment before ends."""

    end: int
    source: Floats | None  # None at the sequence's start
    target: Floats


class Codes(NamedTuple):
    """A matrix whose weights are (code - zero) * scale, with a zero and a scale for each `GROUP` inputs of a row."""

    codes: NDArray[np.uint8]  # [outputs, bytes]; of two codes in a byte, the lower comes first
    scales: Floats  # [outputs, groups]
    zeros: Floats

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.scales.shape[1] * GROUP

    @property
    def bits(self) -> int:
        return 8 * int(self.codes.shape[1]) // self.shape[1]

    def rows(self, which: NDArray[Any]) -> "Codes":
        return Codes(self.codes[which], self.scales[which], self.zeros[which])


class DeltaNet(NamedTuple):
    """What a gated delta net has besides its linear layers. kernels.h explains the fields."""

    key_heads: int
    value_heads: int
    epsilon: float
    state_offset: int
    taps: Floats
    decay_rates: Floats
    time_biases: Floats
    gain: Floats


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
        matrix: NDArray[Any] | Codes,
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
        code_bits = matrix.bits if isinstance(matrix, Codes) else 0
        measure = self._library.coded_panel_bytes if code_bits else self._library.panel_bytes
        panels = zeros(math.ceil(len(order) / _PANEL), measure(inputs, code_bits or bits))
        biases = np.zeros(len(panels) * _PANEL, np.float32)
        biases[: len(order)] = 0 if bias is None else bias[order]
        step, count = self._step(0, inputs), max(1, _PIECE_VALUES // (inputs * _PANEL)) * _PANEL
        for start in range(0, len(order), count):
            rows, target = order[start : start + count], _address(panels[start // _PANEL])
            if isinstance(matrix, Codes):
                assert bits == 16 and not (norm and norm.shift is not None)
                coded: Sequence[NDArray[Any]] = matrix.rows(rows)
                self._library.pack_codes(step, *map(_address, coded), len(rows), inputs, code_bits, target)
                continue
            piece = np.ascontiguousarray(matrix[rows], np.float32)
            if norm and norm.shift is not None:
                biases[start : start + len(piece)] += np.einsum("oi,i", piece, norm.shift.astype(np.float32))
            self._library.pack_weights(step, _address(piece), len(piece), inputs, bits, target)
        self._owned.append(panels)
        layer = library.Linear(inputs, outputs, bits, code_bits, activation=_ACTIVATIONS[activation])
        layer.panels, layer.bias = _address(panels), self._own(biases)
        if norm:
            layer.norm, layer.epsilon, layer.gain = _NORMS[norm.kind], norm.epsilon, self._own(norm.gain)
        return layer

    def attention(
        self, heads: int, kv_heads: int, head_size: int, bits: Bits, norms: Sequence[Norm] = (), is_gated: bool = False
    ) -> library.Attention:
        """`norms` are of queries and of keys."""
        attention = library.Attention(heads, kv_heads, head_size, bits, is_gated)
        if norms:
            attention.epsilon = norms[0].epsilon
            attention.query_gain, attention.key_gain = (self._own(norm.gain) for norm in norms)
        return attention

    def delta(self, net: DeltaNet) -> library.Delta:
        return library.Delta(*net[:4], *map(self._own, net[4:]))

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

    def recur(
        self, delta: library.Delta, projected: Floats, gates: Floats, y: Floats, segments: Sequence[Segment]
    ) -> None:
        """Overwrites `projected`."""
        step = self._step(len(projected), DELTA_HEAD, segments=segments)
        self._library.recur(step, delta, _address(projected), _address(gates), _address(y))

    def run_layers(
        self,
        layers: Sequence[library.Layer],
        x: Floats,
        sequences: Sequences,
        rotation: Sequence[Floats] = (),
        caches: NDArray[np.uint8] | None = None,
        kept: Integers | None = None,
        segments: Sequence[Segment] = (),
    ) -> None:
        """Overwrites `x`. `caches` is [layers with attention, blocks, bytes]. Without it, KV lasts for one layer."""
        first, tokens, stack = layers[0], len(sequences.positions), (library.Layer * len(layers))(*layers)
        if caches is None:
            size_bytes = (int(sequences.blocks.max()) + 1) * self.block_bytes(first.attention)
            start, stride = self._buffer("cache", size_bytes), 0
        else:
            start, stride = _address(caches), caches.strides[0]
        for index, layer in enumerate(layer for layer in stack if not layer.delta.value_heads):
            layer.attention.cache = start + index * stride
        kinds = {layer.delta.value_heads: layer for layer in layers}.values()
        widest = max(max(it.qkv.outputs + it.gates.outputs, it.up.outputs, it.qkv.inputs) for it in kinds)
        narrow = self._buffer("narrow", 4 * tokens * max(layer.out.inputs for layer in kinds))
        wide = self._buffer("wide", 4 * tokens * widest)
        rows = (None, 0) if kept is None else (_address(kept), len(kept))
        step = self._step(tokens, widest, sequences, rotation, segments)
        self._library.run_layers(step, stack, len(stack), _address(x), narrow, wide, *rows)

    def _step(
        self,
        tokens: int,
        widest: int,
        sequences: Sequences | None = None,
        rotation: Sequence[Floats] = (),
        segments: Sequence[Segment] = (),
    ) -> library.Step:
        step = library.Step(tokens, self._threads)
        if sequences:
            if (longest := int(sequences.lengths.max())) > MAX_TOKENS:
                raise ValueError(f"a sequence has {longest} tokens, and the kernels take {MAX_TOKENS} at most")
            step.sequences = library.Sequences(*map(_address, sequences), longest)
        if rotation:
            step.cos, step.sin = map(_address, rotation)
        if segments:
            assert segments[-1].end == tokens
            listed = [
                library.Segment(end, None if start is None else _address(start), _address(to))
                for end, start, to in segments
            ]
            step.segments, step.segment_count = (library.Segment * len(listed))(*listed), len(listed)
        step.scratch_bytes = self._library.scratch_bytes(widest, step.sequences.longest, tokens)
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
