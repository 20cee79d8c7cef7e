"""A worker's memory on a random checkpoint with the shape of Qwen3-VL-2B, as stored and in int8. Needs Linux."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.random_qwen import QWEN3_VL_2B, write_qwen3_vl
from tests.support.rig import Rig
from tests.support.samples import chat, drawing, image


def resident_gb(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def measure(folder, weights):
    rig = Rig(folder, weights=weights, precision="f32", kv_cache_bytes="128MB")
    loading_gb = resident_gb("VmHWM")
    rig.answer(chat(image(drawing(1, (448, 336))), "What is this?"))
    print(f"| {weights} | {loading_gb:.2f} | {resident_gb('VmHWM'):.2f} | {resident_gb('VmRSS'):.2f} |")


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_qwen3_vl(Path(folder), QWEN3_VL_2B)
        print(f"{sum(path.stat().st_size for path in Path(folder).glob('*.safetensors')) / 1e9:.2f} GB of weights")
        print("| weights | peak while loading, GB | peak with a request | after it |", flush=True)
        for weights in ("stored", "int8"):
            subprocess.run([sys.executable, "-m", __spec__.name, folder, weights], check=True)


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
