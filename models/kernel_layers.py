"""A checkpoint's transformer layers, packed for our own kernels."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels import calls, library
from .layers import Layers


class NormConfig(NamedTuple):
    kind: Literal["layer", "rms"]
    epsilon: float


class LayerNames(NamedTuple):
    """What a checkpoint calls the parts of one layer."""

    attention_norm: str
    qkv: tuple[str, ...]  # three, or one that holds them all
    out: str
    mlp_norm: str
    up: tuple[str, ...]  # one before GELU, or a gate before SiLU and then what it gates
    down: str


def packed_norm(layer: Layers, name: str, norm: NormConfig) -> calls.Norm:
    shift = layer.tensor(f"{name}.bias") if layer.has(f"{name}.bias") else None
    return calls.Norm(*norm, layer.gain(name), shift)


def stacked(layer: Layers, *names: str, order: NDArray[Any] | None = None) -> calls.Floats | calls.Codes:
    """The matrices of these linear layers one below the other, with their rows in `order` if one is given."""
    matrices, rows = [layer.matrix(name) for name in names], slice(None) if order is None else order
    if isinstance(matrices[0], calls.Codes):
        return calls.Codes(*(np.concatenate(parts)[rows] for parts in zip(*matrices, strict=True)))
    return np.concatenate(matrices, dtype=np.float32, casting="unsafe")[rows]


def packed_layer(layer: Layers, names: LayerNames, norm: NormConfig, attention: library.Attention) -> library.Layer:
    """Its linear layers have as many bits as the attention's queries and keys."""
    assert layer.kernels
    pack, bits, first_norm = layer.kernels.pack, attention.bits, packed_norm(layer, names.attention_norm, norm)
    qkv = pack(stacked(layer, *names.qkv), _biases(layer, *names.qkv), bits, first_norm)
    out = pack(stacked(layer, names.out), _biases(layer, names.out), bits)
    return library.Layer(qkv, attention, out, *packed_mlp(layer, names, norm, bits))


def packed_mlp(
    layer: Layers, names: LayerNames, norm: NormConfig, bits: calls.Bits
) -> tuple[library.Linear, library.Linear]:
    assert layer.kernels
    up, up_bias, down = stacked(layer, *names.up), _biases(layer, *names.up), stacked(layer, names.down)
    is_gated = len(names.up) > 1
    if is_gated and isinstance(up, np.ndarray) and isinstance(down, np.ndarray):  # Codes were made with these factors.
        factors = channel_factors(np.sqrt(np.einsum("oi,oi->o", up, up)).reshape(2, -1))
        up[len(factors) :] /= factors[:, None]
        up_bias[len(factors) :] /= factors
        down *= factors
    mlp_norm, pack = packed_norm(layer, names.mlp_norm, norm), layer.kernels.pack
    packed_up = pack(up, up_bias, bits, mlp_norm, "gated_silu" if is_gated else "gelu")
    return packed_up, pack(down, _biases(layer, names.down), bits)


def _biases(layer: Layers, *names: str) -> calls.Floats:
    return np.concatenate([layer.bias(name) for name in names])


def channel_factors(row_lengths: calls.Floats) -> calls.Floats:
    """By how much to shrink each channel of a gated MLP, from the [2, channels] lengths of its rows in gate and up.

    A channel of a gated MLP can reach 28,000 where the others are under 1, and the rounding of the weights that read it
    then drowns them all. Such a channel has long rows in `up`. So it is made smaller there, and its weights in `down`
    larger by as much, which leaves them more significant bits.
    """
    lengths = row_lengths.prod(0)
    factors: calls.Floats = np.sqrt(np.maximum(1, lengths / (np.median(lengths) + 1e-30)))
    return factors
