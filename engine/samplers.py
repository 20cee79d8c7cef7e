"""What each goal makes of the model's outputs.

A sampler that wants more gives its sequence more tokens, or branches off others from the prompt's end. A task is
done once all its sequences have caught up.
"""

from collections import defaultdict
from concurrent.futures import Future
from dataclasses import replace
from typing import Protocol

import numpy as np

from ..models.registry import Model
from .attention import Floats
from .classifier import Classifier
from .completion import GrowingCompletion
from .drafts import Drafter
from .grammars import Grammars, Matcher
from .logits import log_softmax
from .sequence import Sequence
from .tasks import Classify, Embedded, Generate, Generated, Output, Score, Scored, Task


class Sampler(Protocol):
    needs_logits: bool

    @property
    def is_ready(self) -> bool: ...

    def consume(self, sequence: Sequence, rows: Floats) -> list[Sequence]:
        """Returns new branches. `rows` are the logits, or else hidden states, just before `sequence.computed`."""

    def output(self) -> Output: ...


def sampler_for(task: Task, model: Model, grammars: Grammars, kv_tokens: int) -> Sampler:
    if isinstance(goal := task.goal, Generate):
        if goal.grammar or (prediction := task.prompt.prediction) is None:  # A grammar feeds tokens ahead by itself.
            return TokenSampler(goal, model, grammars.compile(goal.grammar.source) if goal.grammar else None)
        return DraftingSampler(goal, model, prediction, kv_tokens)
    if isinstance(goal, Classify):
        return Classifier(goal, model)
    return ChoiceScorer(goal) if isinstance(goal, Score) else Pooler()


class TokenSampler:
    """The prompt's last row begins all `n` answers, and each goes on in a sequence of its own."""

    needs_logits = True

    def __init__(self, goal: Generate, model: Model, grammar: Future[Matcher] | None) -> None:
        self._goal, self._model, self._grammar = goal, model, grammar
        self._completions: dict[Sequence, GrowingCompletion] = {}

    @property
    def is_ready(self) -> bool:
        return not self._grammar or self._grammar.done()

    def consume(self, sequence: Sequence, rows: Floats) -> list[Sequence]:
        branches = [] if self._completions else self._begin(sequence)
        for each in branches or [sequence]:
            (completion := self._completions[each]).read(rows)
            if not completion.done:
                each.continuation = completion.to_feed.copy()
                if not self._goal.logprobs:
                    each.first_output = each.length - 1
        return [branch for branch in branches if branch.continuation]

    def output(self) -> Generated:
        return Generated(tuple(completion.result() for completion in self._completions.values()))

    def settled_texts(self) -> tuple[str, ...]:
        return tuple(completion.settled_text() for completion in self._completions.values())

    def _begin(self, trunk: Sequence) -> list[Sequence]:
        prompt = set(trunk.prompt)
        for index in range(self._goal.n):
            matcher = self._grammar.result().copy() if self._grammar else None
            self._completions[trunk.branch([], 0)] = GrowingCompletion(self._goal, index, self._model, prompt, matcher)
        return list(self._completions)


class DraftingSampler(TokenSampler):
    """Feeds a draft behind each answer's last token, and keeps the KV of as much of it as the answer then says."""

    def __init__(self, goal: Generate, model: Model, prediction: str, kv_tokens: int) -> None:
        super().__init__(goal, model, None)
        self._kv_tokens = kv_tokens
        self._drafters = defaultdict[Sequence, Drafter](
            lambda: Drafter(prediction, model.tokenizer, model.writes_doctags)
        )

    def consume(self, sequence: Sequence, rows: Floats) -> list[Sequence]:
        if not self._completions:
            branches = super().consume(sequence, rows)
            for branch in branches:
                self._drafters[branch].record(branch.continuation, 0, 0)
                self._draft(branch)
            return branches
        completion, drafter = self._completions[sequence], self._drafters[sequence]
        known = len(completion.to_feed)
        draft = sequence.continuation[known : known + len(rows) - 1]  # A chunk may end before the draft does.
        for accepted in range(len(rows)):
            completion.read(rows[accepted : accepted + 1])
            if completion.done or completion.to_feed[-1:] != draft[accepted : accepted + 1]:
                break
        drafter.record(completion.to_feed[known:], accepted, len(draft) - accepted)
        # The KV of the rejected tokens stays in the blocks, until the next step writes over it.
        sequence.continuation, sequence.drafted = completion.to_feed.copy(), 0
        sequence.computed = sequence.first_output = len(sequence.prompt) + known + accepted
        if not completion.done:
            self._draft(sequence)
        return []

    def output(self) -> Generated:
        drafters = (self._drafters[sequence] for sequence in self._completions)
        pairs = zip(super().output().completions, drafters, strict=True)
        return Generated(tuple(replace(c, accepted_drafts=d.accepted, rejected_drafts=d.rejected) for c, d in pairs))

    def _draft(self, sequence: Sequence) -> None:
        """It stays within what the answer could reach without drafts, whose last token is never fed."""
        room = min(self._goal.max_tokens - 1 - len(sequence.continuation), self._kv_tokens - sequence.length)
        sequence.continuation += (draft := self._drafters[sequence].draft()[: max(0, room)])
        sequence.drafted = len(draft)


class ChoiceScorer:
    """The prompt's last row scores every first token, and a branch for each longer choice scores the rest."""

    needs_logits = is_ready = True

    def __init__(self, goal: Score) -> None:
        self._choices = goal.choices
        self._totals = np.zeros(len(goal.choices))
        self._choice_of: dict[Sequence, int] = {}

    def consume(self, sequence: Sequence, rows: Floats) -> list[Sequence]:
        logprobs = log_softmax(rows)
        if (index := self._choice_of.get(sequence)) is not None:
            end = sequence.computed - len(sequence.prompt) + 1
            tokens = self._choices[index][end - len(rows) : end]
            self._totals[index] += logprobs[np.arange(len(rows)), tokens].sum(dtype=float)
            return []
        self._totals += logprobs[-1, [tokens[0] for tokens in self._choices]]
        for index, (*fed, _) in enumerate(self._choices):
            if fed:
                self._choice_of[sequence.branch(fed, len(fed))] = index
        return list(self._choice_of)

    def output(self) -> Scored:
        return Scored(tuple(map(float, self._totals)))


class Pooler:
    needs_logits, is_ready = False, True

    def consume(self, sequence: Sequence, rows: Floats) -> list[Sequence]:
        self._vector = rows[-1] / np.linalg.norm(rows[-1])
        return []

    def output(self) -> Embedded:
        return Embedded(self._vector)
