"""`agree` as rounds of `run`. Only answers are saved: a rerun meets the same ones, and so takes the same rounds."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress, islice
from typing import Any

import numpy as np

from ...configs.errors import SetupError
from ...configs.settings import Detail
from ...data.questions import Question
from ...data.row_requests import RowRequests
from ...data.sources.find import are_few_pictures
from ...models.layout import Kind
from ...pipeline.backends.protocol import Backend
from ...pipeline.journal import Journal
from ...pipeline.progress import Meter, Result
from ...pipeline.responses import Json
from ...pipeline.run import run
from ...workers.advice import without_detail_advice
from .audit import Flags, Integers, margin_of
from .cascade import CONFIDENCE, DETAILS, FULL, LOW, Cascade, Outcome, Replies, can_gain, draws_for

log = logging.getLogger(__name__)


AskAbout = Callable[[Detail, Integers], Iterable[Json]]  # about the items at these places, question by question


def check_agree(agree: float, detail: str | None = None) -> None:
    if not 0 < agree <= 1:
        raise SetupError(f"agree is {agree}, but must be a share above 0 and up to 1, such as 0.95")
    if detail not in (None, "high"):
        raise SetupError(f"--agree chooses each picture's detail, so it does not go with --detail {detail}")


class Agreement:
    """Once it is reached, the journal's replies are the job's."""

    def __init__(self, requests: RowRequests, backend: Backend, journal: Journal, meter: Meter) -> None:
        self._requests, self._backend, self._journal, self._meter = requests, backend, journal, meter
        self.details: list[Detail] = ["high"] * len(requests.rows)  # that gave each row's answers
        self.report: Json = {}

    def reach(self, agree: float, limit: int | None = None) -> None:
        """With a `limit`, the job is the rows of the first so many answers. The others get only their saved ones."""
        rows, questions = self._requests.rows, [template.question for template in self._requests.templates]
        count = min(len(rows), -(-limit // len(questions))) if limit else len(rows)
        self.report = reach_agreement(self._ask, [(row.id, row.kind) for row in islice(rows, count)], questions, agree)
        for detail in DETAILS if count < len(rows) else ():
            for _ in self._ask(detail, np.arange(count, len(rows)), limit=0):
                pass

    def result(self, **corrections: Any) -> Result:
        fates, total = self._journal.fates(), len(self._requests.rows) * len(self._requests.templates)
        counts = {fate: fates.get(fate, 0) for fate in ("answered", "failed", "kept", "unverified")}
        counts["kept"] += counts["unverified"]
        result = self._meter.result(total=total, paced_s=None, **counts, **corrections)
        advice = without_detail_advice(result.stats["advice"])
        return Result(result.progress, result.stats | {"advice": advice, "agreement": self.report})

    def _ask(self, detail: Detail, places: Integers, limit: int | None = None) -> Iterator[Json]:
        chosen = np.zeros(len(self._requests.rows), bool)
        chosen[places] = True
        is_small = are_few_pictures(compress(self._requests.rows, chosen))
        requests = replace(self._requests, detail=detail, chosen=chosen, delivery="live" if is_small else "batch")
        for reply in run(requests, self._backend, self._journal, meter=self._meter, limit=limit):
            self.details[(reply["line"] - 1) // len(requests.templates)] = detail
            yield reply


def reach_agreement(
    ask: AskAbout, items: Sequence[tuple[str, Kind]], questions: Sequence[Question], agree: float
) -> Json:
    """Asks until the last replies about each item may stand, and returns a report. `items` are keys and kinds."""

    def look(detail: Detail, places: Integers) -> Replies:
        return _replies(ask(detail, places), len(places), len(questions))

    # Detail does nothing to some families' videos, and an item that is long to read should be read once.
    pictures = np.array([kind == "image" for _, kind in items], bool)
    if reason := _why_no_gain(int(pictures.sum()), questions, agree):
        log.warning("Everything is answered at full detail: %s.", reason)
        for _ in ask("high", np.arange(len(items))):
            pass
        return {"asked": agree, "items": {"low": 0, "medium": 0, "high": len(items)}, "full_detail_because": reason}
    if not pictures.all():
        log.warning("Videos are answered at full detail.")
    outcome = Cascade(look, draws_for(key for key, _ in items), len(questions), agree).run(pictures)
    return {
        "asked": agree,
        "items": {detail: int(np.sum(outcome.levels == level)) for level, detail in enumerate(DETAILS)},
        "confidence": CONFIDENCE,
        "bounds": outcome.bounds,
        **_savings(outcome, pictures),
    }


def summary(report: Json) -> list[str]:
    if "bounds" not in report:
        return []
    low, medium, full = report["items"].values()
    unit, taken, at_full = report["unit"], report["taken"], report["at_full_detail"]
    saved = f"{at_full - taken} {unit} saved" if taken <= at_full else f"{taken - at_full} {unit} more"
    whose = "each question's" if len(report["bounds"]) > 1 else "the"
    bound = int(1000 * min(report["bounds"]) + 1e-9) / 1000  # rounded down, since it is a promise
    return [
        f"{low} items at low detail, {medium} at medium and {full} at full.",
        f"That took {taken} {unit}, and full detail would take about {at_full}: {saved}.",
        f"With {report['confidence']:.0%} confidence, at least {bound:.1%} of {whose} answers equal full detail's.",
    ]


def _why_no_gain(pictures: int, questions: Sequence[Question], agree: float) -> str | None:
    if free := next((question for question in questions if not question.choices), None):
        others = ", and the other questions use the same tiles" * (len(questions) > 1)
        return f"{free.text!r} has no choices{others}"
    if agree == 1:
        return "no sample can show that all answers agree"
    if not can_gain(pictures, len(questions), agree):
        return f"the job is too small to gain, since the sample for {agree:g} would be most of its {pictures} pictures"
    return None


def _replies(given: Iterable[Json], items: int, questions: int) -> Replies:
    replies = Replies.blank(items, questions)
    for (item, question), reply in zip(np.ndindex(items, questions), given, strict=True):
        if not reply["error"]:
            response = reply["response"]["body"]
            shares = [choice["prob"] for choice in response["choices"][0]["choice_logprobs"]]
            replies.choices[item, question], replies.margins[item, question] = np.argmax(shares), margin_of(shares)
            replies.tiles[item] = sum(each["tiles"] for each in response["prefill_pool"]["items"])
            replies.tokens[item] = response["usage"]["prompt_tokens"]
    return replies


def _savings(outcome: Outcome, pictures: Flags) -> Json:
    """A picture that was never seen at full detail is taken to be like those that were."""
    tiles, tokens = np.array([[replies.tiles, replies.tokens] for replies in outcome.replies]).swapaxes(0, 1)
    seen = pictures & (tiles[FULL] > 0)
    is_tiled = np.any(tiles[FULL, seen] > 1)  # Qwen-VL's picture is one tile at any detail, with more or fewer tokens.
    unit, costs = ("tiles", tiles) if is_tiled else ("prompt tokens", tokens)
    usual = costs[FULL, seen].mean() if seen.any() else costs[LOW].mean()
    at_full = costs[FULL].sum() + usual * np.sum(outcome.levels != FULL)
    return {"unit": unit, "taken": int(costs.sum()), "at_full_detail": round(at_full)}
