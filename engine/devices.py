"""OpenVINO devices: which there are, what they compute in, and which cores they may use."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import openvino as ov

from ..configs.settings import Precision, Precisions, needs_kernels
from ..kernels.calls import Kernels
from ..kernels.library import cpu_flags, usable_builds

DTYPES: dict[Precision, np.dtype[np.generic]] = {  # in which embeddings are stored
    "f32": np.dtype(np.float32),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16": np.dtype(np.float16),
    "int16": np.dtype(np.float16),  # Its 11 bits are about what the kernels' rows keep.
    "int8-int16": np.dtype(np.float16),
    "int8-bf16": np.dtype(ml_dtypes.bfloat16),
    "int8-f32": np.dtype(np.float32),
}
_CAPABILITIES: dict[Precision, str] = {"bf16": "BF16", "f16": "FP16", "f32": "FP32"}  # as `auto` prefers them
# On a CPU, each size of step gets kernels of about 1 MB. Two caches hold them, and by default keep thousands.
_KEPT_KERNELS, _KEPT_ONEDNN_KERNELS = 200, 64
_INT8_GROUP_CHANNELS = 128  # that share a scale, of one token
# Published models' activations pass f16's 65,504. A GPU divides them by this, and makes up for it later.
_F16_ACTIVATIONS_SCALE = 8.0


@dataclass(frozen=True)
class Device:
    name: str
    precision: Precision
    threads: int | None = None  # None leaves it to OpenVINO

    @property
    def needs_static_shapes(self) -> bool:
        return self.name.startswith("NPU")

    def new_kernels(self) -> Kernels | None:
        """Kernels for one graph, if the precision runs on our own."""
        return self.any_kernels() if needs_kernels(self.precision) else None

    def any_kernels(self) -> Kernels | None:
        """None where none were compiled for this CPU."""
        build = next(iter(usable_builds().values()), None)
        return Kernels(build, self.threads or len(usable_cpus())) if build else None

    def compile(self, graph: ov.Model, **extra: object) -> ov.CompiledModel:
        """Left alone, the plugins quantise activations and the KV cache, which no key would know of."""
        float_type = "f32" if needs_kernels(self.precision) else self.precision.removeprefix("int8-")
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
            # Beside the kernels little is left for OpenVINO, whose idle threads would spin on their cores.
            properties |= {"INFERENCE_NUM_THREADS": 1 if needs_kernels(self.precision) else self.threads or 0}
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
    """The precisions of each device here: those of 16 bits or more with the fastest first, and then int8 likewise."""
    core = ov.Core()
    found: dict[str, tuple[Precision, ...]] = {}
    for name in core.available_devices:
        capabilities = core.get_property(name, "OPTIMIZATION_CAPABILITIES")
        found[name] = tuple(precision for precision, word in _CAPABILITIES.items() if word in capabilities)
    if "CPU" in found:
        found["CPU"] = _with_integers(found["CPU"])
    return {name: precisions for name, precisions in found.items() if precisions}


def _with_integers(floats: tuple[Precision, ...]) -> tuple[Precision, ...]:
    """Our kernels are ahead of OpenVINO's, except of those that use AMX."""
    flags, builds = cpu_flags(), usable_builds()
    own: tuple[Precision, ...] = ("int16",) if builds else ()
    own_int8: tuple[Precision, ...] = ("int8-int16",) if builds.keys() - {"avx2"} else ()
    stock_int8: tuple[Precision, ...] = ("int8-bf16", "int8-f32") if "bf16" in floats else ("int8-f32",)
    # Without VNNI, int8 is no faster than floats, and saturates. OpenVINO lists INT8 all the same.
    stock_int8 *= not flags.isdisjoint({"avx512_vnni", "avx_vnni"})
    if "amx_bf16" in flags and "bf16" in floats:
        return *floats[:-1], *own, floats[-1], *stock_int8[:-1], *own_int8, *stock_int8[-1:]
    return *own, *floats, *own_int8, *stock_int8


def usable_cpus() -> list[int]:
    """This process's CPUs, with the threads of one physical core side by side, so that they go to the same worker."""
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
