"""Tells a client's user of a pool's troubles."""

import logging

log = logging.getLogger(__name__)


class NoticeLog:
    def __init__(self) -> None:
        self._said: dict[str, object] = {}

    def say_once(self, *texts: str) -> None:
        for text in texts:
            if self._said.setdefault(text, mine := object()) is mine:  # atomic, so once across threads too
                log.warning("%s", text)
