"""Times prefill-pool beside optimum-intel, turn by turn on the same cores."""

import argparse
import contextlib
import json
import random
import statistics
import tempfile
from collections import defaultdict
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.chart import write_chart
from benchmarks.harness import ROOT, Rival, machine, print_table, write_photo, write_questions
from prefill_pool.api import Pool
from tests.support.processes import RedisServer
from tests.support.samples import REAL_MODEL

COLD = "cold, distinct photos"
SHUFFLED = "8 questions a photo, shuffled"
WARM = "fresh workers, Redis has embeddings"
WARM_KV = "fresh workers, Redis has KV too"
COLD_INT8 = "cold, the peer alone in int8"
TOPICS = ["colour", "shape", "mood", "season", "place", "subject", "texture", "light"]
# At our precision the peer is fastest with its defaults. These make it faster still, and its answers less exact.
PEER_INT8 = ["--int8-weights", "--ov-config", json.dumps({"DYNAMIC_QUANTIZATION_GROUP_SIZE": "256"})]

Requests = list[tuple[Path, str]]


class Race:
    def __init__(self, folder: Path) -> None:
        self._folder, self._numbers = folder, count()
        self.seconds: dict[str, list[tuple[float, float]]] = defaultdict(list)  # a request: the peer's, ours

    def photos(self, how_many: int) -> list[Path]:
        return [write_photo(self._folder, next(self._numbers)) for _ in range(how_many)]

    def time(self, workload: str, peer: Rival, pool: Pool, requests: Requests, peer_share: int) -> dict[str, Any]:
        """The peer reuses nothing between requests, so the first `peer_share` tell its time for all."""
        theirs = peer.ask(requests=[(str(photo), text) for photo, text in requests[:peer_share]])["seconds"]
        batch = write_questions(self._folder / "in.jsonl", requests)
        stats = pool.run(batch, self._folder / f"{next(self._numbers)}.jsonl").stats
        assert stats["requests"]["completed"] == len(requests)
        self.seconds[workload].append((theirs / peer_share, stats["seconds"]["serving"] / len(requests)))
        print(f"{workload}: peer {self.seconds[workload][-1][0]:.2f} s, ours {self.seconds[workload][-1][1]:.3f} s")
        return stats

    def cold(self, workload: str, peer: Rival, pool: Pool, photos: list[Path]) -> None:
        stats = self.time(workload, peer, pool, [(photo, "What is this?") for photo in photos], len(photos))
        assert stats["tiles"]["encoded"] == 13 * len(photos)

    def shuffled(self, peer: Rival, pool: Pool, photos: list[Path]) -> None:
        requests = [(photo, f"What is the {topic}?") for photo in photos for topic in TOPICS]
        random.Random(0).shuffle(requests)
        stats = self.time(SHUFFLED, peer, pool, requests, peer_share=2)
        assert stats["tiles"]["encoded"] == sum(w["tiles_encoded"] for w in stats["workers"]) == 13 * len(photos)
        assert stats["tiles"]["total"] == 13 * len(requests)

    def warm(self, workload: str, peer: Rival, pool: Pool, photos: list[Path]) -> None:
        pool.restart_workers()
        question = f"Is this picture number {next(self._numbers)}?"
        stats = self.time(workload, peer, pool, [(photo, question) for photo in photos], peer_share=2)
        assert not stats["tiles"]["encoded"] and bool(stats["prompt_tokens"]["redis_hits"]) == (workload == WARM_KV)


def start_peer(race: Race, folder_name: str, *options: str) -> Rival:
    peer = Rival("peer", "benchmarks/peer.py", REAL_MODEL, ROOT / "build" / folder_name, *options)
    peer.ask(requests=[(str(race.photos(1)[0]), "Warm up.")])
    return peer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--photos", type=int, default=2, help="in each round of each cold workload")
    parser.add_argument("--chart", type=Path, help="write an SVG here")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        race = Race(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        redis = stack.enter_context(RedisServer())
        with start_peer(race, "peer-model") as peer, Pool(model=REAL_MODEL, redis=redis.url, workers=2) as pool:
            startup = f"Start-up: peer {peer.startup_s:.1f} s, ours {pool.stats()['seconds']['startup']:.1f} s"
            seen: list[Path] = []
            for _ in range(args.rounds):
                seen += race.photos(2 * args.photos)
                race.cold(COLD, peer, pool, seen[-2 * args.photos : -args.photos])
                race.shuffled(peer, pool, seen[-args.photos :])
            for _ in range(args.rounds):
                redis.client.delete(*redis.client.keys("prefill-pool:kv*"))
                race.warm(WARM, peer, pool, seen)
                race.warm(WARM_KV, peer, pool, seen)
            with start_peer(race, "peer-model-int8", *PEER_INT8) as quantised_peer:
                race.cold(COLD_INT8, quantised_peer, pool, race.photos(args.photos))

    rows, speed_ups = [], {}
    for workload, rounds in race.seconds.items():
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        ratios = [pair[0] / pair[1] for pair in rounds]
        speed_ups[workload] = statistics.median(ratios)
        spread = f"{min(ratios):.3g} to {max(ratios):.3g}"
        rows.append([workload, f"{theirs:.2f}", f"{ours:.3g}", f"{speed_ups[workload]:.3g}x", spread])
    print(f"\n{machine()}\n{startup}\n")
    print_table(["workload", "peer, s a request", "ours", "speed-up", "range"], rows)
    if args.chart:
        write_chart(args.chart, speed_ups)


if __name__ == "__main__":
    main()
