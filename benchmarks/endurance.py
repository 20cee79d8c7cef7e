"""Memory over 20,000 distinct pictures on a tiny model, and what a dead Redis costs a cold batch on the real one."""

import argparse
import signal
import statistics
import tempfile
from itertools import count
from pathlib import Path

import psutil

from benchmarks.harness import machine, print_table, write_photo, write_questions
from prefill_pool.api import Pool, Progress
from tests.support.processes import RedisServer, wait_for
from tests.support.samples import REAL_MODEL, drawing
from tests.support.tiny_model import write_tiny_model

PICTURES = 20_000


def memory(folder: Path) -> None:
    """The caches are small, so that they are full early and any later growth is a leak."""
    requests, rows = [(folder / f"{seed}.png", "What?") for seed in range(PICTURES)], []
    for seed, (path, _) in enumerate(requests):
        drawing(seed).save(path)
    sizes = {"memory_cache_bytes": "16MB", "kv_cache_bytes": "16MB", "private_redis_bytes": "64MB"}
    with Pool(model=str(write_tiny_model(folder / "model")), workers=2, **sizes) as pool:
        [actor] = [child for child in psutil.Process().children(recursive=True) if "PoolActor" in child.name()]
        processes = [psutil.Process(), actor, *(psutil.Process(worker["pid"]) for worker in pool.stats()["workers"])]

        def sample(progress: Progress) -> None:
            if progress.answered % (PICTURES // 8) == 0:
                rows.append([progress.answered, *(process.memory_info().rss >> 20 for process in processes)])

        pool.run(write_questions(folder / "in.jsonl", requests), folder / "out.jsonl", on_progress=sample)
    print_table(["requests", "driver, MiB", "pool", "worker 0", "worker 1"], rows)


def dead_redis(folder: Path) -> None:
    """Redis fails just as each batch begins, so the time to find that out is counted."""
    numbers, seconds = count(), {"up": [], "frozen": [], "killed": []}

    def new_block():
        return {"input": f"{next(numbers)} " + "word " * 40}

    with RedisServer() as redis, Pool(model=REAL_MODEL, workers=2, redis=redis.url) as pool:
        for state in [*seconds, *reversed(seconds)]:
            batch = write_questions(folder / "in", [(write_photo(folder, next(numbers)), "What?") for _ in range(2)])
            if state != "up":
                redis.process.send_signal(signal.SIGSTOP if state == "frozen" else signal.SIGKILL)
            seconds[state].append(pool.run(batch, folder / f"{next(numbers)}.out").progress.seconds)
            redis.stop()
            redis.start()
            wait_for(lambda: pool.answer(new_block(), "/v1/embeddings") and redis.client.dbsize())
    means = {state: statistics.mean(times) for state, times in seconds.items()}
    print_table(
        ["Redis", "s", "against up"], [[k, f"{s:.1f}", f"{s / means['up'] - 1:+.1%}"] for k, s in means.items()]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "dead-redis"])
    measure = memory if parser.parse_args().what == "memory" else dead_redis
    print(machine(), "\n")
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch))
