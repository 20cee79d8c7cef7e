"""Keeps an engine stepping on one thread, and passes it orders from any other."""

import queue
import time
from collections.abc import Callable

from .embedder import Embedder
from .engine import Engine
from .tasks import Event


class EngineLoop:
    def __init__(self, engine: Engine | Embedder, on_events: Callable[[list[Event]], object]) -> None:
        self.engine, self._on_events = engine, on_events
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._step_began_s: float | None = None
        self._stopped = False

    @property
    def stuck_for_s(self) -> float:
        """How long the present step, or the decoding of a file, has lasted."""
        now_s, begun = time.monotonic(), [self._step_began_s, *(it.decoding_began_s for it in self.engine.supplies)]
        return now_s - min(filter(None, begun), default=now_s)

    def order(self, *orders: Callable[[], None]) -> None:
        """They run on the engine's thread, before its next step."""
        for order in orders:
            self._orders.put(order)
        self.engine.wake.set()

    def run(self) -> None:
        """Until `stop`. After an exception, the engine's state is unknown and it must not be used again."""
        while not self._stopped:
            if not self.step():
                self.engine.rest()

    def step(self) -> bool:
        """Returns whether the engine did anything."""
        while not self._orders.empty():
            self._orders.get()()
        self._step_began_s = time.monotonic()
        busy = self.engine.step()
        self._step_began_s = None
        if events := self.engine.take_events():
            self._on_events(events)
        return busy

    def stop(self) -> None:
        self._stopped = True
        self.engine.wake.set()
