"""Faults in a real server with batches in flight, whose answers are compared with an undisturbed run's."""

import argparse
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import openai

from prefill_pool import api
from tests.chaos.storm import compare, write_requests
from tests.support.disk import SmallDisk
from tests.support.processes import alive, wait_for
from tests.support.samples import read_rows
from tests.support.server import Server
from tests.support.tiny_model import write_tiny_model

SETTINGS = {"workers": 1, "chunk_tokens": 24, "max_running": 4}  # Small steps, so that rows come one by one.
_BATCHES_A_FAULT = 2
_PICTURE_NAME = re.compile(r'(?<=")\d+\.png(?=")')


class Site:
    """A server across its deaths, with its disk and all the batches that it was given."""

    def __init__(self, folder, disk):
        self.folder, self.disk = folder, disk
        self.server = Server(folder / "model", folder / "state", prefix=disk.prefix, **SETTINGS)
        self.batches, self.earlier_logs = [], ""
        self.row_ids = defaultdict(set)  # of every answer that was ever seen on disk, by custom_id

    def restart(self):
        self.earlier_logs += self.server.log.read_text()
        self.server.start()

    def submit(self, lines):
        """The pictures are uploads, which are deleted as soon as the batch is accepted."""
        files, text = self.server.openai.files, "".join(lines)
        names = set(_PICTURE_NAME.findall(text))
        pictures = {name: files.create(file=self.folder / name, purpose="vision").id for name in names}
        content = _PICTURE_NAME.sub(lambda name: pictures[name[0]], text).encode()
        upload = files.create(file=("in.jsonl", content), purpose="batch").id
        fields = {"endpoint": "/v1/chat/completions", "completion_window": "24h"}
        self.batches.append(self.server.openai.batches.create(input_file_id=upload, **fields))
        for file_id in [upload, *pictures.values()]:
            files.delete(file_id)

    def note_rows(self, batch):
        """Returns how many its job has written, or None once they have become files."""
        folder = self.disk.view / "batches" / batch.id
        try:
            rows = (folder / "rows.jsonl").read_bytes().split(b"\n")[:-1]
        except FileNotFoundError:
            return 0 if (folder / "input.jsonl").exists() else None
        for row in map(json.loads, rows):
            self.row_ids[row["custom_id"]].add(row["id"])
        return len(rows)

    def await_ends(self):
        return [self.server.await_batch(it, lambda now: now.completed_at or now.failed_at) for it in self.batches]

    def leftovers(self, ended):
        """Whatever the state folder holds besides the batches' records and their output."""
        wanted = {"lock", *(f"batches/{batch.id}/batch.json" for batch in ended)}
        wanted |= {f"files/{batch.output_file_id}{suffix}" for batch in ended for suffix in ("", ".json")}
        return {str(path.relative_to(self.disk.view)) for path in self.disk.view.rglob("*") if path.is_file()} - wanted


def kill_the_pool_actor(site):
    site.server.child("ray::PoolActor").kill()


def kill_the_raylet(site):
    server, children = site.server, site.server.children()
    logged = server.log.read_text()
    server.child("raylet").kill()
    assert server.process.wait(120) == 2, server.log.read_text()
    assert re.fullmatch("error: Ray is lost.*batches go on.*\n", server.log.read_text().removeprefix(logged))
    wait_for(lambda: not alive(children), timeout_s=70)
    site.restart()


def kill_the_server(site):
    site.server.stop("kill")
    site.restart()


def fill_the_disk(site):
    with site.disk.full():
        time.sleep(5)
        try:
            site.server.openai.files.create(file=("big", bytes(1 << 20)), purpose="user_data")
        except openai.InternalServerError as error:
            assert "disk" in error.message
        else:
            raise AssertionError("a full disk took an upload")


FAULTS = [kill_the_pool_actor, kill_the_raylet, kill_the_server, fill_the_disk]


def strike(site, fault, lines, dice):
    """On new batches, in the first half of one. Returns whether that batch was still being answered."""
    for part in range(_BATCHES_A_FAULT):
        site.submit(lines[part::_BATCHES_A_FAULT])
    target, size = site.batches[-_BATCHES_A_FAULT], len(lines) // _BATCHES_A_FAULT
    moment = dice.randint(1, size // 2)
    wait_for(lambda: (rows := site.note_rows(target)) is None or rows >= moment)
    rows = site.note_rows(target)
    fault(site)
    site.await_ends()
    print(f"{fault.__name__} after {rows} of {size} rows", file=sys.stderr)
    return rows is not None and rows < size


def storm(folder, rounds, requests, seed):
    dice = random.Random(seed)
    faults = [fault for _ in range(rounds) for fault in dice.sample(FAULTS, len(FAULTS))]
    write_tiny_model(folder / "model")
    write_requests(folder, requests, dice)
    api.run(folder / "in.jsonl", folder / "calm.out", model=str(folder / "model"), precision="f32", in_process=True)
    lines, landed = (folder / "in.jsonl").read_text().splitlines(keepends=True), Counter()
    with SmallDisk(folder / "state") as disk, (site := Site(folder, disk)).server as server:
        for number, fault in enumerate(faults):
            landed[fault.__name__] += strike(site, fault, lines[number :: len(faults)], dice)
        ended = site.await_ends()
        files = [file_id for batch in ended for file_id in (batch.output_file_id, batch.error_file_id) if file_id]
        rows = [row for file_id in files for row in server.rows_of(file_id)]
        harm = {"batches failed": sum(batch.status != "completed" for batch in ended)}
        harm |= compare(rows, read_rows(folder / "calm.out"), site.row_ids) | {"files left": len(site.leftovers(ended))}
    return +landed, harm, site.earlier_logs + server.log.read_text()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in [("rounds", 1), ("requests", 480), ("seed", 0)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        landed, harm, log = storm(Path(folder), args.rounds, args.requests, args.seed)
    print(f"The server's whole log:\n{log}")
    for name, count in sorted(landed.items()):
        print(f"{count:3} {name.replace('_', ' ')}")
    print(f"{landed.total()} faults over {args.requests} requests:", ", ".join(f"{n} {k}" for k, n in harm.items()))
    sys.exit(any(harm.values()) or len(landed) < len(FAULTS))


if __name__ == "__main__":
    main()
