"""What each goal makes of the model's outputs.

A sampler that wants more gives its sequence more tokens. A request is done once all its sequences have caught up.
A lane is one of those sequences: it shares the prompt's KV with the others, and can rewind to the prompt's end.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

import numpy as np

from ..models.registry import Model
from .attention import Floats
from .completion import GrowingCompletion
from .grammars import Grammars, Matcher
from .logits import log_softmax
from .sequence import Sequence
from .tasks import Embedded, Generate, Generated, Output, Score, Scored, Task

Fork = Callable[[Sequence], Sequence | None]  # a copy that shares the KV so far, if there is room for one

_MAX_LANES = 32  # choices of one request that are scored side by side


class Sampler(Protocol):
    needs_logits: bool

    @property
    def is_ready(self) -> bool: ...

    def consume(self, sequence: Sequence, rows: Floats, fork: Fork) -> None:
        """`rows` are the logits, or else hidden states, of the positions just before `sequence.computed`."""

    def output(self) -> Output: ...


def sampler_for(task: Task, model: Model, grammars: Grammars) -> Sampler:
    if isinstance(goal := task.goal, Generate):
        return TokenSampler(goal, model, grammars.compile(goal.grammar.source) if goal.grammar else None)
    return ChoiceScorer(goal) if isinstance(goal, Score) else Pooler()


class TokenSampler:
    """The prompt's last row begins all `n` answers, and each goes on in a lane. Without room, they take turns."""

    needs_logits = True

    def __init__(self, goal: Generate, model: Model, grammar: Future[Matcher] | None) -> None:
        self._goal, self._model, self._grammar = goal, model, grammar
        self._completions: list[GrowingCompletion] = []
        self._without_lane: deque[GrowingCompletion] = deque()
        self._completion_of: dict[Sequence, GrowingCompletion] = {}
        self._prompt_length = 0

    @property
    def is_ready(self) -> bool:
        return not self._grammar or self._grammar.done()

    def consume(self, sequence: Sequence, rows: Floats, fork: Fork) -> None:
        if completion := self._completion_of.get(sequence):
            completion.read(rows)
        else:
            self._begin(sequence, rows)
            while len(self._without_lane) > 1 and (lane := fork(sequence)):
                self._take_next(lane)
        if completion and not completion.done:
            self._feed(sequence)
        elif self._without_lane:
            self._take_next(sequence)

    def output(self) -> Generated:
        return Generated(tuple(completion.result() for completion in self._completions))

    def settled_texts(self) -> tuple[str, ...]:
        return tuple(completion.settled_text() for completion in self._completions)

    def _begin(self, trunk: Sequence, rows: Floats) -> None:
        self._prompt_length, prompt = trunk.computed, set(trunk.token_ids)
        for index in range(self._goal.n):
            matcher = self._grammar.result().copy() if self._grammar else None
            self._completions.append(GrowingCompletion(self._goal, index, self._model, prompt, matcher))
            self._completions[-1].read(rows)
        self._without_lane += (completion for completion in self._completions if not completion.done)

    def _take_next(self, lane: Sequence) -> None:
        self._completion_of[lane], lane.computed = self._without_lane.popleft(), self._prompt_length
        self._feed(lane)

    def _feed(self, lane: Sequence) -> None:
        lane.token_ids[self._prompt_length :] = self._completion_of[lane].to_feed
        lane.first_output = self._prompt_length if self._goal.logprobs else len(lane.token_ids) - 1


class ChoiceScorer:
    """The prompt's last row scores every first token. Then lanes rewind to the prompt's end for choice after choice."""

    needs_logits = is_ready = True

    def __init__(self, goal: Score) -> None:
        self._choices = goal.choices
        self._totals = np.zeros(len(goal.choices))
        self._unscored = deque(index for index, tokens in enumerate(goal.choices) if len(tokens) > 1)
        self._choice_of: dict[Sequence, int] = {}
        self._prompt_length = 0

    def consume(self, sequence: Sequence, rows: Floats, fork: Fork) -> None:
        logprobs = log_softmax(rows)
        if sequence in self._choice_of:
            index = self._choice_of[sequence]
            end = sequence.computed - self._prompt_length + 1
            self._totals[index] += logprobs[np.arange(len(rows)), self._choices[index][end - len(rows) : end]].sum()
        else:
            self._prompt_length = sequence.computed
            self._totals += logprobs[-1, [tokens[0] for tokens in self._choices]]
            while len(self._unscored) > 1 and len(self._choice_of) < _MAX_LANES and (lane := fork(sequence)):
                self._take_next(lane)
        if sequence.caught_up and self._unscored:
            self._take_next(sequence)

    def output(self) -> Scored:
        return Scored(tuple(map(float, self._totals)))

    def _take_next(self, lane: Sequence) -> None:
        index = self._choice_of[lane] = self._unscored.popleft()
        lane.token_ids[self._prompt_length :] = self._choices[index][:-1]
        lane.computed = lane.first_output = self._prompt_length


class Pooler:
    needs_logits, is_ready = False, True

    def consume(self, sequence: Sequence, rows: Floats, fork: Fork) -> None:
        self._vector = rows[-1] / np.linalg.norm(rows[-1])

    def output(self) -> Embedded:
        return Embedded(self._vector)
