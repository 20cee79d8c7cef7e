"""Qwen2.5-VL: most vision layers attend within windows, and a video's time lies in its positions."""

import math
from itertools import groupby
from typing import Any, Literal

import numpy as np
import openvino.opset13 as op
from numpy.typing import NDArray

from ..configs.settings import Precision
from .checkpoint import Checkpoint
from .kernel_layers import LayerNames, NormConfig
from .layers import Layers, Node, parameter
from .layout import Layout, Pixels, Sampling
from .qwen_vl import NORM_EPSILON, QwenVL, VisionConfig
from .tower import PatchWindows, TowerShape, tower_for
from .weights import Weights

_NAMES = LayerNames("norm1", ("attn.qkv",), "attn.proj", "norm2", ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")


class Vision(VisionConfig, frozen=True):
    """Published configs leave out values that equal transformers' defaults, so those stand here."""

    depth: int = 32
    patch_size: int = 14
    window_size: int = 112  # pixels
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)
    tokens_per_second: float = 4
    hidden_act: Literal["silu"] = "silu"


class Qwen25VL(QwenVL):
    _vision: Vision

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        vision = Vision.model_validate(checkpoint.json("config.json").get("vision_config"))
        super().__init__(checkpoint, weights, vision, {"mrope_section": (16, 24, 24)}, deep_features=0)
        self._window_side = vision.window_size // self._token_edge * 2  # patches

    def encoder_inputs(self, tile: Pixels) -> dict[str, NDArray[Any]]:
        """Windows at the edges are padded, so that all go through attention as one batch."""
        side, (rows, columns) = self._window_side, self._patch_places(tile)
        windows = rows // side * (columns.max() // side + 1) + columns // side
        seats = windows * side**2 + rows % side * side + columns % side
        members = np.full((windows.max() + 1, side**2), -1, np.int32)
        members.flat[seats] = np.arange(len(seats))
        return super().encoder_inputs(tile) | {
            "members": np.maximum(members, 0),
            "mask": np.where(members < 0, -np.inf, 0).astype(np.float32)[:, None, None],
            "seats": seats.astype(np.int32),
        }

    def _video_layout(self, sampling: Sampling, rows: int, columns: int) -> Layout:
        pairs, step = math.ceil(sampling.count / 2), 2 * sampling.stride_s * self._vision.tokens_per_second
        return Layout(f"<|vision_start|>{'<|video_pad|>' * pairs}<|vision_end|>", pairs, rows, columns, step)

    def _video_times(self, layout: Layout) -> dict[str, Any]:
        return {"second_per_grid_ts": layout.time_step / self._vision.tokens_per_second}

    def _tower(self, layers: Layers, precision: Precision, x: Node, rotation: tuple[Node, Node]) -> Node:
        vision, size = self._vision, self._window_side**2
        members, seats = parameter("members", [-1, size], np.int32), parameter("seats", [-1], np.int32)
        windows = PatchWindows(size, members, parameter("mask", [-1, 1, 1, size]), seats)
        shape = TowerShape(_NAMES, NormConfig("rms", NORM_EPSILON), vision.hidden_size, vision.num_heads, rotation)
        tower = tower_for(layers, precision, shape)
        x = tower.enter(x)
        for is_full, indices in groupby(range(vision.depth), vision.fullatt_block_indexes.__contains__):
            x = tower.run([layers.under(f"blocks.{index}") for index in indices], x, None if is_full else windows)
        merged = self._merge_patches(layers.rms_norm("merger.ln_q", tower.leave(x), NORM_EPSILON))
        return layers.linear("merger.mlp.2", op.gelu(layers.linear("merger.mlp.0", merged), "erf"))
