"""Asks several questions about a few pictures, then asks new ones on fresh workers."""

import time
from pathlib import Path

from prefill_pool.api import Pool

SHAPES = Path(__file__).with_name("shapes")


def ask(pool: Pool, *questions: str) -> None:
    before, began_s = pool.stats()["tiles"], time.monotonic()
    for row in pool.ask(SHAPES, *questions, max_tokens=16):
        print(f"  {row.file}  {row.question:31} {row.answer or row.error}")
    tiles, encoded = (pool.stats()["tiles"][name] - before[name] for name in ("total", "encoded"))
    print(f"  {time.monotonic() - began_s:.1f} s; {encoded} of {tiles} tiles encoded, {1 - encoded / tiles:.0%} hits\n")


with Pool(model="HuggingFaceTB/SmolVLM-256M-Instruct") as pool:
    print("Nothing is cached:")
    ask(pool, "What colour is the shape?", "What shape is this?", "Describe the picture.")
    pool.restart_workers()
    print("New questions on fresh workers, which have only Redis to go by:")
    ask(pool, "Does the shape have corners?", "What colour is the background?")
