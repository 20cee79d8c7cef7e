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
PATCHES, WIDTH, LAYERS = 1024, 768, 12
LINEAR_GFLOP = 2 * (PATCHES * WIDTH * WIDTH * (12 * LAYERS + 1) + 64 * 16 * WIDTH * 576) / 1e9
ATTENTION_GFLOP = 4 * PATCHES * PATCHES * WIDTH * LAYERS / 1e9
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
    model, precision = load_model(REAL_MODEL), native_precisions()["CPU"][0]
    device, tile = Profiled("CPU", precision, threads=1), np.array(drawing(0, (512, 512)))
    encoder, language_model = Encoder(model, device), LanguageModel(model, device, Settings())
    encoder.warm_up()
    work = {"bare matmul": bare_matmuls(device), "tile": partial(encoder.encode, tile)}
    work |= {f"prefill in chunks of {size}": partial(prefill, language_model, size) for size in (1024, 512, 256, 64)}
    work["prefill, last layer on every row"] = partial(prefill, language_model, 1024, read_all=True)
    times = defaultdict(list)
    for _ in range(ROUNDS):
        for name, call in work.items():
            started = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - started)
    seconds = {name: statistics.median(values) for name, values in times.items()}

    shares: Counter[str] = Counter()
    for node in encoder._requests[()].profiling_info:
        kind = {"FullyConnected": "linear layers, GELU fused", "Subgraph": "attention, softmax fused"}
        shares[kind.get(node.node_type.removesuffix("Compressed"), "the rest")] += node.real_time.total_seconds()
    ceiling = BARE_GFLOP / seconds["bare matmul"]
    gflop = {"linear layers, GELU fused": LINEAR_GFLOP, "attention, softmax fused": ATTENTION_GFLOP}
    rows = [
        (name, seconds["tile"] * share / shares.total(), gflop.get(name, 0)) for name, share in shares.most_common()
    ]
    rows.append(("whole tile", seconds["tile"], sum(gflop.values())))
    print(f"{machine()}\nA bare matmul on one core: {ceiling:.0f} GFLOP/s\n")
    print_table(
        ["operation", "ms", "GFLOP", "of the bare matmul's rate"],
        [[name, f"{s * 1e3:.0f}", f"{flop:.0f}", f"{flop / s / ceiling:.0%}"] for name, s, flop in rows],
    )
    print_table(["work", "ms"], [[name, f"{value * 1e3:.0f}"] for name, value in list(seconds.items())[1:]])


if __name__ == "__main__":
    main()
