"""`race FOLDER`: `embed` and `search` beside transformers, on labelled photos. `cached`: a large second search."""

import argparse
import contextlib
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import Rival, machine, print_table, usage_of
from benchmarks.labelled import label, shuffled
from benchmarks.manifest import PICTURES, write_source
from prefill_pool.api import Pool
from prefill_pool.configs.settings import load_settings
from prefill_pool.data.row_requests import job_reader
from prefill_pool.data.sources.find import SourceOptions, Sources
from prefill_pool.jobs.vectors import open_index
from prefill_pool.pipeline.fingerprints import file_status
from tests.support.processes import COMMAND
from tests.support.samples import write_pictures
from tests.support.tiny_model import write_tiny_model

MODEL = load_settings().embedding_model
TURNS = 10


def race(args):
    """Each contestant embeds every photo, a tenth at a turn, from its file. The first one is the reference."""
    photos = shuffled(args.folder)[: args.photos]
    kinds = sorted(set(map(label, photos)))
    texts = [f"this is a photo of a {kind.replace('_', ' ').lower()}." for kind in kinds]
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        rivals = {
            dtype: stack.enter_context(Rival("vllm", "-m", "benchmarks.contestants.transformers_siglip", MODEL, dtype))
            for dtype in ("float32", "bfloat16")
        }
        settings = {"model": str(write_tiny_model(scratch / "unused")), "in_process": True}
        pools = {
            precision: stack.enter_context(Pool(precision=precision, cache_dir=scratch / precision, **settings))
            for precision in args.precisions
        }

        def embed(name, some):
            if name in rivals:
                return rivals[name].ask(photos=list(map(str, some)))
            return pools[name].embed(list(some))["embedding"].to_pylist()

        vectors, seconds = {name: [] for name in [*rivals, *pools]}, {name: [] for name in [*rivals, *pools]}
        for name in vectors:
            embed(name, [write_pictures(scratch, "warm.png") / "warm.png"])
        for turn, some in enumerate(np.array_split(photos, TURNS)):
            for name in list(vectors)[:: -1 if turn % 2 else 1]:
                began_s = time.perf_counter()
                vectors[name] += embed(name, some)
                seconds[name].append(time.perf_counter() - began_s)

        def five_best(name):
            if name in rivals:
                scores = np.array(rivals[name].ask(texts=texts)) @ np.transpose(vectors[name])
                return [[photos[place] for place in row] for row in (-scores).argsort(1)[:, :5]]
            return [pools[name].search(photos, text, top=5)["file"].to_pylist() for text in texts]

        # We apply colour profiles and EXIF's orientation, and transformers ignores them.
        is_plain = [not (it.info.get("icc_profile") or it.getexif().get(274, 1) > 1) for it in map(Image.open, photos)]
        table = []
        for name in vectors:
            hits = [label(Path(it)) == kind for kind, best in zip(kinds, five_best(name), strict=True) for it in best]
            cosines = np.einsum("rd,rd->r", vectors[name], vectors["float32"])[is_plain]
            ratios = [f"{np.median(np.divide(seconds[rival], seconds[name])):.2f}x" for rival in rivals]
            figures = f"{cosines.min():.4f}", f"{np.median(cosines):.5f}", f"{np.mean(hits):.3f}"
            table.append([name, f"{len(photos) / sum(seconds[name]):.1f}", *ratios, *figures])
    print(machine(), f"\nCosines are of the {sum(is_plain)} photos that have no profile or orientation.\n")
    print_table(["", "photos a second", *rivals, "least cosine", "median", "precision at 5"], table)


def fill_index(source, cache):
    """Gives every file a random vector, as if an earlier search had embedded it."""
    time.sleep(2)  # The status of a newer file is not trusted.
    with Pool(model=str(write_tiny_model(cache.with_name("unused"))), in_process=True) as pool:
        model = pool._workers.open_backend().embedder.model
    reader, vectors = job_reader(), np.random.default_rng(0).normal(0, 1 / 28, (1009, model.dimensions)).astype("f4")
    with open_index(load_settings(cache_dir=cache)) as index:
        for place, row in enumerate(Sources([source], SourceOptions())):
            vector = vectors[place % 1009] + vectors[place // 1009 % 1009]
            index.put(row.url, model.fingerprints[0], file_status(reader, [row.url]), vector.tobytes())


def search_cached(args):
    table = []
    for rows in args.rows:
        with tempfile.TemporaryDirectory() as name:
            source, cache = write_source(write_pictures(Path(name), *PICTURES), rows, True), Path(name, "cache")
            with multiprocessing.get_context("spawn").Pool(1) as elsewhere:  # A child inherits the peak of memory.
                elsewhere.apply(fill_index, (source, cache))
            usage = usage_of([COMMAND, "search", source, "a dog", "--top", 3, "--cache-dir", cache])
            table.append([f"{rows:,}", f"{usage.seconds:.1f}", f"{usage.peak_mb:.0f}"])
    print_table(["files", "s", "peak memory, MB"], table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    steps = parser.add_subparsers(required=True)
    step = steps.add_parser("race", help="transformers runs in the environment that `make build/vllm/installed` makes")
    step.add_argument("folder", type=Path)
    step.add_argument("--photos", type=int, default=1000)
    step.add_argument("--precisions", nargs="+", default=["auto", "int8"])
    step.set_defaults(run=race)
    step = steps.add_parser("cached", help="the whole command, with the real text tower")
    step.add_argument("--rows", type=int, nargs="+", default=[1000, 100_000, 1_000_000])
    step.set_defaults(run=search_cached)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
