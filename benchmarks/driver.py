"""How the driver scales with a batch's length, on the tiny model, and how many requests a second it could feed."""

import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.harness import machine, print_table, write_photo
from prefill_pool.api import Pool, Progress
from tests.support.samples import drawing, image, messages, write_batch
from tests.support.tiny_model import write_tiny_model

QUESTIONS = 10


def measure(pool: Pool, folder: Path, name: str, photos: list[Path], questions: int) -> list[object]:
    """In question order, as people write them."""
    bodies = (
        {"messages": messages(image(photo, detail="low"), f"{question}?"), "max_tokens": 1, "cache_salt": name}
        for question in range(questions)
        for photo in photos
    )
    batch, lines, driver = write_batch(folder / "in.jsonl", bodies), questions * len(photos), psutil.Process()
    [actor] = [child for child in driver.children(recursive=True) if child.name().startswith("ray::PoolActor")]
    before_bytes = peak_bytes = driver.memory_full_info().uss

    def watch(progress: Progress) -> None:
        nonlocal peak_bytes
        if progress.left % 1000 == 0:
            peak_bytes = max(peak_bytes, driver.memory_full_info().uss)

    started, cpu_before = time.perf_counter(), [sum(process.cpu_times()[:2]) for process in (driver, actor)]
    assert pool.run(batch, folder / f"{name}.jsonl", on_progress=watch).progress.answered == lines
    seconds = time.perf_counter() - started
    rates = [lines / (sum(p.cpu_times()[:2]) - before) for p, before in zip((driver, actor), cpu_before, strict=True)]
    return [name, f"{seconds:.1f}", f"{(peak_bytes - before_bytes) / 1e6:.0f}", *map(round, rates)]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        small = [folder / f"{seed}.png" for seed in range(100_000 // QUESTIONS)]
        for seed, path in enumerate(small):
            drawing(seed).save(path)
        large = [write_photo(folder, seed) for seed in range(20)]
        with Pool(model=str(write_tiny_model(folder / "model"))) as pool:
            rows = [
                measure(pool, folder, "10,000 lines", small[: 10_000 // QUESTIONS], QUESTIONS),
                measure(pool, folder, "100,000 lines", small, QUESTIONS),
                measure(pool, folder, "2,000 lines of 1 MB photos", large, 100),
            ]
    print(machine(), "\n")
    print_table(["batch", "s", "driver's growth, MB", "lines a CPU second: driver", "pool actor"], rows)


if __name__ == "__main__":
    main()
