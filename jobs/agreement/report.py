"""Whether a job can gain by `agree`, the replies as a cascade takes them, and what it all came to."""

import logging
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ...configs.settings import Detail
from ...data.questions import Question
from ...models.layout import Kind
from ...pipeline.responses import Json
from .cascade import CONFIDENCE, DETAILS, FULL, LOW, Cascade, Outcome, Replies, can_gain, draws_for
from .risk import Flags, Integers, margin_of

log = logging.getLogger(__name__)

AskAbout = Callable[[Detail, Integers], Iterable[Json]]  # about the items at these places, question by question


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
