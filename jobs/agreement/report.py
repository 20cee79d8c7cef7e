"""What a cascade came to: for the stats, and in words."""

import math
from collections.abc import Sequence

import numpy as np

from ...data.questions import Question
from ...pipeline.responses import Json
from .audit import Flags
from .cascade import Outcome
from .guarantee import CONFIDENCE, Bounds
from .stages import LOW, STAGES

_IN_WORDS = {"probe": "by the probe", "low": "at low detail", "medium": "at medium detail", "high": "at full detail"}
_LISTED_CHOICES = 6  # of a question, in words


def report_of(outcome: Outcome, pictures: Flags, questions: Sequence[Question]) -> Json:
    return {
        "items": {stage: int(np.sum(outcome.levels == level)) for level, stage in enumerate(STAGES)},
        "confidence": CONFIDENCE,
        "bounds": [1 - bounds.wrong / max(1, bounds.answers) for bounds in outcome.bounds],
        "choices": list(map(_by_choice, questions, outcome.bounds)),
        **_savings(outcome, pictures),
    }


def summary(report: Json) -> list[str]:
    if "bounds" not in report:
        return []
    stages = ", ".join(f"{count} {_IN_WORDS[stage]}" for stage, count in report["items"].items() if count)
    unit, taken, plain = report["unit"], report["taken"], report["at_full_detail"]
    saved = f"{plain - taken} {unit} saved" if taken <= plain else f"{taken - plain} {unit} more"
    embedded = f" and {report['embedded']} new embeddings" * bool(report["embedded"])
    whose = "each question's" if len(report["bounds"]) > 1 else "the"
    sentences = [
        f"Items answered: {stages}.",
        f"That took {taken} {unit}{embedded}, and asking about each would take about {plain}: {saved}.",
        f"With {report['confidence']:.0%} confidence, at least {_promised(min(report['bounds']))} of {whose} answers "
        f"equal those {_IN_WORDS[report['reference']]}, and:",
    ]
    for number, choices in enumerate(report["choices"], 1):
        question = f"Question {number}, " * (len(report["choices"]) > 1)
        least_sure = sorted(choices.items(), key=lambda pair: pair[1]["recall"])
        sentences += [
            f"  {question}{choice}: {it['answers']} given, at most {it['most_missed']} missed "
            f"(a recall of {_promised(it['recall'])} or more)"
            for choice, it in least_sure[:_LISTED_CHOICES]
        ]
        sentences += ["  --stats has the other choices."] * (len(choices) > _LISTED_CHOICES)
    return sentences


def _promised(share: float) -> str:
    """Rounded down, since it is a promise."""
    return f"{math.floor(1000 * share + 1e-9) / 1000:.1%}"


def _by_choice(question: Question, bounds: Bounds) -> Json:
    return {
        choice: {"answers": given, "most_missed": missed, "recall": found / (found + missed) if missed else 1.0}
        for choice, given, missed, found in zip(
            question.choices or (), bounds.given, bounds.missed, bounds.found, strict=True
        )
    }


def _savings(outcome: Outcome, pictures: Flags) -> Json:
    """A picture that the reference never saw is taken to be like those that it did."""
    tiles, tokens = np.array([[replies.tiles, replies.tokens] for replies in outcome.replies[LOW:]]).swapaxes(0, 1)
    seen = pictures & (tiles[-1] > 0)
    # Qwen-VL's picture is one tile at any detail, with more or fewer tokens.
    unit, costs = ("tiles", tiles) if len(tiles) == 1 or np.any(tiles[-1, seen] > 1) else ("prompt tokens", tokens)
    usual = costs[-1, seen].mean() if seen.any() else costs[0].mean()
    plain = costs[-1].sum() + usual * np.sum(outcome.levels < len(outcome.replies) - 1)
    return {"unit": unit, "taken": int(costs.sum()), "at_full_detail": round(plain)}
