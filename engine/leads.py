"""Finds the pictures that were prefilled again only because other text led up to them. That text is their lead."""

from cachetools import LRUCache

from ..cache.schema.keys import Producer
from .items import PromptTiles, TileSlot
from .tasks import Prompt

_REMEMBERED = 8192  # of pictures, and of leads


def marks_of(producer: Producer, prompt: Prompt) -> list[tuple[str, str]]:
    items = [(span.digest, span.tile_starts[0]) for span in prompt.spans]
    return producer.lead_marks(prompt.cache_salt, prompt.token_ids, items)


class Leads:
    """It remembers its own engine's prompts. Of other engines', it knows the one that an item was encoded for."""

    def __init__(self, producer: Producer, shares_kv: bool) -> None:
        self._producer, self._shares_kv = producer, shares_kv
        self._pictures: LRUCache[str, bool] = LRUCache(_REMEMBERED)
        self._leads: LRUCache[str, bool] = LRUCache(_REMEMBERED)

    def unshared_tokens(self, tiles: PromptTiles, first_computed: int) -> int:
        """How many of the picture tokens that were just prefilled would have been hits after an earlier lead."""
        prompt, tokens = tiles.prompt, 0
        slot_ending_at = {slot.end: slot for slot in tiles.slots}
        for index, (pictures, lead) in enumerate(marks_of(self._producer, prompt)):
            span = prompt.spans[index]
            if index >= prompt.spans_before_text and self._had_other_lead(slot_ending_at[span.end], pictures, lead):
                tokens += max(0, span.end - max(span.tile_starts[0], first_computed))
            self._pictures[pictures] = self._leads[lead] = True
        return tokens

    def _had_other_lead(self, last: TileSlot, pictures: str, lead: str) -> bool:
        if last.source == "encoded" or lead in self._leads:
            return False
        # KV never reaches the disk, so a tile from there says nothing of KV that could have been shared.
        if self._shares_kv and last.source != "disk_hits" and last.marks.startswith(pictures):
            return last.marks != pictures + lead
        return pictures in self._pictures
