"""What a pool tells its user: the causes of misses with their remedies, and notices of its troubles."""

import logging
from collections import Counter
from collections.abc import Sequence

from rich.filesize import decimal

from ..engine.misses import CUSTOM_DETAIL, Miss
from .routed_task import TILE_WORK

log = logging.getLogger(__name__)

_OPENINGS = {  # Each cause has one sentence at most, which is known by these words.
    "lost": "Tiles were encoded again because the cache had lost them",
    "other_settings": "Tiles were encoded again because they were cached with",
    "cache_down": "Tiles were encoded while Redis was down",
    "text_before_picture": "Pictures were prefilled again because different text came before them",
}
_ROOM = {"maxmemory": "Redis's maxmemory"}


class NoticeLog:
    def __init__(self) -> None:
        self._said: dict[str, object] = {}

    def say_once(self, *texts: str) -> None:
        for text in texts:
            if self._said.setdefault(text, mine := object()) is mine:  # atomic, so once across threads too
                log.warning("%s", text)


def advice(counts: Counter[str]) -> list[str]:
    """A sentence for each cause of misses, the dearest cause first."""
    causes = {name.removeprefix("causes."): count for name, count in counts.items() if name.startswith("causes.")}
    misses = [Miss.parse(text) for text, _ in Counter(causes).most_common()]
    endings = {
        "cache_down": ": start it, or check the way to it.",
        "text_before_picture": ": put the picture first, and the question after it.",
    }
    if rooms := [miss.room for miss in misses if miss.room]:
        endings["lost"] = _room_ending(*max(rooms))
    if differences := next((miss.differences for miss in misses if miss.differences), None):
        endings["other_settings"] = _settings_ending(differences)
    work = Counter({cause: counts[f"misses.{cause}"] * TILE_WORK for cause in _OPENINGS})
    work += Counter(text_before_picture=counts["prompt_tokens.text_before_picture"])
    return [_OPENINGS[cause] + endings[cause] for cause, _ in work.most_common() if cause in endings]


def without_detail_advice(sentences: Sequence[str]) -> list[str]:
    """The advice for a job that tries several details on purpose."""
    return [sentence for sentence in sentences if not sentence.startswith(f"{_OPENINGS['other_settings']} detail ")]


def _room_ending(size_bytes: int, setting: str) -> str:
    if setting == "redis_lifetime_s":
        return ": raise redis_lifetime_s, or Kvrocks's max-db-size if it is full, unless they were deleted or damaged."
    more = f"{_ROOM.get(setting, setting)} by {decimal(size_bytes)}"
    return f": raise {more}, which would have kept them unless they were deleted or damaged."


def _settings_ending(differences: Sequence[tuple[str, str, str]]) -> str:
    then = " and ".join(f"{name} '{old}'" for name, old, _ in differences)
    now = " and ".join(f"{name} '{new}'" for name, _, new in differences)
    is_custom = any(name == "detail" and CUSTOM_DETAIL in values for name, *values in differences)
    note = " A custom detail comes from a request's mm_processor_kwargs, fps or max_frames." * is_custom
    return f" {then}, and are now wanted with {now}: keep to one or the other to reuse them.{note}"
