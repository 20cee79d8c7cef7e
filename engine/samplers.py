"""What each goal makes of the model's outputs.

A sampler that wants more gives its sequence more tokens. A request is done once all its sequences have caught up.
"""

from collections import deque
from collections.abc import Callable
from typing import Literal, Protocol

import numpy as np

from ..models.registry import Model
from .attention import Floats
from .sequence import Sequence
from .tasks import Embedded, Generate, Generated, Goal, Output, Sampled, Score, Scored

Fork = Callable[[Sequence], Sequence | None]  # a copy that shares the KV so far, if there is room for one

_MAX_LANES = 32  # choices of one request that are scored side by side


class Sampler(Protocol):
    needs_logits: bool

    def consume(self, sequence: Sequence, rows: Floats, fork: Fork) -> None:
        """`rows` are the logits, or else hidden states, of the positions just before `sequence.computed`."""

    def output(self) -> Output: ...


def sampler_for(goal: Goal, model: Model) -> Sampler:
    if isinstance(goal, Generate):
        return TokenSampler(goal, model)
    return ChoiceScorer(goal) if isinstance(goal, Score) else Pooler()


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


class TokenSampler:
    needs_logits = True

    def __init__(self, goal: Generate, model: Model) -> None:
        self._goal, self._model = goal, model
        self._random = np.random.default_rng(None if goal.seed is None else goal.seed % 2**64)
        self._tokens: list[Sampled] = []
        self._finish_reason: Literal["stop", "length"] = "length"

    def consume(self, sequence: Sequence, rows: Floats, fork: Fork) -> None:
        if not self._goal.max_tokens:
            return
        logprobs = log_softmax(rows[-1])
        token_id = self._pick(logprobs)
        self._tokens.append(Sampled(token_id, float(logprobs[token_id]), self._likeliest(logprobs)))
        if token_id in self._model.end_tokens or (self._goal.stop and self._text()[1]):
            self._finish_reason = "stop"
        elif len(self._tokens) < self._goal.max_tokens:
            sequence.token_ids.append(token_id)

    def output(self) -> Generated:
        return Generated(self._text()[0], tuple(self._tokens), self._finish_reason)

    def settled_text(self) -> str:
        """Without an end that may yet become a stop string, or another character."""
        text = self._text()[0].rstrip("\ufffd")
        return text[: max(0, len(text) + 1 - max(map(len, self._goal.stop), default=1))]

    def _text(self) -> tuple[str, bool]:
        """Up to the first stop string, and whether there is one."""
        text = self._model.tokenizer.decode([token.token_id for token in self._tokens])
        cuts = [text.index(stop) for stop in self._goal.stop if stop in text]
        return text[: min(cuts, default=None)], bool(cuts)

    def _pick(self, logprobs: Floats) -> int:
        if self._goal.temperature < 1e-5:
            return int(logprobs.argmax())
        scores = logprobs.astype(np.float64) / self._goal.temperature
        if self._goal.top_p < 1:
            order = np.argsort(-scores)
            mass = np.cumsum(np.exp(scores[order] - scores.max()))
            scores[order[np.searchsorted(mass, self._goal.top_p * mass[-1]) + 1 :]] = -np.inf
        # Gumbel noise ties the draw to each token, so rounding elsewhere in the vocabulary cannot shift it.
        return int((scores + self._random.gumbel(size=len(scores))).argmax())

    def _likeliest(self, logprobs: Floats) -> tuple[tuple[int, float], ...]:
        if not (count := self._goal.top_logprobs):
            return ()
        best = np.argpartition(-logprobs, count)[:count]
        return tuple((int(token_id), float(logprobs[token_id])) for token_id in best[np.argsort(-logprobs[best])])


class ChoiceScorer:
    """The prompt's last row scores every first token. Then lanes rewind to the prompt's end for choice after choice."""

    needs_logits = True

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
    needs_logits = False

    def consume(self, sequence: Sequence, rows: Floats, fork: Fork) -> None:
        self._vector = rows[-1] / np.linalg.norm(rows[-1])

    def output(self) -> Embedded:
        return Embedded(self._vector)
