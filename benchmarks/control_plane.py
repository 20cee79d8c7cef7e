"""How busy the real pool and router keep many simulated workers, and what that costs them."""

import argparse
import asyncio
import time

from benchmarks.harness import machine, print_table
from prefill_pool.workers.cluster.runtime import now_s
from tests.simulation.clock import simulate
from tests.simulation.cluster import TILE_S, TOKEN_S, FakeCluster
from tests.simulation.driver import Driver, question

_LINES_A_POST = 500


async def measure(workers: int, photos: int, questions: int) -> list[object]:
    """From the first request to the last answer. The CPU time is the whole process's, so it includes the fakes'."""
    cluster = FakeCluster(nodes=workers // 4, cores=4)
    driver = await Driver(cluster, workers=workers).start()
    tasks = [question(f"{photo}-{number}", photo) for photo in range(photos) for number in range(questions)]
    began_s, cpu_before_s, calls_before = now_s(), time.process_time(), cluster.calls.total()
    for start in range(0, len(tasks), _LINES_A_POST):
        await driver.submit(*tasks[start : start + _LINES_A_POST])
        await asyncio.sleep(0.01)
    while driver.waiting:
        await asyncio.sleep(0.1)
    seconds, cpu_s = now_s() - began_s, time.process_time() - cpu_before_s
    needed_s = photos * (13 * TILE_S + (832 + 48 * questions) * TOKEN_S)
    shares = [f"{work_s / seconds / workers:.1%}" for work_s in (cluster.busy_s, needed_s)]
    calls = (cluster.calls.total() - calls_before) / seconds
    return [photos, questions, round(seconds), *shares, f"{cpu_s / seconds:.2f}", round(calls), cluster.calls["help"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    workers = parser.parse_args().workers
    rows = [simulate(measure(workers, *load)) for load in [(10 * workers, 1), (10 * workers, 8), (170, 1)]]
    print(machine(), "\n")
    print_table(
        ["photos", "questions", "s", "busy", "with needed work", "cores", "calls a second", "calls for help"], rows
    )


if __name__ == "__main__":
    main()
