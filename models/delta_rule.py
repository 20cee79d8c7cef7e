"""Gated delta nets in an OpenVINO graph. `kernels/delta.c` explains the rule, and runs it wherever it was compiled.

OpenVINO's own operation takes ten times as long over a prompt as the chunked form here, which is the fallback.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels.calls import DELTA_HEAD, DELTA_TAPS, DeltaNet, Floats, Kernels, Segment
from ..kernels.operation import Output, kernel_node
from .layers import Node

_CHUNK_TOKENS = 64
_LENGTH_EPSILON = 1e-6


def state_floats(key_heads: int, value_heads: int) -> int:
    """Of one layer: a matrix for each value head, and then the convolution's inputs for the last three tokens."""
    return (value_heads * DELTA_HEAD + (DELTA_TAPS - 1) * (2 * key_heads + value_heads)) * DELTA_HEAD


class Recurrence:
    """Adds delta nets to one graph. Its caller keeps it, and sets `segments` before each run of the graph."""

    def __init__(self, kernels: Kernels | None) -> None:
        self.kernels, self.segments = kernels, list[Segment]()

    def mix(self, net: DeltaNet, projected: Node, gates: Node) -> Node:
        """Each, and the result, is [tokens, 1, channels]."""
        packed, width = self.kernels and self.kernels.delta(net), net.value_heads * DELTA_HEAD

        def run(recurrence: Recurrence, output: Output, inputs: list[NDArray[Any]]) -> None:
            given, its_gates = (array[:, 0] for array in inputs)
            y = output([len(given), 1, width])[:, 0]
            if recurrence.kernels and packed:
                recurrence.kernels.recur(packed, given.copy(), its_gates, y, recurrence.segments)
            else:
                y[:] = recur_in_chunks(net, given, its_gates, recurrence.segments)

        return kernel_node(self, run, [projected, gates], [-1, 1, width])


def recur_in_chunks(net: DeltaNet, projected: Floats, gates: Floats, segments: Sequence[Segment]) -> Floats:
    """What `Kernels.recur` does, in NumPy."""
    heads, channels, matrix_floats = net.value_heads, net.taps.shape[1], net.value_heads * DELTA_HEAD**2
    own = slice(net.state_offset, net.state_offset + state_floats(net.key_heads, heads))
    rates, log_decays = (
        _sigmoid(gates[:, :heads]),
        -net.decay_rates * np.logaddexp(0, gates[:, heads:] + net.time_biases),
    )
    y, first = np.empty((len(projected), heads, DELTA_HEAD), np.float32), 0
    for end, source, target in segments:
        before = np.zeros_like(target[own]) if source is None else source[own]
        state = before[:matrix_floats].reshape(heads, DELTA_HEAD, DELTA_HEAD)
        inputs = np.concatenate([before[matrix_floats:].reshape(-1, channels), projected[first:end, :channels]])
        mixed = sum(tap * inputs[age : age + end - first] for age, tap in enumerate(net.taps))
        by_head = (mixed * _sigmoid(mixed)).reshape(end - first, -1, DELTA_HEAD).swapaxes(0, 1)
        unit = by_head[: 2 * net.key_heads]
        unit = unit / np.sqrt(np.square(unit).sum(-1, keepdims=True) + _LENGTH_EPSILON)
        queries, keys = np.split(np.repeat(unit, heads // net.key_heads, axis=0), 2)
        for start in range(first, end, _CHUNK_TOKENS):
            tokens, local = (
                slice(start, min(end, start + _CHUNK_TOKENS)),
                slice(start - first, start - first + _CHUNK_TOKENS),
            )
            parts = queries[:, local] * DELTA_HEAD**-0.5, keys[:, local], by_head[2 * net.key_heads :, local]
            read, state = _chunk(state, *parts, rates[tokens].T, log_decays[tokens].T)
            y[tokens] = read.swapaxes(0, 1)
        target[own], first = np.concatenate([state.ravel(), inputs[1 - DELTA_TAPS :].ravel()]), end
    y *= net.gain / np.sqrt(np.square(y).mean(-1, keepdims=True) + net.epsilon)
    return y.reshape(len(y), -1) * projected[:, channels:] * _sigmoid(projected[:, channels:])


def _chunk(
    state: Floats, queries: Floats, keys: Floats, values: Floats, rates: Floats, log_decays: Floats
) -> tuple[Floats, Floats]:
    """All are [heads, tokens, ...]. What a token writes depends linearly on what the earlier ones wrote: one system."""
    elapsed = np.cumsum(log_decays, axis=1, dtype=np.float64)  # Differences of large sums would lose digits in f32.
    survival = np.tril(np.exp(np.minimum(0, elapsed[:, :, None] - elapsed[:, None]))).astype(np.float32)  # [to, from]
    kept, across = np.exp(elapsed)[..., None].astype(np.float32), keys.swapaxes(1, 2)
    system = np.tril(rates[..., None] * survival * (keys @ across), -1) + np.eye(keys.shape[1], dtype=np.float32)
    written = np.linalg.solve(system, rates[..., None] * (values - kept * (keys @ state)))
    read = kept * (queries @ state) + (survival * (queries @ across)) @ written
    return read, kept[:, -1:] * state + across @ (survival[:, -1, :, None] * written)


def _sigmoid(x: Any) -> Floats:
    result: Floats = 0.5 + 0.5 * np.tanh(0.5 * x)
    return result
