"""An engine's memory on a random checkpoint with the shape of Qwen3.5-4B, with default settings. Needs Linux."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from prefill_pool.api import Pool
from tests.support.random_qwen3_5 import QWEN3_5_4B, write_qwen3_5
from tests.support.samples import chat, drawing, image

PICTURES, QUESTIONS = 3, 4


def peak_gb() -> float:
    """It counts the pages of mapped files too."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def measure(folder: str, weights: str) -> None:
    began_s = time.monotonic()
    with Pool(model=folder, weights=weights, in_process=True) as pool:
        loading_gb, loading_s = peak_gb(), time.monotonic() - began_s
        for seed in range(PICTURES):
            for number in range(QUESTIONS):
                pool.answer(chat(image(drawing(seed, (640, 480))), f"Question {number}?"))
        print(f"| {weights} | {loading_s:.0f} | {loading_gb:.2f} | {peak_gb():.2f} |")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = write_qwen3_5(Path(folder, "model"), QWEN3_5_4B)
        print(f"{sum(path.stat().st_size for path in model.glob('*.safetensors')) / 1e9:.2f} GB of weights")
        print("| weights | s to load | peak while loading, GB | peak with requests |", flush=True)
        for weights in ("int4", "int4", "stored"):  # The first converts them.
            command = [sys.executable, "-m", __spec__.name, model, weights]
            subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": folder}, check=True)


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
