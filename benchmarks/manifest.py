"""Whether `ask` takes time in proportion to a manifest's rows, and no more memory for more of them. Needs Linux.

`python -m benchmarks.manifest` asks the tiny model. With `tables`, it only reads rows and writes them.
"""

import csv
import os
import sys
import tempfile
import time
from pathlib import Path

from prefill_pool.data.questions import Answer, Question
from prefill_pool.data.sinks.layout import Records
from prefill_pool.data.sinks.table_file import Table
from prefill_pool.data.sources.find import Sources
from prefill_pool.jobs.survey import Finding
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
    """Reads the manifest and writes the table, with no batch between them."""
    sources, answers = Sources.find([manifest]), {0: Answer("", QUESTION.text, "y", 1.0)}
    table = Table(manifest.with_suffix(".parquet"), Records(sources, [QUESTION], wide=True, scores=False, parquet=True))
    table.write(Finding(item, answers) for item in sources)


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
