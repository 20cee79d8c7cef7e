"""Seeded faults in a real run, whose answers are then compared with an undisturbed run's: `make chaos`."""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil

from prefill_pool import api
from tests.chaos.faults import FAULTS, FAULTS_WITHOUT_RAY
from tests.support.processes import COMMAND, RedisServer, alive, wait_for
from tests.support.samples import assert_same, chat, choose, drawing, image, messages, read_rows, write_batch
from tests.support.tiny_model import write_tiny_model

# Small steps, so that faults land inside prompts and rows come one by one.
SETTINGS = {"precision": "f32", "chunk_tokens": 24, "max_running": 4, "step_timeout_s": 6}


class Run:
    """The `run` command on one output, across its deaths."""

    def __init__(self, folder, name, redis, settings):
        self.output, self.redis, self._log = folder / f"{name}.out", redis, folder / f"{name}.log"
        self._command = [COMMAND, "run", folder / "in.jsonl", "-o", self.output, "--model", folder / "model"]
        self._environment = os.environ | {f"PREFILL_POOL_{key.upper()}": str(value) for key, value in settings.items()}
        self._mend, self._mend_at_s = None, 0
        self.row_ids = defaultdict(set)  # of every answer that was ever seen on disk, by custom_id

    def start(self):
        with self._log.open("a") as log:
            self.process = psutil.Popen([*self._command, "--redis", self.redis.url], env=self._environment, stderr=log)

    def children(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return self.process.children(recursive=True)
        return []

    def kill(self):
        self.process.suspend()  # so that it starts nothing more
        children = self.children()
        self.process.kill()
        self.process.wait()
        self.note_rows()
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not alive(children), timeout_s=30)
        assert not alive(children), f"left behind: {[child.cmdline()[:3] for child in alive(children)]}"

    def kill_while_sorting(self):
        draft = self.output.with_name(f".{self.output.name}.sorting")
        deadline_s = time.monotonic() + 250
        while self.process.poll() is None and not draft.exists():
            assert time.monotonic() < deadline_s, self._log.read_text()
            time.sleep(0.0005)
        if self.process.poll() is None:
            self.kill()
        return draft.exists()

    def await_rows(self, count):
        """Returns whether the run is still going."""

        def is_there():
            if time.monotonic() > self._mend_at_s:
                self.mend_redis()
            return self.process.poll() is not None or self.rows >= count

        wait_for(is_there)
        return self.process.poll() is None

    def finish(self):
        assert self.process.wait(280) in (0, 1), self._log.read_text()
        self.note_rows()
        return read_rows(self.output)

    def note_rows(self):
        for row in map(json.loads, self._content().split(b"\n")[:-1]):
            self.row_ids[row["custom_id"]].add(row["id"])

    @property
    def rows(self):
        return self._content().count(b"\n")

    def break_redis(self, mend, for_s):
        self._mend, self._mend_at_s = mend, time.monotonic() + for_s

    def mend_redis(self):
        mend, self._mend = self._mend, None
        if mend:
            mend()

    def _content(self):
        return self.output.read_bytes() if self.output.exists() else b""


def write_requests(folder, count, dice):
    photos, bodies = count // 3, []
    for seed in range(photos):
        drawing(seed).save(folder / f"{seed}.png")
    for line in range(count):
        parts = [image(f"{dice.randrange(photos)}.png") for _ in range(dice.choice([1, 1, 2]))]
        parts.insert(dice.choice([0, 2]), f"Question {line}")
        kinds = chat(*parts, max_tokens=16), choose(*parts, choices=["1", "10", "Two"]), {"messages": messages(*parts)}
        bodies.append(kinds[0] | {"top_logprobs": 1} if line % 4 < 2 else kinds[line % 4 - 1])
    write_batch(folder / "in.jsonl", bodies)


def inject(run, kinds, faults, requests, dice):
    """Spread over the first two thirds of the rows, since some will be in flight."""
    landed, deck = Counter(), []
    for attempt in range(5 * faults):
        if landed.total() == faults or not run.await_rows(max(run.rows + 1, landed.total() * requests * 0.66 / faults)):
            break
        deck = deck or dice.sample(kinds, len(kinds))
        if deck[-1](run, dice):
            landed[deck.pop().__name__] += 1
            print(f"{run.rows} rows: {landed.total()} faults in {attempt + 1} tries", file=sys.stderr)
    run.mend_redis()
    for _ in range(3):
        caught = run.kill_while_sorting()
        run.start()
        if caught:
            return landed + Counter(kill_the_driver_while_it_sorts=1)
    return landed


def compare(rows, wanted, row_ids):
    answers = {row["custom_id"]: row["response"]["body"] for row in rows if not row["error"]}

    def is_wrong(row):
        try:
            assert_same([answers[row["custom_id"]]], [row["response"]["body"]])
        except AssertionError:
            return True
        return False

    return {
        "lost": sum(row["custom_id"] not in answers for row in wanted),
        "doubled": len(rows) - len({row["custom_id"] for row in rows}) + sum(len(ids) > 1 for ids in row_ids.values()),
        "wrong": sum(map(is_wrong, (row for row in wanted if row["custom_id"] in answers))),
    }


def storm(folder, faults, requests, seed, on_ray=True):
    dice = random.Random(seed)
    kinds, workers = (FAULTS, {"workers": 2}) if on_ray else (FAULTS_WITHOUT_RAY, {"in_process": True})
    write_tiny_model(folder / "model")
    write_requests(folder, requests, dice)
    api.run(folder / "in.jsonl", folder / "calm.out", model=str(folder / "model"), precision="f32", in_process=True)
    wanted = read_rows(folder / "calm.out")
    with RedisServer() as redis:
        run = Run(folder, "storm", redis, SETTINGS | workers)
        redis.stop()
        run.break_redis(mend=redis.start, for_s=20)  # down at the start
        run.start()
        try:
            landed = inject(run, kinds, faults, requests, dice)
            return landed, compare(run.finish(), wanted, run.row_ids)
        finally:
            with contextlib.suppress(psutil.Error, subprocess.SubprocessError):
                run.process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in [("faults", 50), ("requests", 3000), ("seed", 0)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        landed, harm = storm(Path(folder), args.faults, args.requests, args.seed)
    for name, count in sorted(landed.items()):
        print(f"{count:3} {name.replace('_', ' ')}")
    print(f"{landed.total()} faults over {args.requests} requests:", ", ".join(f"{n} {k}" for k, n in harm.items()))
    sys.exit(any(harm.values()) or landed.total() < args.faults)


if __name__ == "__main__":
    main()
