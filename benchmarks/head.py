"""What a job over shards costs a cluster's head, when the nodes read their own media. Needs root and SeaweedFS."""

import argparse
import contextlib
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.harness import machine, print_table
from tests.support.bucket_cluster import BucketCluster, photo
from tests.support.cluster import HEAD, NODE
from tests.support.tiny_model import write_tiny_model

IDLE_S, SHARD_PICTURES = 15, 1000


def head_cpu(cluster: BucketCluster, is_over: Callable[[], bool]) -> tuple[Counter[str], float]:
    """The CPU seconds of each of the head's processes until then, and the seconds that have passed."""

    def look() -> dict[int, tuple[str, float]]:
        found = {}
        for pid in cluster.pids(HEAD):
            with contextlib.suppress(psutil.Error):
                command = " ".join((process := psutil.Process(pid)).cmdline())
                kind = "job" if "server.job" in command else "pool" if "PoolActor" in command else "rest"
                found[pid] = kind, sum(process.cpu_times()[:2])
        return found

    before, began_s = look(), time.monotonic()
    latest, spent = before.copy(), Counter[str]()
    while not is_over():
        time.sleep(0.5)  # A process that ends is seen at most so long before.
        latest |= look()
    for pid, (kind, cpu_s) in latest.items():
        spent[kind] += cpu_s - before.get(pid, ("", 0))[1]  # type: ignore[assignment]
    return spent, time.monotonic() - began_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000, help="of the smaller job; the other has ten times as many")
    sizes, rows, extra_s = [small := parser.parse_args().rows, 10 * small], [], []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        # The head has a core to itself, and all else shares another. So that this one gets through the rows at all,
        # they all show one picture, which makes no difference to the head.
        cluster, picture = BucketCluster(write_tiny_model(Path(folder))), photo(0, 16)
        cluster.cores = dict.fromkeys(cluster.cores, cluster.cores[NODE]) | {HEAD: cluster.cores[HEAD]}
        os.sched_setaffinity(0, [cluster.cores[NODE]])
        stack.enter_context(cluster)
        for size in sizes:
            cluster.put_shards(str(size), size // SHARD_PICTURES, size, lambda _: picture)
        until_s = time.monotonic() + IDLE_S
        idle, idle_s = head_cpu(cluster, lambda: time.monotonic() > until_s)
        for size in sizes:
            before_bytes, job = cluster.traffic_bytes(HEAD), cluster.ask(str(size), "--on-server", tokens=1)
            spent, seconds = head_cpu(cluster, lambda job=job: job.poll() is not None)
            assert job.returncode == 0 and len(cluster.table(str(size))) == size, cluster.log.read_text()
            extra_s.append(spent.total() - idle.total() * seconds / idle_s)
            cpu = [f"{spent[kind]:.1f}" for kind in ("job", "pool", "rest")]
            traffic = round((cluster.traffic_bytes(HEAD) - before_bytes) / size)
            rows.append([size, round(seconds), traffic, *cpu, round(size / spent.total()), round(size / extra_s[-1])])
    print(machine(), "\n")
    cpu = ["CPU s: job", "pool", "rest", "rows a CPU second", "less the idle head's"]
    print_table(["rows", "s", "bytes a row", *cpu], rows)
    print(f"An idle head takes {idle.total() / idle_s:.1%} of a core.")
    print(f"Each further CPU second gives {(sizes[1] - sizes[0]) / (extra_s[1] - extra_s[0]):.0f} rows.")


if __name__ == "__main__":
    main()
