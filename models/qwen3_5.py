"""Qwen3.5: Qwen3-VL's encoder, before a decoder in which three layers of four are gated delta nets."""

from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import openvino.opset13 as op
from numpy.typing import NDArray
from pydantic import Field, model_validator

from ..kernels import library
from ..kernels.calls import DELTA_HEAD, DELTA_TAPS, DeltaNet, Kernels
from .decoder import DecoderConfig
from .delta_rule import state_floats
from .kernel_layers import packed_mlp, packed_norm, stacked
from .layers import Layers, Node, integers, rotate, split_heads
from .qwen3_vl import Qwen3VL, Vision
from .rotary import Positions, Rotary, frequencies, rotary_inputs
from .transformer import LAYER_NAMES, Mixing, Transformer
from .weights import Weights

_PROJECTIONS = "linear_attn.in_proj_qkv", "linear_attn.in_proj_z"
_GATES = "linear_attn.in_proj_b", "linear_attn.in_proj_a"  # They stay in 16 bits, since a decay's error piles up.


class PartialRotary(Rotary, frozen=True):
    """Only a head's first channels turn. `order` moves them to where a whole rotation has its first frequencies."""

    partial_rotary_factor: float = Field(0.25, gt=0, le=1)

    def order(self, head_size: int) -> NDArray[np.intp]:
        turning = int(head_size * self.partial_rotary_factor)
        halves = (np.arange(*ends).reshape(2, -1) for ends in ((0, turning), (turning, head_size)))
        return np.hstack(list(halves)).ravel()

    def inputs(self, positions: Positions, head_size: int) -> dict[str, NDArray[np.float32]]:
        count, angles = int(head_size * self.partial_rotary_factor) // 2, np.zeros((len(positions), head_size // 2))
        angles[:, :count] = positions[:, self._axes(count)] * frequencies(self.rope_theta, count)
        return rotary_inputs(angles[:, None, None])


class HybridConfig(DecoderConfig, frozen=True):
    head_dim: int = Field(256, multiple_of=32)
    rope_scaling: PartialRotary
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...]
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: Literal[128] = DELTA_HEAD
    linear_value_head_dim: Literal[128] = DELTA_HEAD
    linear_conv_kernel_dim: Literal[4] = DELTA_TAPS
    attention_bias: Literal[False] = False
    attn_output_gate: Literal[True] = True

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if len(self.layer_types) != self.num_hidden_layers or "full_attention" not in self.layer_types:
            raise ValueError("layer_types must name each layer, and one at least with full attention")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        return self


class HybridDecoder(Transformer):
    """Its attention has a gate for each head, and its norms keep their gains less 1."""

    config: HybridConfig
    _gain_offset = 1.0

    @property
    def kv_layers(self) -> int:
        return self.config.layer_types.count("full_attention")

    @property
    def state_floats(self) -> int:
        return (self.config.num_hidden_layers - self.kv_layers) * self._layer_floats

    def _mix(self, index: int, layer: Layers, normal: Node, mixing: Mixing) -> tuple[Node, str]:
        config, size = self.config, self.config.head_size
        if config.layer_types[index] == "linear_attention":
            parts = (op.concat([layer.linear(it, normal) for it in names], -1) for names in (_PROJECTIONS, _GATES))
            return mixing.recurrence.mix(self._delta_net(index, layer), *parts), "linear_attn.out_proj"

        def turned(name: str, heads: Node) -> Node:
            heads = layer.rms_norm(f"self_attn.{name}_norm", heads, config.rms_norm_eps)
            return rotate(op.gather(heads, integers(self._order), integers(3)), mixing.cos, mixing.sin, size)

        with_gates = split_heads(layer.linear("self_attn.q_proj", normal), config.num_attention_heads, 2 * size)
        query, gate = op.split(with_gates, 3, 2).outputs()
        key = split_heads(layer.linear("self_attn.k_proj", normal), config.kv_heads, size)
        place, value = config.layer_types[:index].count("full_attention"), layer.linear("self_attn.v_proj", normal)
        mixed = mixing.attention.attend(place, turned("q", query), turned("k", key), value)
        return op.multiply(self._in_a_row(mixed), op.sigmoid(self._in_a_row(gate))), LAYER_NAMES.out

    def _packed_layer(self, index: int, layer: Layers, kernels: Kernels) -> library.Layer:
        norm, (up, down) = (
            packed_norm(layer, "input_layernorm", self._norm),
            packed_mlp(layer, LAYER_NAMES, self._norm, 16),
        )
        if self.config.layer_types[index] == "linear_attention":
            qkv, gates = (kernels.pack(stacked(layer, *names), None, 16, norm) for names in (_PROJECTIONS, _GATES))
            out, net = kernels.pack(stacked(layer, "linear_attn.out_proj"), None, 16), self._delta_net(index, layer)
            return library.Layer(qkv=qkv, out=out, up=up, down=down, delta=kernels.delta(net), gates=gates)
        heads, kv_heads, size = self.config.num_attention_heads, self.config.kv_heads, self.config.head_size
        # The checkpoint has each query beside its gate. The kernel takes queries, keys, values and then gates.
        rows = np.arange((2 * heads + 2 * kv_heads) * size).reshape(-1, size)
        queries, gate_rows, (keys, values) = (
            rows[: 2 * heads : 2],
            rows[1 : 2 * heads : 2],
            np.split(rows[2 * heads :], 2),
        )
        order = np.concatenate([queries[:, self._order], keys[:, self._order], values, gate_rows]).ravel()
        head_norms = [packed_norm(layer, f"self_attn.{name}_norm", self._norm) for name in "qk"]
        head_norms = [it._replace(gain=it.gain[self._order]) for it in head_norms]
        qkv = kernels.pack(stacked(layer, *LAYER_NAMES.qkv, order=order), None, 16, norm)
        attention = kernels.attention(heads, kv_heads, size, 16, head_norms, is_gated=True)
        return library.Layer(qkv, attention, kernels.pack(stacked(layer, LAYER_NAMES.out), None, 16), up, down)

    def _is_coded(self, name: str) -> bool:
        return super()._is_coded(name) and not name.removesuffix(".weight").endswith(_GATES)

    def _delta_net(self, index: int, layer: Layers) -> DeltaNet:
        config, names = self.config, ("conv1d.weight", "A_log", "dt_bias", "norm.weight")
        taps, log_rates, time_biases, gain = (layer.tensor(f"linear_attn.{name}").astype(np.float32) for name in names)
        offset = config.layer_types[:index].count("linear_attention") * self._layer_floats
        shape = config.linear_num_key_heads, config.linear_num_value_heads, config.rms_norm_eps, offset
        return DeltaNet(*shape, np.ascontiguousarray(taps[:, 0].T), np.exp(log_rates), time_biases, gain)

    @property
    def _layer_floats(self) -> int:
        return state_floats(self.config.linear_num_key_heads, self.config.linear_num_value_heads)

    @cached_property
    def _order(self) -> NDArray[np.intp]:
        return self.config.rope_scaling.order(self.config.head_size)


class ShallowVision(Vision, frozen=True):
    deepstack_visual_indexes: tuple[int, ...] = Field((), max_length=0)


class Qwen35(Qwen3VL):
    _vision_config, _mrope_section = ShallowVision, (11, 11, 10)

    def _new_decoder(self, weights: Weights, prefix: str, text: dict[str, Any], deep_features: int) -> Transformer:
        return HybridDecoder(weights, prefix, HybridConfig.model_validate(text))
