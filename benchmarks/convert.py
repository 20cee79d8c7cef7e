"""Races `prefill-pool convert` against docling's own pipeline: the same model, pages and cores, and cold caches.

Then it edits one page and converts again. Other flags, such as --precision f32, go to `prefill-pool convert`.
The pages and both Markdowns are left in build/convert.
"""

import argparse
import difflib
import json
import os
import re
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pypdfium2
from huggingface_hub import snapshot_download
from huggingface_hub.constants import HF_HOME
from PIL import Image

from benchmarks.harness import QUIET, ROOT, machine, print_table
from prefill_pool.engine.devices import native_precisions, usable_cpus
from tests.parity.cases import DOCUMENT_MODEL
from tests.support.processes import COMMAND

FOLDER = ROOT / "build" / "convert"
PDF = FOLDER / "pages.pdf"


@dataclass(frozen=True)
class Conversion:
    markdown: str
    total_s: float
    converting_s: float


def page_numbers(text: str) -> list[int]:
    ranges = [[*map(int, part.split("-"))] for part in text.split(",")]
    return [number for ends in ranges for number in range(ends[0], ends[-1] + 1)]


def copy_pages(source: Path, numbers: list[int]) -> None:
    """Both sides get a file of just these pages, since docling takes only one unbroken range."""
    with pypdfium2.PdfDocument(source) as whole, pypdfium2.PdfDocument.new() as chosen:
        if missing := [number for number in numbers if not 1 <= number <= len(whole)]:
            raise SystemExit(f"{source} has {len(whole)} pages, so no page {missing[0]}")
        chosen.import_pages(whole, [number - 1 for number in numbers])
        chosen.save(PDF)


def stamp_first_page() -> None:
    with pypdfium2.PdfDocument(PDF.read_bytes()) as document:
        page, stamp = document[0], pypdfium2.PdfImage.new(document)
        stamp.set_bitmap(pypdfium2.PdfBitmap.from_pil(Image.new("RGB", (1, 1), "red")))
        left, bottom, _, _ = page.get_bbox()
        stamp.set_matrix(pypdfium2.PdfMatrix().scale(8, 8).translate(left + 10, bottom + 10))
        page.insert_obj(stamp)
        page.gen_content()
        document.save(PDF)


def seconds_to_run(log_name: str, report: Path, *command: object) -> float:
    """With a user's cache folder that began empty. Downloaded models stay where they are."""
    log = FOLDER / log_name
    report.unlink(missing_ok=True)
    variables = os.environ | QUIET | {"XDG_CACHE_HOME": str(FOLDER / "cache"), "HF_HOME": HF_HOME}
    variables["HF_HUB_OFFLINE"] = "1"
    with log.open("a") as file:
        started = time.perf_counter()
        process = subprocess.run([*map(str, command)], stdout=file, stderr=file, cwd=ROOT, env=variables)
    if not report.exists():
        raise SystemExit(f"a conversion failed: see {log}")
    if process.returncode:
        print(f"Some pages are incomplete, so the figures may mislead: see {log}")
    return time.perf_counter() - started


def with_docling(settings: dict[str, Any]) -> tuple[Conversion, str]:
    python, output = ROOT / "build" / "docling" / "bin" / "python", FOLDER / "docling.json"
    # By its path, since transformers would take our kernels/ for a package of that name that it needs.
    script = ROOT / "benchmarks" / "contestants" / "docling_vlm.py"
    total_s = seconds_to_run("docling.log", output, python, "-P", script, PDF, output, json.dumps(settings))
    report = json.loads(output.read_text())
    (FOLDER / "docling.md").write_text(report["markdown"])
    return Conversion(report["markdown"], total_s, report["converting_s"]), report["version"]


def with_ours(flags: list[object]) -> tuple[Conversion, dict[str, Any]]:
    output, stats_file = FOLDER / "ours", FOLDER / "stats.json"
    command = COMMAND, "convert", PDF, "-o", output, "--stats", stats_file, *flags
    total_s = seconds_to_run("ours.log", stats_file, *command)
    stats, [markdown] = json.loads(stats_file.read_text()), output.glob("*.md")
    # Only the pool's own start is taken off, so our imports and our exit count as converting.
    converting_s = total_s - stats["seconds"]["startup"]
    return Conversion(markdown.read_text(), total_s, converting_s), stats


def words(markdown: str) -> list[str]:
    return re.findall(r"\w+", markdown)


def row(name: str, conversion: Conversion, pages: int) -> list[object]:
    rates = [f"{60 * pages / seconds:.2f}" for seconds in (conversion.total_s, conversion.converting_s)]
    # A table's row is a line that starts with a bar and is not the rule under its header.
    counts = [len(re.findall(start, conversion.markdown, re.MULTILINE)) for start in (r"^#+ ", r"^\|(?![-:| ]+$)")]
    return [name, f"{conversion.total_s:.0f}", *rates, len(words(conversion.markdown)), *counts]


def similarity(one: str, other: str) -> float:
    """The share of their words that both have, in the same order."""
    return difflib.SequenceMatcher(None, words(one), words(other), autojunk=False).ratio()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("pdf", type=Path)
    parser.add_argument("--pages", type=page_numbers, required=True, help="such as 8,10-12")
    parser.add_argument("--max-tokens", type=int, default=4096, help="of a page, on both sides")
    # Where PyTorch has to emulate bfloat16, the checkpoint's own type, its encoder takes five times as long.
    fastest_dtype = "bfloat16" if "bf16" in native_precisions()["CPU"] else "float32"
    parser.add_argument("--docling-dtype", default=fastest_dtype)
    parser.add_argument("--docling-page-batch", type=int, default=4)
    arguments, our_flags = parser.parse_known_args()
    our_flags += ["--model", DOCUMENT_MODEL, "--max-tokens", arguments.max_tokens]
    settings = {
        "dtype": arguments.docling_dtype,
        "threads": len(usable_cpus()),
        "page_batch": arguments.docling_page_batch,
        "max_tokens": arguments.max_tokens,
    }

    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    copy_pages(arguments.pdf, arguments.pages)
    snapshot_download(DOCUMENT_MODEL)  # so that neither side's time holds the download
    ours, first = with_ours(our_flags)
    (FOLDER / "ours.md").write_text(ours.markdown)
    theirs, version = with_docling(settings)

    pages = len(arguments.pages)
    print(f"{machine()}\n{arguments.pdf.name}, pages {arguments.pages}; docling with {settings}\n")
    print_table(
        ["", "seconds", "pages a minute", "without start-up", "words", "headings", "table rows"],
        [row(f"docling {version}", theirs, pages), row("prefill-pool", ours, pages)],
    )
    gains = theirs.total_s / ours.total_s, theirs.converting_s / ours.converting_s
    print("Ours is {:.2f}x as fast, and {:.2f}x without start-up.".format(*gains))
    print(f"The Markdowns share {similarity(ours.markdown, theirs.markdown):.1%} of their words.", flush=True)

    stamp_first_page()
    again, second = with_ours(our_flags)
    print(
        f"With one page edited, converting again took {again.total_s:.0f} s and encoded "
        f"{second['tiles']['encoded']} tiles, against {first['tiles']['encoded']} at first."
    )


if __name__ == "__main__":
    main()
