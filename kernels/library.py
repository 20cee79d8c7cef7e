"""Finds the build of the kernels that suits this CPU, and declares what kernels.h does."""

import ctypes
import os
from ctypes import POINTER, Structure, c_float, c_int32, c_size_t, c_void_p
from functools import cache
from pathlib import Path

_CPU_INFO = Path("/proc/cpuinfo")
_AVX2 = {"avx2", "fma"}
_NEEDED_FLAGS = {  # for each build, the best first
    "avx512_vnni": _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
    "avx_vnni": _AVX2 | {"avx_vnni"},
    "avx2": _AVX2,
}
# oneDNN's switch holds OpenVINO to an older instruction set. We heed it too, so that one CPU can stand in for another.
_HIDDEN_FLAGS = {
    "AVX2": ("avx512", "avx_vnni", "amx"),
    "AVX2_VNNI": ("avx512", "amx"),
    "AVX512_CORE": ("avx512_vnni", "avx_vnni", "amx"),
    "AVX512_CORE_VNNI": ("amx",),
    "AVX512_CORE_BF16": ("amx",),
}


class Linear(Structure):
    _fields_ = (
        *((name, c_int32) for name in ("inputs", "outputs", "bits", "code_bits", "norm", "activation")),
        ("epsilon", c_float),
        *((name, c_void_p) for name in ("gain", "bias", "panels")),
    )


class Sequences(Structure):
    _fields_ = (*((name, c_void_p) for name in ("positions", "lengths", "tables", "blocks")), ("longest", c_int32))


class Attention(Structure):
    _fields_ = (
        *((name, c_int32) for name in ("heads", "kv_heads", "head_size", "bits", "is_gated")),
        ("epsilon", c_float),
        *((name, c_void_p) for name in ("query_gain", "key_gain", "cache")),
    )


class Delta(Structure):
    _fields_ = (
        *((name, c_int32) for name in ("key_heads", "value_heads")),
        ("epsilon", c_float),
        ("state_offset", c_size_t),
        *((name, c_void_p) for name in ("taps", "decay_rates", "time_biases", "gain")),
    )


class Segment(Structure):
    _fields_ = (("end", c_int32), ("source", c_void_p), ("target", c_void_p))


class Layer(Structure):
    _fields_ = (
        ("qkv", Linear),
        ("attention", Attention),
        *((name, Linear) for name in ("out", "up", "down")),
        ("delta", Delta),
        ("gates", Linear),
    )


class Step(Structure):
    _fields_ = (
        ("tokens", c_int32),
        ("threads", c_int32),
        ("sequences", Sequences),
        *((name, c_void_p) for name in ("cos", "sin", "scratch")),
        ("scratch_bytes", c_size_t),
        ("segments", POINTER(Segment)),
        ("segment_count", c_int32),
    )


def cpu_flags() -> set[str]:
    """The CPU's instruction sets, as Linux names them. Other systems give none."""
    hidden = _HIDDEN_FLAGS.get(os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper(), ())
    return {flag for flag in _all_cpu_flags() if not flag.startswith(hidden)}


def usable_builds(folder: Path = Path(__file__).parent) -> dict[str, Path]:
    """The builds that were compiled and that this CPU can run, the best first."""
    flags = cpu_flags()
    return {
        name: path for name in _NEEDED_FLAGS if _NEEDED_FLAGS[name] <= flags for path in folder.glob(f"_{name}.*so")
    }


@cache
def load(path: Path) -> ctypes.CDLL:
    """Its functions let go of the interpreter's lock while they run."""
    library, step, address = ctypes.CDLL(str(path)), POINTER(Step), c_void_p
    for name in ("panel_bytes", "coded_panel_bytes", "kv_block_bytes", "scratch_bytes", "multiply_idly"):
        getattr(library, name).restype = c_size_t
    library.pack_weights.argtypes = step, address, c_int32, c_int32, c_int32, address
    library.pack_codes.argtypes = step, address, address, address, c_int32, c_int32, c_int32, address
    library.recur.argtypes = step, POINTER(Delta), address, address, address
    library.linear.argtypes = step, POINTER(Linear), address, address, c_int32
    library.attend.argtypes = step, POINTER(Attention), address, address
    library.run_layers.argtypes = step, POINTER(Layer), c_int32, address, address, address, address, c_int32
    return library


@cache
def _all_cpu_flags() -> frozenset[str]:
    return frozenset(_CPU_INFO.read_text().split() if _CPU_INFO.exists() else ())
