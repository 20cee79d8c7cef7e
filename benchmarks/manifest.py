"""Whether `ask` takes time in proportion to a manifest's rows, and no more memory for more of them. Needs Linux.

`python -m benchmarks.manifest` asks the tiny model. With `tables`, the answers are made up.
"""

import contextlib
import csv
import os
import sys
import tempfile
import time
from pathlib import Path

from prefill_pool.asking.questions import Question
from prefill_pool.asking.sources import Sources
from prefill_pool.asking.survey import Survey
from prefill_pool.cli.ask import Ask, Sheet
from prefill_pool.pipeline.batch import Batch
from prefill_pool.pipeline.batch_output import answered_row
from prefill_pool.pipeline.runner import Progress, Result
from tests.support.processes import COMMAND
from tests.support.samples import write_pictures
from tests.support.tiny_model import write_tiny_model

PICTURES = [f"{number}.png" for number in range(100)]
QUESTION = Question(text="{sku}?", choices=("y", "n"))  # No two rows have the same prompt.


def write_manifest(folder, rows):
    with (path := folder / f"{rows}.csv").open("w", newline="") as file:
        csv.writer(file).writerow(["sku", "photo"])
        csv.writer(file).writerows([f"{row:07}", PICTURES[row % len(PICTURES)]] for row in range(rows))
    return path


def measure(command, folder):
    """Seconds, seconds of CPU, and the peak of resident memory in MB."""
    started_s, command = time.perf_counter(), list(map(str, command))
    process = os.posix_spawn(command[0], command, os.environ | {"XDG_CACHE_HOME": str(folder)})
    _, status, usage = os.wait4(process, 0)
    assert status == 0
    return time.perf_counter() - started_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def with_model(manifest):
    flags = ["--model", write_tiny_model(manifest.with_name("model")), "--in-process", "--detail", "low", "--wide"]
    return [COMMAND, "ask", manifest, QUESTION.text, "--choices", "y,n", "-o", manifest.with_suffix(".parquet"), *flags]


def without_model(manifest):
    return [sys.executable, "-m", __spec__.name, "pass", manifest]


def pass_through(manifest):
    """All that `ask` does on either side of the pool."""
    job = Ask(Sources.find([manifest]), [QUESTION], manifest.with_suffix(".parquet"), None, print, wide=True)
    reply = {"message": {"content": "y"}, "finish_reason": "stop", "choice_logprobs": [{"choice": "y", "prob": 1.0}]}
    with contextlib.ExitStack() as stack:
        sheet = Sheet(job, stack)
        sheet.begin(Survey(job.sources, job.questions))
        batch = stack.enter_context(Batch(sheet.requests, sheet.state / "rows.jsonl"))
        for line in batch.indexed_lines():
            batch.write(answered_row(line.number, batch.read(line).custom_id, {"choices": [reply]}, ""))
        batch.finish()
        sheet.tabulate(batch.rows(), Result(Progress(batch.total), {}))


def main(command_for, sizes):
    print("| rows | seconds | seconds of CPU | peak memory, MB |\n| --- | --- | --- | --- |", flush=True)
    for rows in sizes:
        with tempfile.TemporaryDirectory() as name:
            folder = write_pictures(Path(name), *PICTURES)
            figures = measure(command_for(write_manifest(folder, rows)), folder)
        print(f"| {rows:,} |", " | ".join(f"{figure:.0f}" for figure in figures), "|", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["pass", manifest]:
            pass_through(Path(manifest))
        case ["tables"]:
            main(without_model, [100_000, 1_000_000])
        case _:
            main(with_model, [10_000, 100_000])
