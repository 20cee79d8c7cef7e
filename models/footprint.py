"""How much memory a model's weights take, from its config alone."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ..configs.errors import SetupError
from ..configs.settings import WeightFormat

_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")  # of a container, in bytes, or "max"
_BYTES_BESIDE_WEIGHTS = 1 << 29  # the least that the process and one request take
# For a weight of the decoder's layers, of its head, and of the encoder.
_WEIGHT_BYTES: dict[WeightFormat, tuple[float, ...]] = {
    "stored": (2, 2, 2),
    "int8": (1, 1, 1),
    "int4": (5 / 8, 9 / 8, 2),
}


class WeightCounts(NamedTuple):
    """Each is a little under the true number, so that no model is refused that would have fitted."""

    layers: int
    head: int
    encoder: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> "WeightCounts":
        """A size that the config leaves to its default counts as 0."""
        text, vision = config.get("text_config") or config, config.get("vision_config") or {}
        width, vision_width = text.get("hidden_size", 0), vision.get("hidden_size", 0)
        head_size = text.get("head_dim") or width // text.get("num_attention_heads", 1)
        heads = text.get("num_attention_heads", 0) + (text.get("num_key_value_heads") or 0)
        values = 128 * text.get("linear_num_value_heads", 0)
        mixing = {"linear_attention": 3 * values + 256 * text.get("linear_num_key_heads", 0)}
        kinds = text.get("layer_types") or ["full_attention"] * text.get("num_hidden_layers", 0)
        outputs = sum(3 * text.get("intermediate_size", 0) + mixing.get(kind, 2 * heads * head_size) for kind in kinds)
        vision_outputs = 4 * vision_width + 2 * vision.get("intermediate_size", 0)
        vision_layers = vision.get("depth") or vision.get("num_hidden_layers", 0)
        return cls(width * outputs, width * text.get("vocab_size", 0), vision_layers * vision_width * vision_outputs)

    def needed_bytes(self, format: WeightFormat) -> int:
        sizes = (count * each for count, each in zip(self, _WEIGHT_BYTES[format], strict=True))
        return int(sum(sizes)) + _BYTES_BESIDE_WEIGHTS


def memory_here() -> int:
    total_bytes: int = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):
        return min(total_bytes, int(_MEMORY_LIMIT.read_text()))
    return total_bytes


def check_fits(name: str, config: dict[str, Any], format: WeightFormat, memory_bytes: int) -> None:
    counts = WeightCounts.of(config)
    if (needed := counts.needed_bytes(format)) > memory_bytes:
        fitting = [it for it in _WEIGHT_BYTES if counts.needed_bytes(it) <= memory_bytes]
        options = [f"--weights {it} needs {counts.needed_bytes(it) / 1e9:.1f} GB" for it in fitting]
        advice = ", and ".join(options) or "Choose a smaller model, or name a cluster with larger nodes as --address"
        sizes = (
            f"at least {needed / 1e9:.1f} GB with {format} weights, but this machine has {memory_bytes / 1e9:.1f} GB"
        )
        raise SetupError(f"model {name!r} needs {sizes}. {advice}.")
