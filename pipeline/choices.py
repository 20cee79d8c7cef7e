"""Puts choices that are meant, and not spelled, into tokens: their spellings, and the question that confirms one."""

from collections import defaultdict
from functools import lru_cache

from ..engine.tasks import Spelling
from ..models.tokenizer import Tokenizer

FOLLOW_UP = "Is it{}?"  # A spelling brings its own space.
_OTHER_NAMES = ("other", "none")  # If a question has both, the first stands for the rest.


def other_among(choices: list[str], named: str | None) -> int | None:
    """The place of the choice that stands for all that the rest do not cover."""
    if named is not None:
        return choices.index(named)
    folded = [choice.strip().casefold() for choice in choices]
    return next((folded.index(name) for name in _OTHER_NAMES if name in folded), None)


@lru_cache(maxsize=64)
def spellings_of(choices: tuple[str, ...], tokenizer: Tokenizer) -> tuple[Spelling, ...]:
    """Each choice in every usual case, with and without a space before it.

    A spelling that would fit two choices ("US" and "us") counts only for the one that is written so.
    """
    owners = defaultdict[str, set[int]](set)
    for index, choice in enumerate(choices):
        for text in (choice.lower(), choice.upper(), choice.capitalize(), choice.title()):
            owners[text].add(index)
    owners.update((choice, {index}) for index, choice in enumerate(choices))
    spellings = {
        tuple(tokenizer.encode_text(space + text)): (min(indices), bool(space))
        for text, indices in sorted(owners.items())
        for space in ("", " ")
        if len(indices) == 1
    }
    return tuple(Spelling(choice, tokens, begins_word) for tokens, (choice, begins_word) in spellings.items())
