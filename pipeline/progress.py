"""How far a job has come, and what it came to."""

import logging
import sys
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from .backends.protocol import Backend
from .replies import Outcome
from .responses import Json

log = logging.getLogger(__name__)

_RECENT_S = 120.0
_REFRESH_S = 0.25


@dataclass(frozen=True)
class Progress:
    """How far a run has come, in requests."""

    total: int
    answered: int = 0
    kept: int = 0  # answered by an earlier run
    failed: int = 0
    tiles: int = 0
    tiles_encoded: int = 0
    seconds: float = 0.0
    first_error: str | None = None
    unverified: int = 0  # of those kept: their media could not be read
    cut: int = 0  # of those answered or kept: they ended at their token limit
    first_cut: str | None = None
    first_cut_line: int | None = None
    paced_s: float | None = None  # what `seconds_left` is, in a run that knows which requests have saved answers

    @property
    def left(self) -> int:
        return self.total - self.answered - self.kept - self.failed

    @property
    def hit_rate(self) -> float:
        return 1 - self.tiles_encoded / self.tiles if self.tiles else 0.0

    @property
    def seconds_left(self) -> float | None:
        if self.paced_s is not None:
            return self.paced_s
        return self.left * self.seconds / self.answered if self.answered else None


OnProgress = Callable[[Progress], object]


@dataclass(frozen=True)
class Result:
    progress: Progress
    stats: Json  # of this run alone


def status_line(progress: Progress, unit: str = "answers") -> str:
    rate = progress.answered / max(progress.seconds, 1e-9)
    done = f"{progress.total - progress.left}/{progress.total}  {rate:.2f} {unit}/s"
    return f"{done}  {progress.hit_rate:.0%} tile hits  {duration(progress.seconds_left)} left"


def duration(seconds: float | None) -> str:
    return "-:--:--" if seconds is None else str(timedelta(seconds=round(seconds)))


class Meter:
    """Counts one job's outcomes. `progress` is about its current round, except for its tiles."""

    def __init__(self, backend: Backend, on_progress: OnProgress | None = None, total: int = 0) -> None:
        self._backend, self._on_progress, self._began_s = backend, on_progress, time.monotonic()
        self._first_unverified = ""
        self.progress = Progress(total)
        self.begin(total)

    def begin(self, total: int, saved: int = 0) -> None:
        """A round of so many requests, of which some have a saved answer."""
        self.progress = Progress(total, tiles=self.progress.tiles, tiles_encoded=self.progress.tiles_encoded)
        self._pace: Pace | None = Pace(total, saved)
        self._round_began_s = time.monotonic()

    def add(self, outcome: Outcome, was_saved: bool) -> None:
        if outcome.fate == "deferred":
            self._pace = None  # A batch's replies all come at once, and say nothing of its pace.
        elif outcome.fate != "skipped":
            changes = self._changes(outcome)
            changes["seconds"], changes["paced_s"] = time.monotonic() - self._round_began_s, None
            if self._pace:
                self._pace.observe(changes["seconds"], was_saved, "kept" in changes, outcome.fate == "answered")
                changes["paced_s"] = self._pace.seconds_left
            self.progress = replace(self.progress, **changes)
            self._backend.watch(self.progress)
            self._show(self.progress)

    def beside(self, backend: Backend) -> "Meter":
        """For a part of the job that another backend does. It shows its progress in the same place."""
        return Meter(backend, self._on_progress)

    def keep(self, count: int) -> None:
        """Counts rows that needed no request. How many more there will be is unknown, so the plain rate serves."""
        self.progress, self._pace = replace(self.progress, kept=self.progress.kept + count, paced_s=None), None
        self._show(self.progress)

    def show_batch(self, batch: Json) -> None:
        """Shows how far a server's batch has come, whose replies are still there."""
        now, counts, tiles = self.progress, batch["request_counts"], Counter[str](batch.get("tiles"))
        done = {"answered": now.answered + counts["completed"], "failed": now.failed + counts["failed"]}
        done |= {"tiles": now.tiles + tiles["total"], "tiles_encoded": now.tiles_encoded + tiles["encoded"]}
        self._show(replace(now, **done, seconds=time.monotonic() - self._round_began_s, paced_s=None))

    def result(self, **corrections: Any) -> Result:
        """Ends the job, with these fields of its progress changed."""
        progress = replace(self.progress, seconds=time.monotonic() - self._began_s, **corrections)
        stats = self._backend.stats(progress.seconds)
        if progress.unverified:
            notice = f"{progress.unverified} earlier answers are kept unverified, and the next resume checks them. "
            log.warning("%s", notice := f"{notice}The first: {self._first_unverified}")
            stats["notices"] = [*stats["notices"], notice]
        return Result(progress, stats)

    def _changes(self, outcome: Outcome) -> dict[str, Any]:
        now, reply = self.progress, outcome.reply
        if outcome.fate == "unasked":
            return {"total": now.total - 1}
        if outcome.fate == "failed":
            self._backend.count(Counter({"requests.failed": 1}))
            return {"failed": now.failed + 1, "first_error": now.first_error or reply["error"]["message"]}
        changes: dict[str, Any] = {}
        if _is_cut(response := reply["response"]["body"]):
            first = min(reply["line"], now.first_cut_line or reply["line"])
            changes = {"cut": now.cut + 1, "first_cut": f"line {first}", "first_cut_line": first}
        if outcome.fate == "answered":
            items = response["prefill_pool"]["items"]
            changes["tiles"] = now.tiles + sum(item["tiles"] for item in items)
            changes["tiles_encoded"] = now.tiles_encoded + sum(item["encoded"] for item in items)
            return changes | {"answered": now.answered + 1}
        if reply["model_fingerprint"] != self._backend.model.fingerprints[0]:
            self._backend.count(Counter({"other_precisions.answers": 1}))
        self._first_unverified = self._first_unverified or outcome.cause
        return changes | {"kept": now.kept + 1, "unverified": now.unverified + (outcome.fate == "unverified")}

    def _show(self, progress: Progress) -> None:
        if self._on_progress:
            self._on_progress(progress)


def _is_cut(response: Json) -> bool:
    """A request with `max_tokens: 0` ends at its limit too, but has asked for no answer."""
    reasons = (choice["finish_reason"] for choice in response.get("choices", []))
    is_incomplete = response.get("status") == "incomplete"  # as the Responses API says it
    return is_incomplete or ("length" in reasons and response["usage"]["completion_tokens"] > 0)


class Pace:
    """Checking an earlier answer is far quicker than giving one, so each has a rate of its own. It knows no clock."""

    def __init__(self, lines: int, with_earlier_answer: int) -> None:
        self._new_left, self._earlier_left = lines - with_earlier_answer, with_earlier_answer
        self._kept = self._outdated = 0
        self._checking_s = self._answering_s = 0.0
        self._answered = 0
        # Only recent answers count, so that a start which came from the cache is forgotten.
        self._marks: deque[tuple[float, int]] = deque([(0.0, 0)])  # seconds spent answering, and answers by then

    def observe(self, seconds: float, had_earlier_answer: bool, is_kept: bool, is_answered: bool) -> None:
        """Of a line that finished `seconds` after the run's start."""
        self._earlier_left -= had_earlier_answer
        self._new_left -= not had_earlier_answer
        self._kept += is_kept
        self._outdated += had_earlier_answer and not is_kept
        if is_kept:
            self._checking_s = seconds - self._answering_s
        elif is_answered:
            self._answering_s, self._answered = seconds - self._checking_s, self._answered + 1
            if self._answering_s - self._marks[-1][0] >= 1:
                self._marks.append((self._answering_s, self._answered))
            while len(self._marks) > 2 and self._answering_s - self._marks[1][0] >= _RECENT_S:
                self._marks.popleft()

    @property
    def seconds_left(self) -> float | None:
        """None until there is an answer to go by."""
        if not self._answered:
            return None
        since_s, answered_before = self._marks[0]
        answer_s = (self._answering_s - since_s) / (self._answered - answered_before)
        outdated = self._earlier_left * self._outdated / max(1, self._kept + self._outdated)
        check_s = self._checking_s / max(1, self._kept)
        return (self._new_left + outdated) * answer_s + (self._earlier_left - outdated) * check_s


def in_notebook(unit: str = "answers") -> OnProgress | None:
    """A bar that updates in place, and needs no widgets. None outside a notebook's kernel."""
    if not ((ipython := sys.modules.get("IPython")) and hasattr(ipython.get_ipython(), "kernel")):
        return None
    handle, shown_s = ipython.display.display({"text/plain": "starting"}, raw=True, display_id=True), 0.0

    def show(progress: Progress) -> None:
        nonlocal shown_s
        if not progress.left or time.monotonic() - shown_s > _REFRESH_S:
            shown_s, text = time.monotonic(), status_line(progress, unit)
            bar = f'<progress value="{progress.total - progress.left}" max="{progress.total}"></progress>'
            handle.update({"text/plain": text, "text/html": f"{bar} {text}"}, raw=True)

    return show
