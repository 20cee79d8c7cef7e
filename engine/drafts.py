"""Guesses an answer's next tokens from a prediction of its text, so that one step can check several.

A draft only chooses which rows a step computes. Every token is still picked from the model's own logits.
"""

import re

from ..models.tokenizer import Tokenizer
from .scheduler import MAX_DECODE_TOKENS

# With the token before it, a draft fills whole groups of the four rows that the kernels compute together.
_LONG_DRAFT_TOKENS, _SHORT_DRAFT_TOKENS = MAX_DECODE_TOKENS - 1, 3
_MAX_PAUSE_STEPS = 32
_FREE_MISSES = 4  # in a row, before the first pause
_MATCH_BYTES = (32, 16, 8, 4, 2)  # how much of the answer's end is looked for, in turn
_SURE_MATCH_BYTES = 8
_TAIL_BYTES = 128  # enough for the longest tag with its coordinates
_DRAFT_BYTES = 12 * _LONG_DRAFT_TOKENS

# In DocTags an element begins with four coordinates, as in <text><loc_1><loc_2><loc_3><loc_4>, and a cell with none.
_TAG = re.compile(rb"</?\w+>")
_CELL = re.compile(rb"<(?:[felux]cel|[cr]hed|nl)>\Z")
_BOX = re.compile(rb"<(?!loc_)\w+>((?:<loc_\d+>)*)(<|<loc|<loc_\d*)?\Z")
_BETWEEN_ELEMENTS = re.compile(rb"</\w+>(\n?)\Z")
_COORDINATE = b"<loc_"


class Drafter:
    """It follows one answer through the prediction, and pauses ever longer while its drafts are rejected."""

    def __init__(self, prediction: str, tokenizer: Tokenizer, doctags: bool) -> None:
        self._prediction, self._tokenizer, self._doctags = prediction.encode(errors="replace"), tokenizer, doctags
        self.accepted = self.rejected = 0  # in tokens
        self._tail = b""  # of the answer
        self._cursor = 0  # where in the prediction the answer has come to
        self._is_markup = False  # The last draft was of tags, whose fate says nothing of the prediction.
        self._was_whole = False  # The last draft of text was accepted whole.
        self._misses = self._pause_steps = 0

    def record(self, token_ids: list[int], accepted: int, rejected: int) -> None:
        """Takes the tokens that a step added to the answer, and what became of the draft that it checked."""
        self.accepted += accepted
        self.rejected += rejected
        if (accepted or rejected) and not self._is_markup:
            self._was_whole, self._misses = not rejected, 0 if accepted else self._misses + 1
            self._pause_steps = min(_MAX_PAUSE_STEPS, (1 << self._misses) >> (_FREE_MISSES + 1))
        for spelling in map(self._tokenizer.token_bytes, token_ids):
            if self._doctags and _TAG.fullmatch(spelling):
                self._find(self._text())  # The next element most likely goes on from where this one ends.
            self._tail = self._tail[-_TAIL_BYTES:] + spelling

    def draft(self) -> list[int]:
        markup = self._markup() if self._doctags else None
        self._is_markup = markup is not None
        if markup is not None:
            return markup
        if self._pause_steps:
            self._pause_steps -= 1
            return []
        if not (text := self._text()):
            return self._upcoming(_SHORT_DRAFT_TOKENS, begins_element=True)
        if not (matched := self._find(text)):
            return []
        is_sure = matched >= _SURE_MATCH_BYTES or self._was_whole
        return self._upcoming(_LONG_DRAFT_TOKENS if is_sure else _SHORT_DRAFT_TOKENS)

    def _markup(self) -> list[int] | None:
        """The tokens up to the next coordinate, which nothing predicts. None where text comes next."""
        box = None if _CELL.search(self._tail) else _BOX.search(self._tail)
        coordinates = box[1].count(_COORDINATE) if box else 0
        if between := _BETWEEN_ELEMENTS.search(self._tail):
            expected = b"\n<text>".removeprefix(between[1]) + _COORDINATE
        elif not box or coordinates >= 4:
            return None
        elif _COORDINATE.startswith(begun := box[2] or b""):
            expected = _COORDINATE.removeprefix(begun)
        elif coordinates < 3:
            expected = b">" + _COORDINATE
        else:
            return self._encode(b">") + self._upcoming(_SHORT_DRAFT_TOKENS - 1, begins_element=True)
        return self._encode(expected)[:_SHORT_DRAFT_TOKENS]

    def _text(self) -> bytes:
        """The answer's end, as far back as a text layer could hold it."""
        return _TAG.split(self._tail)[-1] if self._doctags else self._tail

    def _find(self, text: bytes) -> int:
        """Moves the cursor behind the longest end of `text` that is predicted, and returns that end's length.

        Among equal matches the reading order decides: the first that ends at the cursor or after it.
        """
        for end in dict.fromkeys(text[-length:] for length in _MATCH_BYTES if text):
            for start in (max(0, self._cursor - len(end)), 0):
                if (found := self._prediction.find(end, start)) >= 0:
                    self._cursor = found + len(end)
                    return len(end)
        return 0

    def _upcoming(self, count: int, begins_element: bool = False) -> list[int]:
        text = self._prediction[self._cursor : self._cursor + _DRAFT_BYTES]
        return self._encode(text.lstrip() if begins_element else text)[:count]

    def _encode(self, text: bytes) -> list[int]:
        token_ids, special_ids = list[int](), self._tokenizer.special_ids
        for piece in self._tokenizer.special_pattern.split(text.decode(errors="ignore")):
            token_ids += [special_ids[piece]] if piece in special_ids else self._tokenizer.encode_text(piece)
        return token_ids
