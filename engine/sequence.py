"""A run of tokens over KV blocks."""

from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .states import State


@dataclass(eq=False)
class Sequence:
    """A prompt and one way to go on from it. All sequences of a task share the prompt's list and its KV."""

    prompt: list[int]
    continuation: list[int]
    first_output: int  # the first position whose output is needed and has not been read yet
    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # the one counter of progress: tokens whose KV exists
    drafted: int = 0  # how many of its last tokens are only guesses
    states: dict[int, "State"] = field(default_factory=dict)  # the recurrent ones that it can go on from, by position

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.continuation)

    @property
    def caught_up(self) -> bool:
        return self.computed == self.length

    def branch(self, continuation: list[int], outputs: int) -> "Sequence":
        """Another sequence on the same prompt, which needs the outputs of its last `outputs` tokens."""
        return Sequence(self.prompt, continuation, len(self.prompt) + len(continuation) - outputs)

    def shared_length(self, other: "Sequence") -> int:
        pairs = zip(self.continuation, other.continuation, strict=False)
        return len(self.prompt) + sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

    def states_up_to(self, position: int) -> dict[int, "State"]:
        return {place: state for place, state in self.states.items() if place <= position}

    def token_ids(self, start: int, end: int) -> list[int]:
        offset = len(self.prompt)
        return self.prompt[start:end] + self.continuation[max(0, start - offset) : max(0, end - offset)]
