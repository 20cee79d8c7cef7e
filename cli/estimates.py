"""`--dry-run`, and what `--limit` says of the rest."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..configs.errors import SetupError
from .display import out, progress_bar, write_stats
from .program import console

if TYPE_CHECKING:
    from ..jobs.ask import Ask
    from ..jobs.dry_run import Estimate

_WORTH_A_RANGE = 1.2

Estimator = Callable[[int | None, bool], "Estimate"]  # It takes a limit, and whether a sample will do.


def estimator_for(job: "Ask | tuple[str, str]", flags: dict[str, Any]) -> Estimator:
    """A batch is given as its input and output. Only an estimate needs OpenVINO, so it is imported then."""

    def estimate(limit: int | None, sample: bool) -> "Estimate":
        from ..configs.settings import load_settings
        from ..jobs.dry_run import estimate

        return estimate(job, load_settings(**flags), limit, sample)

    return estimate


def report_dry_run(estimator: Estimator, limit: int | None, stats: Path | None) -> None:
    from pydantic import ByteSize

    from ..pipeline.progress import duration

    with progress_bar("counting the work"):
        estimate = estimator(limit, False)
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
    if (forecast := estimate.forecast) and forecast.why_no_gain:
        lines["--agree"] = f"saves nothing: {forecast.why_no_gain}"
    elif forecast:
        looks = f"{forecast.looks:.0%} of those looks, and {forecast.embeddings} embeddings"
        lines["--agree"] = f"likely {duration(math.ceil(estimate.likely_s))}, for {looks}. That depends on the answers."
    if work.failing:
        lines["failing"] = f"{work.failing:.0f}. The first: {work.first_error}"
    for name, text in lines.items():
        out.print(f"{name:<9} {text}", soft_wrap=True)
    write_stats(stats, estimate.document())


def project_rest(estimator: Estimator) -> None:
    """After a run that stopped at its limit, and whose pool has closed: the rest starts from what the caches keep."""
    try:
        with progress_bar("estimating the rest"):
            estimate = estimator(None, True)
    except (SetupError, OSError) as error:  # The answers are saved, so this must not fail the run.
        console.print(f"There is no estimate for the rest: {error}")
        return
    work = estimate.work
    about = "about " * work.is_sampled
    todo = f"{about}{work.requests:.0f} to answer, with {about}{work.tiles - work.tiles_cached:.0f} tiles to encode"
    console.print(f"The rest is {todo}: {_time(estimate)}.")


def _time(estimate: "Estimate") -> str:
    from ..pipeline.progress import duration

    text = f"about {duration(math.ceil(estimate.seconds))} on this machine"
    if estimate.longest_s > _WORTH_A_RANGE * estimate.seconds + 1:  # They are shown in whole seconds.
        text += f", or {duration(math.ceil(estimate.longest_s))} if every answer runs to its token limit"
    return text
