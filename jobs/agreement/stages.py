"""What a cascade's stages give, and the rows' seeded draws."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np
from blake3 import blake3

from ...configs.settings import Detail, StageName
from .audit import Flags, Floats, Integers
from .probe import Matrix

STAGES: tuple[StageName, ...] = ("probe", "low", "medium", "high")
PROBE, LOW = 0, 1
FAILED = -1  # in place of a choice

_BY_ROW = ("choices", "margins", "tiles", "tokens", "were_cached")


@dataclass(frozen=True)
class Replies:
    """To every question about some rows, at one stage."""

    choices: Integers  # [rows, questions]
    margins: Floats  # [rows, questions]
    tiles: Integers  # [rows]
    tokens: Integers  # [rows], of the prompt: a measure of cost that suits every family
    were_cached: Flags  # [rows]: no tile had to be encoded
    probabilities: list[Floats] = field(default_factory=list)  # for each question, [rows, choices]; only if asked for

    @classmethod
    def blank(cls, rows: int, questions: int) -> Self:
        shape = rows, questions
        tiles, tokens = np.zeros((2, rows), np.intp)
        return cls(np.full(shape, FAILED), np.zeros(shape), tiles, tokens, np.zeros(rows, bool))

    @classmethod
    def of(cls, probabilities: Sequence[Floats]) -> Self:
        """From each question's. A row of NaN has failed."""
        replies = cls.blank(len(probabilities[0]), len(probabilities))
        for question, shares in enumerate(probabilities):
            replies.choices[:, question] = np.where(np.isnan(shares[:, 0]), FAILED, shares.argmax(1))
            replies.margins[:, question] = np.nan_to_num(margins_of(shares))
            replies.probabilities.append(shares)
        return replies

    def at(self, places: Integers) -> "Replies":
        fields = {name: getattr(self, name)[places] for name in _BY_ROW}
        return Replies(**fields, probabilities=[each[places] for each in self.probabilities])

    def put(self, places: Integers, other: "Replies") -> None:
        for name in _BY_ROW:
            getattr(self, name)[places] = getattr(other, name)


class Look(Protocol):
    def __call__(self, detail: Detail, places: Integers, with_probabilities: bool = False) -> Replies:
        """Asks the model about the rows at these places, which ascend."""


class Embeddings(Protocol):
    @property
    def texts(self) -> Sequence[Matrix]:
        """For each question, the vectors of its text and its choices."""

    def of(self, places: Integers) -> Iterable[Matrix]:
        """The rows' vectors, a piece at a time. One that has failed is all zeros."""

    def cached_share(self, places: Integers) -> float: ...


def margins_of(probabilities: Floats) -> Floats:
    """The log of the odds between the two likeliest choices, along the last axis."""
    ranked = np.log(np.sort(probabilities, -1)[..., -2:] + 1e-12)
    return np.asarray(ranked[..., 1] - ranked[..., 0])


def draws_for(keys: Iterable[str]) -> Floats:
    """Two uniform numbers for each row. They follow from its key, so that a job that grows keeps its sample."""
    uses, drawn = Counter[str](), bytearray()
    for key in keys:
        uses[key] += 1
        drawn += blake3(f"agree {uses[key]} {key}".encode(errors="backslashreplace")).digest(8)
    return np.asarray(np.frombuffer(drawn, "<u4").reshape(-1, 2) / 2.0**32)
