"""Whether `ask` takes time in proportion to an archive's members, and no more memory for more of them. Needs Linux.

`python -m benchmarks.archives [MEMBERS...]` asks the tiny model about a tar. With `listing` first, it only lists and
reads the members of a tar and of a zip.
"""

import io
import sys
import tarfile
import tempfile
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from PIL import Image

from benchmarks.harness import usage_of
from prefill_pool.data.sources.find import Sources
from prefill_pool.storage.reader import ALLOW_ALL, MediaReader
from tests.support.processes import COMMAND
from tests.support.samples import file_bytes
from tests.support.tiny_model import write_tiny_model

SIZES = [10_000, 100_000]


def members(count):
    """One in twenty is a new picture, so that the time is the source's and not the encoder's."""
    for number in range(count):
        colour = tuple((number // 20).to_bytes(3, "big"))
        yield f"{number // 1000:03}/{number:07}.png", file_bytes(Image.new("RGB", (32, 32), colour))


def write_archive(path, count):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members(count):
                archive.writestr(name, data)
    else:
        with tarfile.open(path, "w") as archive:
            for name, data in members(count):
                (entry := tarfile.TarInfo(name)).size = len(data)
                archive.addfile(entry, io.BytesIO(data))


def with_model(archive):
    flags = ["--model", write_tiny_model(archive.with_name("model")), "--in-process", "--detail", "low"]
    return [COMMAND, "ask", archive, "Red?", "--choices", "y,n", "-o", archive.with_suffix(".parquet"), *flags]


def without_model(archive):
    return [sys.executable, "-m", __spec__.name, "read", archive]


def read_all(archive):
    reader = MediaReader(ALLOW_ALL, Path.cwd()).for_job()
    for item in Sources([archive]):
        reader.read(item.url)


def main(command_for, endings, sizes):
    print("| archive | members | seconds | seconds of CPU | peak memory, MB |\n" + "| --- " * 5 + "|", flush=True)
    for ending in endings:
        for count in map(int, sizes or SIZES):
            with tempfile.TemporaryDirectory() as name:
                archive = Path(name, f"members{ending}")
                # Writing holds every header, and a child's peak memory starts from its parent's.
                with ProcessPoolExecutor(1) as writer:
                    writer.submit(write_archive, archive, count).result()
                seconds, cpu_s, peak_mb = usage_of(command_for(archive), XDG_CACHE_HOME=name)
            print(f"| {ending} | {count:,} | {seconds:.1f} | {cpu_s:.1f} | {peak_mb:.0f} |", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["read", archive]:
            read_all(archive)
        case ["listing", *sizes]:
            main(without_model, [".tar", ".zip"], sizes)
        case sizes:
            main(with_model, [".tar"], sizes)
