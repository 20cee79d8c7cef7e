"""What the benchmarks share: programs in other environments, photos, batch files and tables."""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from prefill_pool.engine.devices import native_precisions, ov, usable_cpus
from tests.support.processes import COMMAND
from tests.support.samples import REAL_MODEL, image, messages, write_batch

ROOT = Path(__file__).parent.parent
# What keeps OpenVINO, NNCF, vLLM and the hub's client from reporting usage or looking for the machine's address.
QUIET = {
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "NNCF_CI": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}


class Usage(NamedTuple):
    seconds: float
    cpu_s: float
    peak_mb: float  # of resident memory. It starts from this process's own peak.


def usage_of(command: Sequence[object], **variables: str) -> Usage:
    """Runs a command, which must succeed. It needs Linux."""
    words, began_s = list(map(str, command)), time.perf_counter()
    _, status, used = os.wait4(os.posix_spawn(words[0], words, os.environ | variables), 0)
    assert status == 0
    return Usage(time.perf_counter() - began_s, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6)


class Rival:
    """A program in an environment of its own, which answers each JSON line with one."""

    def __init__(self, environment: str | None, *arguments: object, variables: Mapping[str, str] | None = None) -> None:
        """`environment` is a folder in `build`, or None for this program's own."""
        started = time.perf_counter()
        self._log = ROOT / "build" / f"{environment or 'ours'}.log"
        python = ROOT / "build" / environment / "bin" / "python" if environment else sys.executable
        command, env = list(map(str, [python, *arguments])), {**os.environ, **QUIET, **(variables or {})}
        with self._log.open("a") as log:
            self._process = subprocess.Popen(command, stdin=-1, stdout=-1, stderr=log, text=True, cwd=ROOT, env=env)
        self._reply()
        self.startup_s = time.perf_counter() - started

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._process.returncode is None:
            self._process.communicate()

    def ask(self, **question: object) -> Any:
        print(json.dumps(question), file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> Any:
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"the other side failed: see {self._log}")
        return json.loads(line)


def write_photo(folder: Path, seed: int) -> Path:
    """A 3-megapixel JPEG of 1 MB with detail at every scale, like a photo's: 13 tiles, no two alike."""
    random, size = np.random.default_rng(seed), (2016, 1512)
    octaves = [Image.fromarray(random.integers(0, 256, (3 * n, 4 * n, 3), np.uint8)) for n in (1, 6, 40, 400)]
    layers = [np.asarray(octave.resize(size, Image.Resampling.BICUBIC), np.float32) for octave in octaves]
    path = folder / f"photo-{seed}.jpg"
    Image.fromarray(np.average(layers, 0, [8, 4, 2, 1.5]).astype(np.uint8)).save(path, quality=92)
    return path


def write_questions(path: Path, requests: Iterable[tuple[Path, str]]) -> Path:
    bodies = ({"messages": messages(image(photo), question), "max_tokens": 1} for photo, question in requests)
    return write_batch(path, bodies)


def run_alone(batch: Path, output: Path, cpu: int) -> Callable[[], dict[str, Any]]:
    """Starts a run of its own on one core. Returns a function that waits for its stats."""
    stats = output.with_suffix(".stats")
    command = ["taskset", "-c", cpu, COMMAND, "run", batch, "-o", output, "--stats", stats, "--model", REAL_MODEL]
    process = subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE)

    def wait() -> dict[str, Any]:
        errors = process.communicate()[1]
        assert process.returncode == 0, errors
        return json.loads(stats.read_text())

    return wait


def machine() -> str:
    name = ov.Core().get_property("CPU", "FULL_DEVICE_NAME").strip()
    precision, version = native_precisions()["CPU"][0], ov.__version__.partition("-")[0]
    return f"{name} ({platform.machine()}), {len(usable_cpus())} cores, auto = {precision}, OpenVINO {version}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(map(str, row)), "|")
    print()
