"""What a person sees in the terminal."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from rich import progress as bars
from rich.console import Console
from rich.table import Table

from .program import STOPPED, console

if TYPE_CHECKING:
    from ..api import Progress

out = Console(markup=False, highlight=False, emoji=False)  # for a command's result

_LOG_INTERVAL_S = 30


@contextlib.contextmanager
def progress_bar(first_step: str, unit: str = "answers") -> Iterator[Callable[["Progress"], None]]:
    """A live bar on a terminal, and a line now and then in a log."""
    from ..pipeline.progress import status_line

    columns = bars.BarColumn(bar_width=24), bars.TextColumn("{task.description}")
    logged_s = time.monotonic()
    with bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(first_step, total=None)

        def show(progress: "Progress") -> None:
            nonlocal logged_s
            text = status_line(progress, unit)
            bar.update(task, completed=progress.total - progress.left, total=progress.total, description=text)
            if not console.is_terminal and time.monotonic() - logged_s > _LOG_INTERVAL_S:
                logged_s = time.monotonic()
                console.print(text)

        yield show


@contextlib.contextmanager
def printing() -> Iterator[Callable[["Progress"], None]]:
    """For a run that prints its answers and saves none. On a terminal they show its progress themselves."""
    try:
        with contextlib.nullcontext(lambda _: None) if sys.stdout.isatty() else progress_bar("starting") as show:
            yield show
    except KeyboardInterrupt:
        console.print("Stopped.")
        raise typer.Exit(STOPPED) from None


def print_summary(progress: "Progress", stats: dict[str, Any], output: Path | str | None, token_limit: str) -> None:
    """`token_limit` is how the user sets an answer's length in this command."""
    kept = f", {progress.kept} kept from before" if progress.kept else ""
    place = f": {output}" if output else ""
    console.print(f"{progress.answered} answered{kept}, {progress.failed} failed in {progress.seconds:.1f} s{place}")
    if progress.first_error:
        console.print(f"The first failure: {progress.first_error}")
    if progress.cut:
        count = "1 answer was" if progress.cut == 1 else f"{progress.cut} answers were"
        console.print(f"{count} cut at the token limit ({token_limit}), or in a loop. The first: {progress.first_cut}")
    print_reuse(progress, stats)
    if progress.left:
        console.print(f"Stopped at the limit, with {progress.left} left.")


def print_reuse(progress: "Progress", stats: dict[str, Any]) -> None:
    if progress.tiles:
        console.print(f"{progress.tiles} tiles, {progress.tiles_encoded} encoded: {progress.hit_rate:.0%} hits")
    for line in _explanation(stats, max_advice=1):
        console.print(line)


def _explanation(stats: dict[str, Any], max_advice: int | None = None) -> Iterator[str]:
    misses = {kind.replace("_", " "): count for kind, count in stats["misses"].items() if count}
    if misses.keys() - {"new"}:
        yield "Misses: " + ", ".join(f"{count} {kind}" for kind, count in misses.items())
    yield from stats["advice"][:max_advice]
    saved = {name.removesuffix("_s"): seconds for name, seconds in stats["saved"].items() if seconds}
    if parts := [f"{_compute_time(seconds)} of {work}" for work, seconds in saved.items()]:
        yield f"The caches saved {' and '.join(parts)}."


def _compute_time(seconds: float) -> str:
    if seconds < 0.1:
        return f"{seconds * 1000:.1f} ms"
    return f"{seconds:.1f} s" if seconds < 3600 else f"{seconds / 3600:.1f} h"


def print_stats(stats: dict[str, Any]) -> None:
    columns = ["total", "prefix_hits", "local_hits", "redis_hits", "disk_hits"]
    reuse = Table("", "total", "prefix", "memory", "Redis", "disk", "computed", "hit rate", box=None)
    for name, group, miss in [("tiles", stats["tiles"], "encoded"), ("tokens", stats["prompt_tokens"], "computed")]:
        reuse.add_row(name, *(str(group.get(column, "")) for column in [*columns, miss]), f"{group['hit_rate']:.1%}")
    workers = Table("worker", "node", "device", "precision", "state", "tiles encoded", "cores", box=None)
    for worker in stats["workers"]:
        cells = (str(worker[name]) for name in ("id", "node", "device", "precision", "state", "tiles_encoded"))
        workers.add_row(*cells, ",".join(map(str, worker["cpus"])) or "unpinned")
    redis = stats["redis"]
    state = f"{redis['bytes'] / 1e6:.0f} MB, {redis['evictions']} evictions" if redis["up"] else "down"
    requests = ", ".join(f"{count} {name}" for name, count in stats["requests"].items())
    for part in [f"requests: {requests}", f"Redis: {state}, {redis['errors']} errors", "", reuse, "", workers]:
        out.print(part)
    for line in [*_explanation(stats), *stats["notices"]]:
        out.print(line)


def write_stats(path: Path | None, stats: dict[str, Any]) -> None:
    if path:
        path.write_text(json.dumps(stats, indent=2) + "\n")
