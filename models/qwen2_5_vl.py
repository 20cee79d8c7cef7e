"""Qwen2.5-VL: most vision layers attend within windows, and a video's time lies in its positions."""

import math
from typing import Any, Literal

import numpy as np
import openvino.opset13 as op
from numpy.typing import NDArray

from ..configs.settings import Precision
from .checkpoint import Checkpoint
from .layers import Layers, Node, integers, parameter
from .layout import Layout, Pixels, Sampling
from .qwen_vl import NORM_EPSILON, QwenVL, VisionConfig
from .residual import Norm, residual_stream
from .weights import Weights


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
        members = parameter("members", [-1, self._window_side**2], np.int32)  # the patches of each window
        mask = parameter("mask", [-1, 1, 1, self._window_side**2])
        seats = parameter("seats", [-1], np.int32)  # each patch's place among all windows

        def to_windows(part: Node) -> Node:
            gathered = op.gather(op.squeeze(part, integers([0])), members, integers(1))
            return op.transpose(gathered, integers([1, 0, 2, 3]))  # [windows, heads, patches, head_size]

        def within_windows(*parts: Node) -> Node:
            mixed = op.transpose(op.scaled_dot_product_attention(*map(to_windows, parts), mask), integers([1, 0, 2, 3]))
            in_a_row = op.reshape(mixed, integers([1, self._vision.num_heads, -1, self._head_size]), False)
            return op.gather(in_a_row, seats, integers(2))

        stream = residual_stream(precision, Norm("rms", NORM_EPSILON), self._vision.hidden_size)
        x = stream.enter(x)
        for index in range(self._vision.depth):
            block = layers.under(f"blocks.{index}")
            mix = None if index in self._vision.fullatt_block_indexes else within_windows
            x = op.add(x, self._attention(stream, block, x, rotation, mix))
            gate, up = stream.read(block, "norm2", ["mlp.gate_proj", "mlp.up_proj"], x)
            x = op.add(x, stream.write(block, "mlp.down_proj", op.multiply(op.swish(gate), up)))
        merged = self._merge_patches(layers.rms_norm("merger.ln_q", stream.leave(x), NORM_EPSILON))
        return layers.linear("merger.mlp.2", op.gelu(layers.linear("merger.mlp.0", merged), "erf"))
