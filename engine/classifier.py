"""Finds which choice the model means, in whatever words it would reply.

A reply that opens with a choice counts for it, in any spelling. Small models often begin a sentence instead ("It is a
golden retriever"). So the likeliest such sentence is followed to its end, and the model is then asked about the choices
that it came nearest to naming ("Is it dog?"). What it denies belongs to no choice.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..models.registry import Model
from .attention import Floats
from .logits import softmax
from .sequence import Sequence
from .tasks import SENTENCE_TOKENS, Classified, Classify, Spelling

_UNEXPLAINED = 0.1  # If replies that open with no choice hold less than this, they are not followed.
_NEGLIGIBLE = 0.01  # of the likeliest mention: what is less likely is not looked into
_MOST_QUESTIONS = 3
_TINY = 1e-30
_SENTENCE_ENDS = (b".", b"!", b"?", b"\n", "。".encode())

Masses = NDArray[np.float64]


@dataclass
class _Probe:
    """Tokens to put after the prompt. Each reader gets the next token's probabilities after one of the last ones."""

    tokens: list[int]
    readers: list[Callable[[Floats], Any]]
    readings: list[Any] = field(default_factory=list)


Result = TypeVar("Result")
Steps = Generator[list[_Probe], None, Result]  # It yields probes, and goes on once all of them have their readings.


class _Place(NamedTuple):
    """Where a choice could be named."""

    before: list[int]  # the reply so far
    first_tokens: Masses  # for each spelling, the probability that its first token comes next


class Classifier:
    needs_logits = is_ready = True

    def __init__(self, goal: Classify, model: Model) -> None:
        self._goal, self._model = goal, model
        self._choice_of = np.array([spelling.choice for spelling in goal.spellings])
        self._first_tokens = np.array([spelling.tokens[0] for spelling in goal.spellings])
        self._probes: dict[Sequence, _Probe] = {}
        self._steps: Steps[Masses] | None = None

    def consume(self, sequence: Sequence, rows: Floats) -> list[Sequence]:
        if self._steps is None:
            self._steps = self._classify(softmax(rows[-1]))
        else:
            probe = self._probes[sequence]
            for row in rows:
                probe.readings.append(probe.readers[len(probe.readings)](softmax(row)))
            if sequence.caught_up:
                del self._probes[sequence]
            if self._probes:
                return []
        try:
            self._probes = {sequence.branch(probe.tokens, len(probe.readers)): probe for probe in next(self._steps)}
        except StopIteration as end:
            self._result = Classified(tuple(map(float, end.value)))
        return list(self._probes)

    def output(self) -> Classified:
        return self._result

    def _classify(self, opening: Floats) -> Steps[Masses]:
        """For each choice, the probability that the model means it."""
        opens = yield from self._mentions([_Place([], opening[self._first_tokens].astype(float))])
        meant = self._by_choice(opens)
        if (unexplained := 1 - meant.sum()) >= _UNEXPLAINED:
            np.subtract.at(opening, self._first_tokens, opens)
            sentence, places = yield from self._follow(int(opening.argmax()))
            mentions = opens + (yield from self._mentions(places))
            meant += unexplained * (yield from self._confirm(sentence, mentions))
        if self._goal.other is not None:
            meant[self._goal.other] += max(0, 1 - meant.sum())
        return meant / max(1, meant.sum())

    def _follow(self, token: int) -> Steps[tuple[list[int], list[_Place]]]:
        """The likeliest sentence that opens with this token, and the places in it where a word could begin."""
        sentence, places = list[int](), list[_Place]()
        begins_word = np.array([spelling.begins_word for spelling in self._goal.spellings])
        while token not in self._model.end_tokens and len(sentence) < SENTENCE_TOKENS:
            sentence = [*sentence, token]
            if self._model.tokenizer.token_bytes(token).endswith(_SENTENCE_ENDS):
                break
            yield [probe := _Probe(sentence, [lambda row: (int(row.argmax()), row[self._first_tokens])])]
            [(token, first_tokens)] = probe.readings
            places.append(_Place(sentence, first_tokens.astype(float) * begins_word))
        return sentence, places

    def _mentions(self, places: list[_Place]) -> Steps[Masses]:
        """For each spelling, its probability as a whole word, summed over the places.

        That of its first token is an upper bound, so only the spellings that can matter are run through the model.
        """
        bounds = np.array([place.first_tokens for place in places]).reshape(len(places), len(self._choice_of))
        masses = np.zeros_like(bounds)
        while bounds.any() and (largest := bounds.max()) >= _NEGLIGIBLE * masses.max():
            chosen = np.argwhere(bounds >= _NEGLIGIBLE * max(largest, masses.max()))
            yield (probes := [self._spell(places[place], self._goal.spellings[index]) for place, index in chosen])
            for (place, index), probe in zip(chosen, probes, strict=True):
                masses[place, index], bounds[place, index] = bounds[place, index] * np.prod(probe.readings), 0
        # An unlikely word of one token is near enough to its bound, which keeps small probabilities in their order.
        masses += bounds * [len(spelling.tokens) == 1 for spelling in self._goal.spellings]
        return self._without_longer(masses.sum(0))

    def _spell(self, place: _Place, spelling: Spelling) -> _Probe:
        """Reads the probability of each further token, and then that the word ends: "car" is not "carrot"."""
        readers: list[Callable[[Floats], Any]] = [itemgetter(token) for token in spelling.tokens[1:]]
        readers.append(lambda row: row @ self._model.word_ends)
        return _Probe([*place.before, *spelling.tokens], readers)

    def _without_longer(self, masses: Masses) -> Masses:
        """Every "cat and dog" begins with the word "cat", so its mass is taken out of the nearest such spelling."""
        found = {self._goal.spellings[index].tokens: index for index in np.flatnonzero(masses)}
        own = masses.copy()
        for tokens, index in found.items():
            starts = (tokens[:end] for end in range(len(tokens) - 1, 0, -1) if self._model.word_ends[tokens[end]])
            if nearest := next((start for start in starts if start in found), None):
                own[found[nearest]] -= masses[index]
        return np.maximum(own, 0)

    def _confirm(self, sentence: list[int], mentions: Masses) -> Steps[Masses]:
        """For each choice, the probability that the sentence means it."""
        named, question = self._by_choice(mentions), self._goal.follow_up
        if self._goal.other is not None:
            named[self._goal.other] = 0
        likeliest = np.argsort(-named, kind="stable")[:_MOST_QUESTIONS]
        asked = [choice for choice in likeliest if named[choice] > _NEGLIGIBLE * named.max()]
        probes = []
        for choice in asked:
            words = [
                index for index in np.flatnonzero(self._choice_of == choice) if self._goal.spellings[index].begins_word
            ]
            word = self._goal.spellings[max(words, key=mentions.__getitem__)]
            tokens = [*sentence, *question.before, *word.tokens, *question.after]
            probes.append(_Probe(tokens, [itemgetter([question.yes, question.no])]))
        meant = np.zeros_like(named)
        if probes:
            yield probes
            meant[asked] = _weigh(named[asked], *np.array([probe.readings[0] for probe in probes], float).T)
        return meant

    def _by_choice(self, masses: Masses) -> Masses:
        return np.bincount(self._choice_of, masses, self._goal.choices).astype(float)


def _weigh(named: Masses, yes: Masses, no: Masses) -> Masses:
    """Shares the sentence among the choices that fit it, and counts each share only as far as its choice fits."""
    fits = (yes + _TINY) / (yes + no + 2 * _TINY)
    shares: Masses = named * fits / (named @ fits)
    return shares * fits
