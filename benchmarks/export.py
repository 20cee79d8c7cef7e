"""Whether `cache export` takes more memory for more pictures, on the tiny model. Needs Linux.

`python -m benchmarks.export [OUTPUT [PICTURES...]] [FLAG...]`. An OUTPUT without an ending is a folder of shards.
"""

import contextlib
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from safetensors import safe_open

from tests.support.processes import COMMAND
from tests.support.tiny_model import write_tiny_model

MAX_GROWTH_MB = 100


def write_noise(folder, count):
    """No two pictures share a tile."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for number in range(count):
        Image.fromarray(random.integers(256, size=(24, 32, 3), dtype=np.uint8)).save(folder / f"{number:06}.png")


def peak_mb(command, folder):
    """Of the command and all its processes together, looked at every second, and of the largest, exactly."""
    process = psutil.Popen(command, cwd=folder, env=os.environ | {"XDG_CACHE_HOME": str(folder)})
    together_bytes = 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            together_bytes = max(together_bytes, sum(member.memory_full_info().pss for member in family))
        time.sleep(1)
    assert ended[1] == 0
    return together_bytes / 1e6, ended[2].ru_maxrss * 1024 / 1e6


def main(output="out.safetensors", *rest):
    sizes = [int(word) for word in itertools.takewhile(str.isdigit, rest)]
    flags, peaks = rest[len(sizes) :], []
    print("| pictures | export, MB | peak of all processes (PSS), MB | of the largest (RSS), MB |")
    print("| --- | --- | --- | --- |", flush=True)
    for count in sizes or [2_000, 20_000]:
        with tempfile.TemporaryDirectory() as name:
            write_noise((folder := Path(name)) / "pictures", count)
            model = ["--model", write_tiny_model(folder / "model")]
            peaks.append(peak_mb([COMMAND, "cache", "export", "pictures", "-o", output, *model, *flags], folder))
            files = [*folder.glob("*.safetensors"), *(folder / output).glob("*.safetensors")]
            assert sum(len(safe_open(file, "numpy").keys()) for file in files) == count
            figures = sum(file.stat().st_size for file in files) / 1e6, *peaks[-1]
        print(f"| {count:,} |", " | ".join(f"{figure:.0f}" for figure in figures), "|", flush=True)
    assert all(last - first < MAX_GROWTH_MB for first, last in zip(peaks[0], peaks[-1], strict=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
