"""Times prefill-pool beside optimum-intel, turn by turn on the same cores."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.harness import ROOT, Rival, machine, print_table, write_photo, write_questions
from prefill_pool.api import Pool
from tests.support.samples import REAL_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--photos", type=int, default=2, help="in each round")
    args = parser.parse_args()
    peer = Rival("peer", "benchmarks/peer.py", REAL_MODEL, ROOT / "build" / "peer-model")
    with tempfile.TemporaryDirectory() as scratch, peer, Pool(model=REAL_MODEL) as pool:
        folder, rounds = Path(scratch), []
        peer.ask(requests=[[str(write_photo(folder, 10**6)), "Warm up."]])
        for turn in range(args.rounds):
            requests = [(write_photo(folder, turn * args.photos + n), "What is this?") for n in range(args.photos)]
            theirs = peer.ask(requests=[(str(photo), question) for photo, question in requests])["seconds"]
            ours = pool.run(write_questions(folder / "in.jsonl", requests), folder / f"{turn}.jsonl").progress.seconds
            rounds.append((theirs / args.photos, ours / args.photos, theirs / ours))
            print(rounds[-1])
    print(machine(), "\n")
    medians = [f"{statistics.median(column):.2f}" for column in zip(*rounds, strict=True)]
    print_table(["workload", "peer, s", "ours, s", "speed-up"], [["cold, distinct photos", *medians]])


if __name__ == "__main__":
    main()
