"""A checkpoint's transformer layers, packed for our own kernels."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ..kernels import calls, library
from .layers import Layers


class Norm(NamedTuple):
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


def packed_norm(layer: Layers, name: str, norm: Norm) -> calls.Norm:
    shift = layer.tensor(f"{name}.bias") if layer.has(f"{name}.bias") else None
    return calls.Norm(*norm, layer.tensor(f"{name}.weight"), shift)


def packed_layer(layer: Layers, names: LayerNames, norm: Norm, attention: library.Attention) -> library.Layer:
    """Its linear layers have as many bits as the attention's queries and keys."""

    def packed(parts: Sequence[str], norm_name: str = "", activation: calls.Activation = None) -> library.Linear:
        assert layer.kernels
        matrix = np.concatenate([layer.tensor(f"{part}.weight") for part in parts])
        bias = np.concatenate([layer.bias(part) for part in parts])
        before = packed_norm(layer, norm_name, norm) if norm_name else None
        return layer.kernels.pack(matrix, bias, attention.bits, before, activation)

    up = packed(names.up, names.mlp_norm, "gated_silu" if len(names.up) > 1 else "gelu")
    qkv = packed(names.qkv, names.attention_norm)
    return library.Layer(qkv, attention, packed([names.out]), up, packed([names.down]))
