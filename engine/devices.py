"""OpenVINO devices: which there are, what they compute in, and which cores they may use."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import openvino as ov

from ..configs.settings import Precision, Precisions

DTYPES: dict[Precision, np.dtype[np.generic]] = {
    "f32": np.dtype(np.float32),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16": np.dtype(np.float16),
    "int8-bf16": np.dtype(ml_dtypes.bfloat16),
    "int8-f32": np.dtype(np.float32),
}
_CAPABILITIES: dict[Precision, str] = {"bf16": "BF16", "f16": "FP16", "f32": "FP32"}  # as `auto` prefers them
# On a CPU, each size of step gets kernels of about 1 MB. Two caches hold them, and by default keep thousands.
_KEPT_KERNELS, _KEPT_ONEDNN_KERNELS = 200, 64
_INT8_GROUP_CHANNELS = 128  # that share a scale, of one token
# Published models' activations pass f16's 65,504. A GPU divides them by this, and makes up for it later.
_F16_ACTIVATIONS_SCALE = 8.0
_CPU_INFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Device:
    name: str
    precision: Precision
    threads: int | None = None  # None leaves it to OpenVINO

    @property
    def needs_static_shapes(self) -> bool:
        return self.name.startswith("NPU")

    def compile(self, graph: ov.Model, **extra: object) -> ov.CompiledModel:
        """Left alone, the plugins quantise activations and the KV cache, which no key would know of."""
        float_type = self.precision.removeprefix("int8-")
        properties = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": float_type,
            "KV_CACHE_PRECISION": float_type,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": _INT8_GROUP_CHANNELS if self.precision == "int8-f32" else 0,
        }
        if float_type == "f16":
            properties["ACTIVATIONS_SCALE_FACTOR"] = _F16_ACTIVATIONS_SCALE
        if self.name == "CPU":
            properties |= {"ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}
            properties |= {"INFERENCE_NUM_THREADS": self.threads or 0}
            extra["CPU_RUNTIME_CACHE_CAPACITY"] = _KEPT_KERNELS  # The plugin takes this one without listing it.
            os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(_KEPT_ONEDNN_KERNELS))
        core = ov.Core()
        known = core.get_property(self.name, "SUPPORTED_PROPERTIES")
        properties = {name: value for name, value in properties.items() if known.get(name) == "RW"}
        return core.compile_model(graph, self.name, properties | extra)


class Devices(NamedTuple):
    decoder: Device
    encoder: Device

    @property
    def precisions(self) -> Precisions:
        return Precisions(self.decoder.precision, self.encoder.precision)


def native_precisions() -> dict[str, tuple[Precision, ...]]:
    """For each device of this machine: the floats with the best first, and then int8 in the same order."""
    core = ov.Core()
    found: dict[str, tuple[Precision, ...]] = {}
    for name in core.available_devices:
        capabilities = core.get_property(name, "OPTIMIZATION_CAPABILITIES")
        found[name] = tuple(precision for precision, word in _CAPABILITIES.items() if word in capabilities)
    if "CPU" in found and _has_vnni():
        found["CPU"] += ("int8-bf16", "int8-f32") if "bf16" in found["CPU"] else ("int8-f32",)
    return {name: precisions for name, precisions in found.items() if precisions}


def _has_vnni() -> bool:
    """Without these instructions int8 is no faster than floats, and saturates. OpenVINO lists INT8 all the same."""
    return _CPU_INFO.exists() and not {"avx512_vnni", "avx_vnni"}.isdisjoint(_CPU_INFO.read_text().split())


def usable_cpus() -> list[int]:
    """With the threads of one physical core side by side, so that they go to the same worker."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))

    def siblings(cpu: int) -> tuple[int, int]:
        path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        listed = path.read_text() if path.exists() else str(cpu)
        return int(listed.replace("-", ",").split(",")[0]), cpu

    return sorted(os.sched_getaffinity(0), key=siblings)


def pin_process(cpus: tuple[int, ...]) -> None:
    """Pins every thread, and so those they start. Must come before OpenVINO's first use. Only Linux can."""
    if cpus and hasattr(os, "sched_setaffinity"):
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(ProcessLookupError):  # it has just ended
                os.sched_setaffinity(int(thread.name), cpus)
