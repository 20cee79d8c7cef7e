"""A checkpoint's transformer layers, packed for our own kernels."""

from typing import Literal, NamedTuple

import numpy as np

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
    return calls.Norm(*norm, layer.tensor(f"{name}.weight"), shift)


def packed_layer(layer: Layers, names: LayerNames, norm: NormConfig, attention: library.Attention) -> library.Layer:
    """Its linear layers have as many bits as the attention's queries and keys."""

    def matrix(*parts: str) -> calls.Floats:
        return np.concatenate([layer.tensor(f"{part}.weight") for part in parts], dtype=np.float32, casting="unsafe")

    def bias(*parts: str) -> calls.Floats:
        return np.concatenate([layer.bias(part) for part in parts])

    assert layer.kernels
    pack, bits, is_gated = layer.kernels.pack, attention.bits, len(names.up) > 1
    up, up_bias, down = matrix(*names.up), bias(*names.up), matrix(names.down)
    if is_gated:
        _shrink_huge_channels(up, up_bias, down)
    return library.Layer(
        pack(matrix(*names.qkv), bias(*names.qkv), bits, packed_norm(layer, names.attention_norm, norm)),
        attention,
        pack(matrix(names.out), bias(names.out), bits),
        pack(up, up_bias, bits, packed_norm(layer, names.mlp_norm, norm), "gated_silu" if is_gated else "gelu"),
        pack(down, bias(names.down), bits),
    )


def _shrink_huge_channels(up: calls.Floats, up_bias: calls.Floats, down: calls.Floats) -> None:
    """Rescales the weights in place, without changing what the MLP computes.

    A channel of a gated MLP can reach 28,000 where the others are under 1, and the rounding of the weights that read it
    then drowns them all. Such a channel has long rows in `up`. So it is made smaller there, and its weights in `down`
    larger by as much, which leaves them more significant bits.
    """
    lengths = np.sqrt(np.einsum("oi,oi->o", up, up)).reshape(2, -1).prod(0)
    factors = np.sqrt(np.maximum(1, lengths / (np.median(lengths) + 1e-30)))
    up[len(factors) :] /= factors[:, None]
    up_bias[len(factors) :] /= factors
    down *= factors
