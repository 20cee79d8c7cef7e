"""How many workers a pool wants. Pure: it is told the time."""

from ...configs.settings import Settings


class Scaler:
    """`wanted` is None for as many as suit the nodes. With `max_workers` it follows the queue."""

    def __init__(self, settings: Settings) -> None:
        self._least, self._most, self._idle_s = settings.min_workers, settings.max_workers, settings.scale_down_after_s
        self.wanted = settings.workers or (self._least if self._most else None)
        self._busy_at_s = 0.0

    @property
    def follows_queue(self) -> bool:
        return self._most is not None

    def set(self, workers: int) -> None:
        """While following the queue, this is the new minimum."""
        self.wanted = self._least = workers
        self._most = self._most and max(self._most, workers)

    def observe(self, queued: int, running: int, is_starting: bool, now_s: float) -> None:
        if self._most is None or self.wanted is None:
            return
        if queued or running >= self.wanted or is_starting:
            self._busy_at_s = now_s
        if queued and not is_starting:
            self.wanted = min(self._most, self.wanted + min(self.wanted, queued))
        elif now_s - self._busy_at_s > self._idle_s:
            self.wanted = max(self._least, running)
