"""Times a new question on fresh workers, by what Redis still has of the photos."""

import statistics
import tempfile
from collections import defaultdict
from itertools import count
from pathlib import Path

from benchmarks.harness import machine, print_table, write_photo, write_questions
from prefill_pool.api import Pool
from tests.support.processes import RedisServer
from tests.support.samples import REAL_MODEL

PHOTOS, ROUNDS = 4, 3


def main() -> None:
    seconds, numbers = defaultdict(list), count()
    with (
        tempfile.TemporaryDirectory() as name,
        RedisServer() as redis,
        Pool(model=REAL_MODEL, redis=redis.url, workers=2) as pool,
    ):
        folder = Path(name)
        photos = [write_photo(folder, seed) for seed in range(PHOTOS)]

        def ask(redis_has: str) -> None:
            number = next(numbers)
            batch = write_questions(folder / "in.jsonl", [(photo, f"Is this number {number}?") for photo in photos])
            stats = pool.run(batch, folder / f"{number}.jsonl").stats
            assert stats["requests"]["completed"] == PHOTOS
            assert bool(stats["tiles"]["encoded"]) == (redis_has == "nothing")
            assert redis_has == "nothing" or bool(stats["prompt_tokens"]["redis_hits"]) == (redis_has == "KV too")
            seconds[redis_has].append(stats["seconds"]["serving"] / PHOTOS)

        ask("nothing")
        for _ in range(ROUNDS):
            pool.restart_workers()
            redis.client.delete(*redis.client.keys("prefill-pool:kv*"))
            ask("embeddings")
            pool.restart_workers()
            ask("KV too")
    medians = {redis_has: statistics.median(times) for redis_has, times in seconds.items()}
    print(machine(), "\n")
    rows = [[redis_has, f"{s:.3g}", f"{medians['nothing'] / s:.3g}x"] for redis_has, s in medians.items()]
    print_table(["Redis has", "s a request", "speed-up"], rows)


if __name__ == "__main__":
    main()
