"""Times a new question on fresh workers whose embeddings lie in Redis, or on the disk of a Kvrocks just restarted."""

import argparse
import os
import re
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import machine, print_table, write_photo, write_questions
from prefill_pool.api import Pool
from prefill_pool.cache.schema.keys import NAMESPACE, digest
from prefill_pool.cache.store import KVROCKS_LIFETIME_S
from tests.support.processes import KvrocksServer, RedisServer
from tests.support.samples import REAL_MODEL

PHOTOS, TIMES_ITS_MEMORY, TILE_BYTES = 10, 10, 64 * 576 * 4
MAX_SYNTHETIC_BYTES = 8 * 10**9


def peak_bytes(server: RedisServer) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[0]) * 1024


def surround(kvrocks: KvrocksServer, producer: str) -> int:
    """Adds tiles of noise, whose keys sort among the real ones, until they dwarf its memory. Returns their bytes."""
    noise = np.random.default_rng(0)
    for count in range(1, MAX_SYNTHETIC_BYTES // TILE_BYTES):
        name = f"{NAMESPACE}tile:{producer}:{digest(str(count))}"
        kvrocks.client.set(name, noise.bytes(TILE_BYTES), ex=KVROCKS_LIFETIME_S)
        if count % 100 == 0 and count * TILE_BYTES >= TIMES_ITS_MEMORY * peak_bytes(kvrocks):
            return count * TILE_BYTES
    raise SystemExit(f"Kvrocks has taken {peak_bytes(kvrocks):,} bytes of memory, too much to dwarf")


def restart_cold(kvrocks: KvrocksServer, folder: Path) -> None:
    kvrocks.process.terminate()
    kvrocks.process.wait()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # only clean pages can be dropped
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    kvrocks.start()


def fetch_s(server: RedisServer, names: list[bytes]) -> float:
    server.client.ping()
    began_s = time.perf_counter()
    assert all(server.client.get(name) for name in names)
    return time.perf_counter() - began_s


def ask(server: RedisServer, photos: list[Path], question: str, **settings: Any) -> dict[str, Any]:
    """On a fresh engine, which can find no KV."""
    settings |= {"model": REAL_MODEL, "precision": "f32", "in_process": True, "redis": server.url, "redis_kv_bytes": 0}
    with tempfile.TemporaryDirectory() as folder, Pool(**settings) as pool:
        batch = write_questions(Path(folder, "in.jsonl"), [(photo, question) for photo in photos])
        stats = pool.run(batch, Path(folder, "out.jsonl")).stats
    assert stats["requests"]["completed"] == len(photos) and not stats["redis"]["errors"]
    return stats


def compare(photos: list[Path], cache_dir: Path | None, rounds: int, folder: Path) -> None:
    with RedisServer() as redis, KvrocksServer(folder) as kvrocks:
        ask(kvrocks, photos, "What is this?", cache_dir=cache_dir)
        names = list(kvrocks.client.scan_iter())
        redis.client.mset({name: kvrocks.client.get(name) for name in names})
        tiles = [name for name in names if b":tile:" in name]
        synthetic_bytes = surround(kvrocks, producer=tiles[0].decode().split(":")[2])
        print(f"{machine()}\n{len(tiles)} tiles among {synthetic_bytes / 1e6:.0f} MB of synthetic entries")
        print(f"Kvrocks's resident peak while it was filled: {peak_bytes(kvrocks) / 1e6:.0f} MB\n", flush=True)
        rows, seconds, stores = [], defaultdict(list), [("Redis", redis), ("Kvrocks", kvrocks)]
        for turn in range(rounds):
            for store, server in stores[:: -1 if turn % 2 else 1]:
                if server is kvrocks:
                    restart_cold(kvrocks, folder)
                read_bytes = psutil.Process(server.process.pid).io_counters().read_bytes
                stats = ask(server, photos, f"Is this number {turn}?")
                read_bytes = psutil.Process(server.process.pid).io_counters().read_bytes - read_bytes
                assert stats["tiles"]["encoded"] == 0 and stats["tiles"]["redis_hits"] >= len(tiles)
                seconds[store].append(stats["seconds"]["serving"])
                sizes_mb = (round(size / 1e6) for size in (stats["redis"]["bytes"], peak_bytes(server), read_bytes))
                rows.append([store, seconds[store][-1], stats["tiles"]["encoded"], *sizes_mb])
        print_table(["store", "s", "tiles encoded", "holds, MB", "resident peak, MB", "read from disk, MB"], rows)
        share = statistics.median(seconds["Redis"]) / statistics.median(seconds["Kvrocks"])
        print(f"Speed on Kvrocks, by the medians: {share:.0%} of that on Redis")
        restart_cold(kvrocks, folder)
        print("Fetching alone:", ", ".join(f"{store} {fetch_s(server, tiles):.3f} s" for store, server in stores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="*", type=Path, help=f"by default, {PHOTOS} drawn ones")
    parser.add_argument("--cache-dir", type=Path, help="saves encoding them for the filling; timed workers have none")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        photos = arguments.photos or [write_photo(Path(scratch), seed) for seed in range(PHOTOS)]
        compare([photo.absolute() for photo in photos], arguments.cache_dir, arguments.rounds, Path(scratch, "kvrocks"))


if __name__ == "__main__":
    main()
