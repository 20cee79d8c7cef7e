"""A tile and a prefill in each precision, and each kernel's share of the CPU's peak. All take turns on one core.

ONEDNN_MAX_CPU_ISA=AVX2 or AVX512_CORE_VNNI holds our kernels to an older instruction set, and OpenVINO's but for its
layers in f32.
"""

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.harness import machine, print_table
from prefill_pool.configs.settings import Settings, is_int8
from prefill_pool.engine.devices import Device, native_precisions
from prefill_pool.engine.encoder import Encoder
from prefill_pool.engine.language_model import LanguageModel
from prefill_pool.kernels import calls, library
from prefill_pool.models.attention import Window
from prefill_pool.models.registry import load_model
from tests.support.samples import REAL_MODEL, drawing

ROUNDS, PROMPT_TOKENS = 7, 880
LAYERS, PATCHES, WIDTH, HEADS = 12, 1024, 768, 12  # of the encoder
IDLE_ROUNDS = 20_000_000

Work = Callable[[], object]


def prefill(model: LanguageModel) -> None:
    window = Window(0, PROMPT_TOKENS, range(-(-PROMPT_TOKENS // model.backend.block_size)))
    model.forward(model.embed(range(PROMPT_TOKENS)), np.zeros((PROMPT_TOKENS, 3), np.int32), [window], [])


def kernel_work(kernels: calls.Kernels, bits: calls.Bits) -> Iterator[tuple[str, Work, float]]:
    """Each kernel of one layer, with the 16-bit products that would take as long as its own."""
    random, norm = np.random.default_rng(0), calls.Norm("layer", 1e-6, np.ones(WIDTH))

    def rows(width: int) -> calls.Floats:
        (array := calls.zeros(PATCHES, 4 * width).view(np.float32))[:] = random.normal(size=(PATCHES, width))
        return array

    for name, inputs, outputs, options in [
        ("norm, queries, keys and values", WIDTH, 3 * WIDTH, (norm,)),
        ("attention's output, residual", WIDTH, WIDTH, ()),
        ("norm, MLP's first layer, GELU", WIDTH, 4 * WIDTH, (norm, "gelu")),
        ("MLP's second layer, residual", 4 * WIDTH, WIDTH, ()),
    ]:
        layer = kernels.pack(random.normal(0, 0.03, (outputs, inputs)), None, bits, *options)
        work = partial(kernels.linear, layer, rows(inputs), rows(outputs), adds=not options)
        yield name, work, PATCHES * inputs * outputs * bits / 16
    attention = kernels.attention(HEADS, HEADS, WIDTH // HEADS, bits)
    fields = range(PATCHES), [PATCHES] * PATCHES, [0] * PATCHES, range(PATCHES // calls.BLOCK_TOKENS)
    sequences = calls.Sequences(*(np.array(field, np.int32) for field in fields))
    cache = calls.zeros(len(sequences.blocks), kernels.block_bytes(attention))
    work = partial(kernels.attend, attention, rows(3 * WIDTH), rows(WIDTH), sequences, cache)
    yield "attention", work, PATCHES**2 * WIDTH * (1 + bits / 16)


def in_turns(work: dict[object, Work]) -> dict[object, np.ndarray]:
    """The seconds of each round, after one to warm up."""
    seconds = defaultdict(list)
    for name, call in [*work.items()] * (1 + ROUNDS):
        began_s = time.perf_counter()
        call()
        seconds[name].append(time.perf_counter() - began_s)
    return {name: np.array(values[1:]) for name, values in seconds.items()}


def compare_precisions() -> None:
    model, tile, work = load_model(REAL_MODEL), np.array(drawing(0, (512, 512))), {}
    for precision in native_precisions()["CPU"]:
        if precision.endswith("bf16") and "ONEDNN_MAX_CPU_ISA" in os.environ:  # OpenVINO lists it even then.
            continue
        work["a tile", precision] = partial(Encoder(model, Device("CPU", precision, 1)).encode, tile)
        if not is_int8(precision):
            work["prefill", precision] = partial(prefill, LanguageModel(model, Device("CPU", precision, 1), Settings()))
    seconds = in_turns(work)
    rows = [
        [*key, f"{np.median(own) * 1e3:.0f}", f"{np.median(seconds[key[0], 'f32'] / own):.2f}x"]
        for key, own in sorted(seconds.items())
    ]
    print_table(["work", "precision", "ms", "against f32"], rows)


def compare_with_peak() -> None:
    name, build = next(iter(library.usable_builds().items()))
    kernels, idle = calls.Kernels(build, 1), partial(library.load(build).multiply_idly, IDLE_ROUNDS)
    parts = {
        (bits, part): rest for bits in (16, 8)[: 1 + (name != "avx2")] for part, *rest in kernel_work(kernels, bits)
    }
    seconds = in_turns({"peak": idle} | {key: work for key, (work, _) in parts.items()})
    peaks = idle() / seconds["peak"]  # products a second
    print(
        f"The {name} build. The core's peak is {statistics.median(peaks) / 1e9:.0f} billion 16-bit products a second.\n"
    )
    rows = [
        [*key, f"{np.median(seconds[key]) * LAYERS * 1e3:.0f}", f"{np.median(products / seconds[key] / peaks):.0%}"]
        for key, (_, products) in parts.items()
    ]
    print_table(["bits", "kernel", "ms of a tile", "of the peak"], rows)


if __name__ == "__main__":
    print(machine(), "\n")
    compare_precisions()
    compare_with_peak()
