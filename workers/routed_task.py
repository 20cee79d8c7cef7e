"""A task as the router weighs it. Work is counted in tokens of prefill."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from ..engine.tasks import Encode, Errand, Task

TILE_WORK = 880  # So many tokens cost as much to prefill as a tile does to encode.
DECODE_WORK = 4  # of one token, packed with others
_ERRAND_WORK = 2048  # An errand's is unknown. With this much, a worker has one at work and the next at hand.
_TEXT_PREFIX_TOKENS = 64  # prompts without pictures that agree this far are taken to share a prefix


@dataclass(eq=False)
class RoutedTask:
    original: Task  # as its client sent it
    media: Any
    client: str
    arrived_at_s: float = 0.0
    worker: str | None = None
    deaths: int = 0  # of workers that held it. After one it runs alone, so that the next can have no other cause.
    helpers: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.id, self.urgent = self.original.id, self.original.urgent
        self.queue_name: Hashable = self.client, self.urgent
        prompt = self.prompt = self.original.prompt
        length = len(prompt.token_ids)
        # What a worker could hold of it, and the work that each part would save.
        self.parts: dict[Hashable, int] = {
            (prompt.cache_salt, span.digest): span.layout.tiles * (TILE_WORK + span.layout.tile_tokens)
            for span in prompt.spans
        }
        self.own_work = length - prompt.tile_tokens
        if isinstance(self.original.goal, Encode):  # It leaves no KV, so a chat must not take its worker for a holder.
            self.parts = {(prompt.cache_salt, it.digest, "tiles"): it.layout.tiles * TILE_WORK for it in prompt.spans}
            self.own_work = length + sum(span.layout.tiles for span in prompt.spans)
        if isinstance(self.original.goal, Errand):
            self.parts, self.own_work = dict.fromkeys(self.original.goal.files, 1), _ERRAND_WORK
        if not prompt.spans and length > _TEXT_PREFIX_TOKENS:
            self.parts[prompt.cache_salt, hash(tuple(prompt.token_ids[:_TEXT_PREFIX_TOKENS]))] = _TEXT_PREFIX_TOKENS
        self.group: Hashable = tuple(self.parts) or self.id
