"""Cold throughput on two one-core nodes, beside two unconnected one-core runs side by side. Needs root."""

import json
import os
import statistics

from benchmarks.harness import machine, print_table, run_alone, write_photo, write_questions
from prefill_pool.models.registry import load_model
from tests.support.cluster import HEAD, Cluster
from tests.support.processes import COMMAND
from tests.support.samples import REAL_MODEL

ROUNDS, PHOTOS_A_CORE = 2, 2


def main() -> None:
    model, rows = load_model(REAL_MODEL).checkpoint.folder, []  # the nodes cannot reach the hub
    with Cluster() as cluster:
        folder = cluster.folder / "batches"
        folder.mkdir()
        cluster.start_head()
        cluster.start_node(hidden=folder)
        cluster.serve("--model", model, "--state-dir", folder / "state")
        for turn in range(ROUNDS):
            seeds = range(2 * PHOTOS_A_CORE * turn, 2 * PHOTOS_A_CORE * (turn + 1))
            requests = [(write_photo(folder, seed), "What is this?") for seed in seeds]
            waits = [
                run_alone(write_questions(folder / f"{half}.in", requests[half::2]), folder / f"{turn}-{half}.out", cpu)
                for half, cpu in enumerate(sorted(os.sched_getaffinity(0))[:2])
            ]
            apart = sum(PHOTOS_A_CORE / wait()["seconds"]["serving"] for wait in waits)
            files = (
                write_questions(folder / "all.in", requests),
                "-o",
                folder / f"{turn}.out",
                "--stats",
                folder / "stats",
            )
            assert cluster.spawn(HEAD, COMMAND, "run", *files, "--pool", "default").wait() == 0, cluster.log.read_text()
            rows.append((apart, len(requests) / json.loads((folder / "stats").read_text())["seconds"]["serving"]))
    print(machine(), "\n")
    print_table(["unconnected, photos a minute", "two nodes"], [[f"{60 * rate:.2f}" for rate in row] for row in rows])
    print(f"Two nodes reach {statistics.mean(joined / apart for apart, joined in rows):.0%}")


if __name__ == "__main__":
    main()
