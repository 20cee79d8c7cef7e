"""What `ask` takes for a large job, with the tiny model in one process. It needs Linux.

`python -m benchmarks.manifest` answers every row. With `resume`, all rows but the last have an answer already, and with
`resume folder` the rows are a folder's files.
"""

import csv
import json
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.harness import usage_of
from prefill_pool.api import Pool
from prefill_pool.data.questions import Question
from prefill_pool.jobs.ask import Ask
from prefill_pool.pipeline.fingerprints import Fingerprints
from tests.support.processes import COMMAND
from tests.support.samples import read_rows, write_pictures
from tests.support.tiny_model import write_tiny_model

PICTURES = [f"{number}.png" for number in range(100)]
QUESTION = Question(text="{sku}?", choices=("y", "n"))  # No two rows of a manifest have the same prompt.
OUTPUT, JOURNAL = "out.parquet", ".out.parquet.ask/rows.jsonl"


def write_source(folder, rows, as_folder):
    if as_folder:
        for row in range(rows):
            (part := folder / f"photos/{row // 1000:04}").mkdir(parents=True, exist_ok=True)
            os.link(folder / PICTURES[row % len(PICTURES)], part / f"{row:07}.png")
        return folder / "photos"
    with (path := folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerow(["sku", "photo"])
        csv.writer(file).writerows([f"{row:07}", PICTURES[row % len(PICTURES)]] for row in range(rows))
    return path


def save_answers(source, folder, rows):
    """Gives all rows but the last a copy of one real answer, under their own ids and fingerprints."""
    time.sleep(2)  # The status of a newer file is not trusted.
    with Pool(model=str(folder / "model"), in_process=True, detail="low") as pool:
        pool.table(folder / PICTURES[0], QUESTION.text, choices=QUESTION.choices, output=folder / OUTPUT)
        [reply], backend = read_rows(folder / JOURNAL), pool._workers.open_backend()
        with Ask([source], [QUESTION]).rehearsal(backend) as (requests, _), (folder / JOURNAL).open("w") as journal:
            for number in range(1, rows):
                own = Fingerprints(request := requests[number], backend).fields()
                names = {"id": f"batch_req_{number:032x}", "custom_id": request.id, "line": number}
                print(json.dumps(reply | own | names | {"content_fingerprint": f"{number:032x}"}), file=journal)


def measure(source, folder):
    """Seconds to the first new answer and to the end, seconds of CPU, and the peak of resident memory in MB."""

    def watch():
        while not ended.wait(0.1):
            if journal.exists() and journal.stat().st_size > saved_bytes:
                return first_s.append(time.perf_counter() - started_s)

    flags = ["--model", folder / "model", "--in-process", "--detail", "low", "--wide", "-o", folder / OUTPUT]
    journal, ended, first_s = folder / JOURNAL, threading.Event(), []
    saved_bytes, started_s = journal.stat().st_size if journal.exists() else 0, time.perf_counter()
    threading.Thread(target=watch, daemon=True).start()
    usage = usage_of([COMMAND, "ask", source, QUESTION.text, "--choices", "y,n", *flags], XDG_CACHE_HOME=str(folder))
    ended.set()
    return *first_s, *usage


def main(words):
    print(
        "| rows | first new answer, s | whole run, s | s of CPU | peak memory, MB |\n|---|---|---|---|---|", flush=True
    )
    for rows in [100_000, 1_000_000] if "resume" in words else [10_000, 100_000]:
        with tempfile.TemporaryDirectory() as name:
            write_tiny_model((folder := write_pictures(Path(name), *PICTURES)) / "model")
            source = write_source(folder, rows, "folder" in words)
            if "resume" in words:  # Elsewhere, since a new process inherits its parent's peak of memory.
                with multiprocessing.get_context("spawn").Pool(1) as elsewhere:
                    elsewhere.apply(save_answers, (source, folder, rows))
            figures = measure(source, folder)
        print(f"| {rows:,} |", " | ".join(f"{figure:.0f}" for figure in figures), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
