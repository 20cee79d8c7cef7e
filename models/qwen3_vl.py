"""Qwen3-VL: inner vision layers feed the decoder's first layers too, and a video's time is written as text."""

import math
from typing import Any, Literal

import numpy as np
import openvino.opset13 as op
from numpy.typing import NDArray

from ..configs.settings import Precision
from .checkpoint import Checkpoint
from .kernel_layers import LayerNames, NormConfig
from .layers import Layers, Node, parameter
from .layout import Layout, Pixels, Sampling
from .qwen_vl import NORM_EPSILON, VIDEO, QwenVL, VisionConfig
from .tower import TowerShape, tower_for
from .weights import Weights

_NAMES = LayerNames("norm1", ("attn.qkv",), "attn.proj", "norm2", ("mlp.linear_fc1",), "mlp.linear_fc2")


class Vision(VisionConfig, frozen=True):
    deepstack_visual_indexes: tuple[int, ...]
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class Qwen3VL(QwenVL):
    _vision: Vision
    _vision_config, _mrope_section = Vision, (24, 20, 20)

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        vision = self._vision_config.model_validate(checkpoint.json("config.json").get("vision_config"))
        rope = {"mrope_section": self._mrope_section, "mrope_interleaved": True}
        super().__init__(checkpoint, weights, vision, rope, deep_features=len(vision.deepstack_visual_indexes))

    def encoder_inputs(self, tile: Pixels) -> dict[str, NDArray[Any]]:
        """The learnt positions are a square table, stretched over the patches."""
        table, (rows, columns) = self._weights[f"{self._prefix}pos_embed.weight"], self._patch_places(tile)
        side = math.isqrt(len(table))
        down, across = _stretch(side, rows.max() + 1), _stretch(side, columns.max() + 1)
        stretched = across @ (down @ table.astype(np.float32).reshape(side, -1)).reshape(len(down), side, -1)
        return super().encoder_inputs(tile) | {"positions": stretched[rows, columns][None]}

    def _video_layout(self, sampling: Sampling, rows: int, columns: int) -> Layout:
        times_s = sampling.times_s
        pairs = zip(times_s[::2], [*times_s[1::2], times_s[-1]], strict=False)
        middles_s = tuple((first + second) / 2 for first, second in pairs)
        text = "".join(f"<{time_s:.1f} seconds>{VIDEO}" for time_s in middles_s)
        return Layout(text, len(middles_s), rows, columns, times_s=middles_s)

    def _video_times(self, layout: Layout) -> dict[str, Any]:
        return {"timestamps": [*layout.times_s]}

    def _tower(self, layers: Layers, precision: Precision, x: Node, rotation: tuple[Node, Node]) -> Node:
        vision, features, first = self._vision, list[Node](), 0
        shape = TowerShape(_NAMES, NormConfig("layer", NORM_EPSILON), vision.hidden_size, vision.num_heads, rotation)
        tower = tower_for(layers, precision, shape)
        x = tower.enter(op.add(x, parameter("positions", [1, -1, vision.hidden_size])))
        for last in sorted({*vision.deepstack_visual_indexes, vision.depth - 1}):
            x, first = tower.run([layers.under(f"blocks.{index}") for index in range(first, last + 1)], x), last + 1
            if last in vision.deepstack_visual_indexes:
                merger = layers.under(f"deepstack_merger_list.{vision.deepstack_visual_indexes.index(last)}")
                merged = self._merge_patches(tower.leave(x))
                features.append(_project(merger, merger.layer_norm("norm", merged, NORM_EPSILON)))
        merged = self._merge_patches(layers.layer_norm("merger.norm", tower.leave(x), NORM_EPSILON))
        return op.concat([_project(layers.under("merger"), merged), *features], -1)


def _project(merger: Layers, x: Node) -> Node:
    return merger.linear("linear_fc2", op.gelu(merger.linear("linear_fc1", x), "erf"))


def _stretch(side: int, count: int) -> NDArray[np.float32]:
    """The [count, side] matrix of linear interpolation, from corner to corner."""
    distances = np.abs(np.linspace(0, side - 1, count)[:, None] - np.arange(side))
    weights: NDArray[np.float32] = np.maximum(1 - distances, 0).astype(np.float32)
    return weights
