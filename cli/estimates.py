"""`--dry-run`, and what `--limit` says of the rest."""

import json
import math
from pathlib import Path

from pydantic import ByteSize

from ..api.dry_run import DryRun, Estimate
from ..configs.errors import SetupError
from ..configs.settings import Settings
from ..media.reader import MediaReader
from .display import console, duration, out

_WORTH_A_RANGE = 1.2


def report_dry_run(estimate: Estimate, stats: Path | None) -> None:
    work = estimate.work
    kept = f", and {work.kept:.0f} kept from before" if work.kept else ""
    space = ByteSize(estimate.cache_bytes).human_readable(decimal=True, separator=" ")
    lines = {
        "items": f"{work.items:.0f}",
        "requests": f"{work.requests:.0f} to answer{kept}",
        "tiles": f"{work.tiles:.0f}, of which {work.tiles_cached:.0f} are cached",
        "cache": f"{space} for all these tiles",
        "time": _time(estimate),
    }
    if work.failing:
        lines["failing"] = f"{work.failing:.0f}. The first: {work.first_error}"
    for name, text in lines.items():
        out.print(f"{name:<9} {text}", soft_wrap=True)
    if stats:
        stats.write_text(json.dumps(estimate.document(), indent=2) + "\n")


def project_rest(settings: Settings, requests: Path, rows: Path, reader: MediaReader) -> None:
    """After a run that stopped at its limit, and whose pool has closed: the rest starts from what the caches keep."""
    try:
        estimate = DryRun(settings).estimate(requests, rows, reader, sample=True)
    except SetupError as error:  # The answers are saved, so this must not fail the run.
        console.print(f"There is no estimate for the rest: {error}")
        return
    work = estimate.work
    about = "about " * work.is_sampled
    todo = f"{about}{work.requests:.0f} to answer, with {about}{work.tiles - work.tiles_cached:.0f} tiles to encode"
    console.print(f"The rest is {todo}: {_time(estimate)}.")


def _time(estimate: Estimate) -> str:
    text = f"about {duration(math.ceil(estimate.seconds))} on this machine"
    if estimate.longest_s > _WORTH_A_RANGE * estimate.seconds:
        text += f", or {duration(math.ceil(estimate.longest_s))} if every answer runs to its token limit"
    return text
