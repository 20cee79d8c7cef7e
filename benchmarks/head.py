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
from tests.support.cluster import HEAD, NODE, STORE
from tests.support.processes import wait_for
from tests.support.tiny_model import write_tiny_model

PAUSE_S, SHARD_PICTURES = 20, 1000
KINDS = "job", "pool", "rest"  # The rest are Ray's daemons and the server.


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


def waiting_shares(cluster: BucketCluster, source: str) -> dict[str, float]:
    """The shares of a core that heartbeats and polling take, in a job that gets no rows since its store is paused."""
    job = cluster.ask(source, "--on-server", output="paused", tokens=1)
    wait_for(lambda: any(batch["request_counts"]["completed"] for batch in cluster.get("/v1/batches")["data"]))
    [store] = [it for it in map(psutil.Process, cluster.pids(STORE)) if it.name() == "weed"]
    store.suspend()
    time.sleep(2)
    until_s = time.monotonic() + PAUSE_S
    spent, seconds = head_cpu(cluster, lambda: time.monotonic() > until_s)
    store.resume()
    assert job.wait() == 0, cluster.log.read_text()
    return {kind: spent[kind] / seconds for kind in KINDS}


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
        waiting = waiting_shares(cluster, str(sizes[0]))
        for size in sizes:
            before_bytes, job = cluster.traffic_bytes(HEAD), cluster.ask(str(size), "--on-server", tokens=1)
            spent, seconds = head_cpu(cluster, lambda job=job: job.poll() is not None)
            assert job.returncode == 0 and len(cluster.table(str(size))) == size, cluster.log.read_text()
            extra_s.append(sum(spent[kind] - waiting[kind] * seconds for kind in KINDS[:2]))
            traffic = round((cluster.traffic_bytes(HEAD) - before_bytes) / size)
            shares = [f"{spent[kind] / seconds:.1%}" for kind in KINDS]
            rows.append([size, round(seconds), traffic, *shares, f"{extra_s[-1]:.1f}"])
    print(machine(), "\n")
    rows.append(["none", "", "", *(f"{waiting[kind]:.1%}" for kind in KINDS), ""])
    header = ["rows", "s", "bytes a row", "of a core: job", *KINDS[1:], "CPU s of job and pool beyond waiting"]
    print_table(header, rows)
    print(f"Each further CPU second gives {(sizes[1] - sizes[0]) / (extra_s[1] - extra_s[0]):.0f} rows.")


if __name__ == "__main__":
    main()
