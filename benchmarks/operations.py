"""Where a cold request's time goes on one core, operation by operation, beside a bare matmul."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import machine, print_table
from prefill_pool.configs.settings import Settings
from prefill_pool.engine.devices import Device, native_precisions
from prefill_pool.engine.encoder import Encoder
from prefill_pool.engine.language_model import LanguageModel
from prefill_pool.models.attention import Window
from prefill_pool.models.layers import Layers, ov, parameter
from prefill_pool.models.registry import load_model
from prefill_pool.models.weights import Weights
from tests.support.samples import REAL_MODEL, drawing

ROUNDS, PROMPT = 7, 880
PATCHES, WIDTH = 1024, 768
PARTS = FLOAT_LAYERS, INT8_LAYERS, ATTENTION, REST = "float layers", "int8 layers", "attention", "the rest"
BARE_GFLOP = 2 * PATCHES * WIDTH * 4 * WIDTH * 16 / 1e9


class Profiled(Device):
    def compile(self, graph: Any, **extra: object) -> Any:
        return super().compile(graph, PERF_COUNT=True, **extra)


def bare_matmuls(device: Device) -> Callable[[], object]:
    """Sixteen of the encoder's largest, with nothing between them."""
    random, x = np.random.default_rng(0), parameter("x", [1, PATCHES, WIDTH])
    y = x
    for shape in [(4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)] * 8:
        y = Layers(Weights([], "stored")).matmul(y, random.normal(0, shape[1] ** -0.5, shape).astype(np.float32))
    return partial(device.compile(ov.Model([y], [x])), random.normal(size=(1, PATCHES, WIDTH)).astype(np.float32))


def prefill(model: LanguageModel, chunk_tokens: int, read_all: bool = False) -> None:
    for start in range(0, PROMPT, chunk_tokens):
        end = min(PROMPT, start + chunk_tokens)
        window = Window(start, end, range(-(-end // model.backend.block_size)))
        tokens = list(range(end - start))
        model.forward(model.embed(tokens), np.zeros((len(tokens), 3), np.int32), [window], tokens if read_all else [])


def main() -> None:
    model, native = load_model(REAL_MODEL), native_precisions()["CPU"]
    precisions = [native[0], *(each for each in native if each == f"int8-{native[0]}")]
    device, tile = Device("CPU", native[0], threads=1), np.array(drawing(0, (512, 512)))
    encoders = {each: Encoder(model, Profiled("CPU", each, threads=1)) for each in precisions}
    language_model = LanguageModel(model, device, Settings())
    work = {"bare matmul": bare_matmuls(device)}
    work |= {f"a tile in {each}": partial(encoder.encode, tile) for each, encoder in encoders.items()}
    work |= {f"prefill in chunks of {size}": partial(prefill, language_model, size) for size in (1024, 512, 256, 64)}
    work["prefill, last layer on every row"] = partial(prefill, language_model, 1024, read_all=True)
    times = defaultdict(list)
    for _ in range(ROUNDS):
        for name, call in work.items():
            started = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - started)
    seconds = {name: statistics.median(values) for name, values in times.items()}

    columns = [parts_ms(encoder, seconds[f"a tile in {each}"]) for each, encoder in encoders.items()]
    print(f"{machine()}\nA bare matmul on one core: {BARE_GFLOP / seconds['bare matmul']:.0f} GFLOP/s\n")
    print_table(
        ["ms of a tile", *precisions], [[part, *(f"{column[part]:.0f}" for column in columns)] for part in PARTS]
    )
    print_table(["work", "ms"], [[name, f"{value * 1e3:.0f}"] for name, value in list(seconds.items())[1:]])


def parts_ms(encoder: Encoder, tile_s: float) -> Counter[str]:
    """The median tile, divided as OpenVINO's profile of the last one is."""
    shares: Counter[str] = Counter()
    for node in encoder._requests[()].profiling_info:
        if node.node_type.startswith("FullyConnected"):
            is_int8 = node.exec_type.lower().endswith("i8") or node.node_type.endswith("Compressed")
            part = INT8_LAYERS if is_int8 and "int8" in encoder._device.precision else FLOAT_LAYERS
        else:  # Fused attention takes over ten times as long as any other fused piece.
            part = ATTENTION if node.node_type == "Subgraph" and node.real_time.total_seconds() > tile_s / 100 else REST
        shares[part] += node.real_time.total_seconds()
    return Counter({part: 1e3 * tile_s * share / shares.total() for part, share in shares.items()})


if __name__ == "__main__":
    main()
