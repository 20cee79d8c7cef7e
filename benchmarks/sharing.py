"""How much faster two workers on a core each answer one cold 13-tile request than one worker on one core."""

import os
import statistics
import tempfile
from pathlib import Path

from benchmarks.harness import machine, print_table, run_alone, write_photo, write_questions
from prefill_pool.api import Pool
from tests.support.samples import REAL_MODEL

ROUNDS = 3


def main() -> None:
    cpus = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, cpus)
    rows = []
    with tempfile.TemporaryDirectory() as scratch, Pool(model=REAL_MODEL, workers=2) as pair:
        folder = Path(scratch)
        for turn in range(ROUNDS):
            batch = write_questions(folder / "in.jsonl", [(write_photo(folder, turn), "What is this?")])
            one = run_alone(batch, folder / f"{turn}-alone.jsonl", cpus[0])()
            two = pair.run(batch, folder / f"{turn}-pair.jsonl").stats
            split = " + ".join(str(worker["tiles_encoded"]) for worker in two["workers"])
            rows.append([one["seconds"]["serving"], two["seconds"]["serving"], split])
    print(machine(), "\n")
    print_table(["one worker, s", "two workers, s", "tiles"], rows)
    print(f"Median speed-up: {statistics.median(one / two for one, two, _ in rows):.2f}x")


if __name__ == "__main__":
    main()
