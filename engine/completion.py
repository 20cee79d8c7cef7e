"""One generated answer, as it grows."""

from dataclasses import replace

import numpy as np

from ..models.registry import Model
from .attention import Floats
from .grammars import Matcher
from .logits import log_softmax, penalised, pick
from .repetition import RepetitionDetector
from .tasks import Completion, FinishReason, Generate, Repetition, Sampled

# An answer without a limit is stopped only after it has repeated itself for so long that it will hardly get out.
_OPEN_ENDED_LOOPS = Repetition(max_pattern_size=512, min_pattern_size=1, min_count=4)
_OPEN_ENDED_LOOP_TOKENS = 256


class GrowingCompletion:
    """Its tokens can be ahead of the model, since those that a grammar forces are known without asking it."""

    def __init__(self, goal: Generate, index: int, model: Model, prompt: set[int], matcher: Matcher | None) -> None:
        self._goal, self._tokenizer, self._prompt, self._matcher = goal, model.tokenizer, prompt, matcher
        self._is_thinking, self._answer_start = goal.thinking_end is not None, 0  # in tokens
        self._end_tokens = {*goal.stop_token_ids, *(() if goal.ignore_eos else model.end_tokens)}
        self._unwritten_ends = self._end_tokens & model.end_tokens if goal.include_stop else self._end_tokens
        seed = None if goal.seed is None else goal.seed % 2**64
        self._random = np.random.default_rng([seed, index] if index and seed is not None else seed)
        self._lead = goal.grammar.lead if goal.grammar else ""
        self._tokens: list[int] = []
        self._scored: list[Sampled] = []
        self._characters_before_stops = 0  # those of the first `min_tokens`
        is_open = goal.open_ended and not goal.ignore_eos
        loops = replace(_OPEN_ENDED_LOOPS, doctags=model.writes_doctags) if is_open else None
        self._detector = RepetitionDetector(rule) if (rule := goal.repetition or loops) else None
        self._first_repeated_token: int | None = None
        self._finish_reason: FinishReason | None = None if goal.max_tokens else "length"

    @property
    def done(self) -> bool:
        return bool(self._finish_reason) and not self._has_unscored

    @property
    def to_feed(self) -> list[int]:
        """The tokens that the model has to see. Nothing follows an answer's last one."""
        return self._tokens[:-1] if self._finish_reason else self._tokens

    def read(self, rows: Floats) -> None:
        """Takes the logits after each token fed since the last call. Without `logprobs`, only the last are given."""
        for logits in rows:
            if not self._has_unscored and not self._finish_reason:
                self._extend(logits)
            if self._has_unscored:
                self._score(logits)

    def result(self) -> Completion:
        assert self._finish_reason
        repeats_from = None
        if self._finish_reason == "repetition":
            repeats_from = len(self._answer_up_to(self._first_repeated_token).rstrip("\ufffd"))
        result = Completion(self._text()[0], len(self._tokens), tuple(self._scored), self._finish_reason, repeats_from)
        if self._goal.thinking_end is None:
            return result
        thoughts = self._tokens if self._is_thinking else self._tokens[: self._answer_start - 1]
        return replace(result, reasoning=self._tokenizer.decode(thoughts).strip(), reasoning_tokens=len(thoughts))

    def settled_text(self) -> str:
        """The text so far, without an end that may yet become a stop string, or another character."""
        text = self._text()[0].rstrip("\ufffd")
        return text[: max(0, len(text) + 1 - max(map(len, self._goal.stop), default=1))]

    @property
    def _has_unscored(self) -> bool:
        return self._goal.logprobs and len(self._scored) < len(self._tokens)

    def _extend(self, logits: Floats) -> None:
        if self._tokens or not self._take_forced():
            self._take([self._pick(logits)])
            self._take_forced()

    def _take_forced(self) -> bool:
        if forced := self._matcher.forced() if self._matcher and not (self._finish_reason or self._is_thinking) else []:
            self._take(forced[: self._goal.max_tokens - len(self._tokens)])
        return bool(forced)

    def _pick(self, logits: Floats) -> int:
        scores = penalised(logits, self._goal.sampling, self._prompt, self._tokens)
        if len(self._tokens) < self._goal.min_tokens or self._is_thinking:
            scores[list(self._end_tokens)] = -np.inf
        if self._matcher and not self._is_thinking:
            scores = np.where(self._matcher.allowed(), scores, np.float32(-np.inf))
        return pick(scores, self._goal.sampling, self._random)

    def _take(self, token_ids: list[int]) -> None:
        self._tokens += token_ids
        has_ended = token_ids[-1] in self._end_tokens
        if self._is_thinking:
            self._is_thinking, self._answer_start = token_ids[-1] != self._goal.thinking_end, len(self._tokens)
        elif self._matcher and not has_ended:
            self._matcher.advance(token_ids)
            has_ended = self._matcher.is_complete
        if self._goal.stop and len(self._tokens) <= self._goal.min_tokens:
            self._characters_before_stops = len(self._whole_text())
        for token_id in token_ids if self._detector else ():
            self._note_loop(token_id)
        if has_ended or (self._goal.stop and self._text()[1]):
            self._finish_reason = "stop"
        elif self._first_repeated_token and len(self._tokens) >= self._goal.min_tokens:
            self._finish_reason = "repetition"
        elif len(self._tokens) == self._goal.max_tokens:
            self._finish_reason = "length"

    def _note_loop(self, token_id: int) -> None:
        assert self._detector
        first = self._detector.add(self._tokenizer.token_bytes(token_id))
        is_long = first and (self._goal.repetition or len(self._tokens) - first >= _OPEN_ENDED_LOOP_TOKENS)
        self._first_repeated_token = first if is_long else None

    def _score(self, logits: Floats) -> None:
        """Notes the next token's logprobs, by the model's own logits, before any option or grammar."""
        logprobs, token_id, count = log_softmax(logits), self._tokens[len(self._scored)], self._goal.top_logprobs
        best = np.argpartition(-logprobs, count)[:count] if count else np.zeros(0, int)
        top = tuple((int(rival), float(logprobs[rival])) for rival in best[np.argsort(-logprobs[best])])
        self._scored.append(Sampled(token_id, float(logprobs[token_id]), top))

    def _whole_text(self) -> str:
        has_end_token = bool(self._tokens) and self._tokens[-1] in self._unwritten_ends
        return self._answer_up_to(-1 if has_end_token else None)

    def _answer_up_to(self, end: int | None) -> str:
        text = self._tokenizer.decode(self._tokens[self._answer_start : end], self._goal.skip_special_tokens)
        return text.removeprefix(self._lead) if self._goal.thinking_end is None else text.lstrip("\n")

    def _text(self) -> tuple[str, bool]:
        """The text up to the first stop string, and whether there is one."""
        text = self._whole_text()
        cuts = [
            start + len(stop) if self._goal.include_stop else start
            for stop in self._goal.stop
            if (start := text.find(stop, max(0, self._characters_before_stops + 1 - len(stop)))) >= 0
        ]
        return text[: min(cuts, default=None)], bool(cuts)
