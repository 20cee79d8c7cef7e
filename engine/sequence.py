"""A run of tokens over KV blocks."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Sequence:
    token_ids: list[int]
    first_output: int  # the first position whose output anybody needs
    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # the one counter of progress: tokens whose KV exists

    @property
    def caught_up(self) -> bool:
        return self.computed == len(self.token_ids)
