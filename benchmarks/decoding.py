"""Where a decode step's time goes, on one core and on two, after a prompt as long as a photo's."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.harness import machine, print_table
from prefill_pool.configs.settings import Settings
from prefill_pool.engine.devices import Device, native_precisions
from prefill_pool.engine.language_model import LanguageModel
from prefill_pool.engine.logits import pick
from prefill_pool.engine.tasks import SamplingParams
from prefill_pool.models.attention import Window
from prefill_pool.models.registry import load_model
from tests.support.samples import REAL_MODEL

ROUNDS, CONTEXT = 9, 900
ANSWERS = {1: (1, 8, 16), 2: (1, 16)}  # by threads
SAMPLINGS = {"greedy": SamplingParams(), "temperature 1": SamplingParams(1), "and top_p 0.9": SamplingParams(1, 0.9)}


def forward(model: LanguageModel, answers: int, context: int) -> np.ndarray:
    """Each answer has KV of its own, as those about different pictures do."""
    blocks = context // model.backend.block_size + 1
    windows = [Window(context, context + 1, range(i * blocks, (i + 1) * blocks)) for i in range(answers)]
    return model.forward(model.embed([100] * answers), np.zeros((answers, 3), np.int32), windows, [*range(answers)])


def median_ms(*calls: Callable[[], object]) -> list[float]:
    """They take turns, so that none finds its weights in the CPU's caches."""
    times = defaultdict(list)
    for call in calls * ROUNDS:
        started = time.perf_counter()
        call()
        times[call].append(time.perf_counter() - started)
    return [statistics.median(values) * 1e3 for values in times.values()]


def main() -> None:
    model, precision, rows = load_model(REAL_MODEL), native_precisions()["CPU"][0], []
    for threads, counts in ANSWERS.items():
        decoder = LanguageModel(model, Device("CPU", precision, threads), Settings())
        decoder.backend.kv.fill(0)  # Pages that were never written would all be one page of memory.
        for answers in counts:
            step = partial(forward, decoder, answers)
            layers, whole, head = median_ms(partial(step, 0), partial(step, CONTEXT), partial(decoder.logits, step(0)))
            figures = layers, whole - layers, head, 1e3 * answers / (whole + head)
            rows.append([threads, answers, *(f"{figure:.0f}" for figure in figures)])
    print(machine(), "\n")
    print_table(["threads", "answers", "layers, ms", "attention, ms", "head, ms", "tokens a second"], rows)
    logits, random = decoder.logits(forward(decoder, 1, 0))[0], np.random.default_rng(0)
    picks = median_ms(*(partial(pick, logits, sampling, random) for sampling in SAMPLINGS.values()))
    print_table(["picking a token", "ms"], [[name, f"{ms:.2f}"] for name, ms in zip(SAMPLINGS, picks, strict=True)])


if __name__ == "__main__":
    main()
