"""The tasks that a client has submitted and not yet got back, with their media."""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

from ..configs.errors import SetupError
from ..engine.tasks import Encode, Finished, OnText, Outcome, Task, TextDelta

# The limit on the media that is held at once. One task alone may pass it.
_BASE_MEDIA_BYTES = 512 << 20
_MEDIA_BYTES_A_WORKER = 16 << 20  # a photo at work, and the next few
_MAX_MEDIA_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
# The limit on the embeddings that are to come back, which pile up in the pool if it is faster than this client.
_BASE_RETURNED_TOKENS = 16384
_RETURNED_TOKENS_A_WORKER = 4096

Held = TypeVar("Held")  # an item's bytes, in the form that workers fetch them


@dataclass(frozen=True)
class Submitted(Generic[Held]):
    task: Task
    media: dict[str, Held]  # by item digest
    on_text: OnText | None
    future: Future[Outcome] = field(default_factory=Future)
    at_s: float = field(default_factory=time.monotonic)


class InFlight(Generic[Held]):
    """Safe across threads. Tasks that name the same item share one copy of it."""

    def __init__(self, hold: Callable[[bytes], Held], on_cancel: Callable[[str], object]) -> None:
        self._hold, self._on_cancel = hold, on_cancel
        self._changed = threading.Condition()
        self._tasks: dict[str, Submitted[Held]] = {}
        self._media: dict[str, tuple[Held, int]] = {}  # by digest, with its size
        self._media_users: Counter[str] = Counter()
        self._media_bytes, self._window_bytes = 0, _BASE_MEDIA_BYTES
        self._returned_tokens, self._window_tokens = 0, _BASE_RETURNED_TOKENS
        self.failure: SetupError | None = None

    def all(self) -> list[Submitted[Held]]:
        with self._changed:
            return list(self._tasks.values())

    def fit_to(self, workers: int) -> None:
        """A larger pool needs more media at once to keep busy."""
        wanted = _BASE_MEDIA_BYTES + workers * _MEDIA_BYTES_A_WORKER
        with self._changed:
            self._window_bytes = max(_BASE_MEDIA_BYTES, min(wanted, _MAX_MEDIA_BYTES))
            self._window_tokens = _BASE_RETURNED_TOKENS + workers * _RETURNED_TOKENS_A_WORKER
            self._changed.notify_all()

    def add(self, task: Task, media: Mapping[str, bytes], on_text: OnText | None) -> Submitted[Held]:
        """Blocks while too much media is held, or too many embeddings are awaited."""
        with self._changed:
            self._changed.wait_for(lambda: self.failure or (self._has_room_for(media) and self._may_await(task)))
            if self.failure:
                raise self.failure
            for digest, data in media.items():
                if digest not in self._media:
                    self._media[digest] = self._hold(data), len(data)
                    self._media_bytes += len(data)
                self._media_users[digest] += 1
            self._returned_tokens += _returned_tokens(task)
            held = {digest: self._media[digest][0] for digest in media}
            submitted = self._tasks[task.id] = Submitted(task, held, on_text)
        submitted.future.add_done_callback(partial(self._release, task.id))
        return submitted

    def deliver(self, event: TextDelta | Finished) -> None:
        if (submitted := self._tasks.get(event.task_id)) is None:  # cancelled
            return
        if isinstance(event, Finished):
            _settle(submitted.future, event.result)
        elif submitted.on_text:
            submitted.on_text(event.texts)

    def fail(self, error: SetupError) -> None:
        """Fails every task, and all that are added later."""
        with self._changed:
            self.failure = self.failure or error
            self._changed.notify_all()
        for submitted in self.all():
            _settle(submitted.future, error)

    def _has_room_for(self, media: Mapping[str, bytes]) -> bool:
        new_bytes = sum(len(data) for digest, data in media.items() if digest not in self._media)
        return not (new_bytes and self._media) or self._media_bytes + new_bytes <= self._window_bytes

    def _may_await(self, task: Task) -> bool:
        tokens = _returned_tokens(task)
        return not (tokens and self._returned_tokens) or self._returned_tokens + tokens <= self._window_tokens

    def _release(self, task_id: str, future: Future[Outcome]) -> None:
        with self._changed:
            submitted = self._tasks.pop(task_id)
            self._returned_tokens -= _returned_tokens(submitted.task)
            for digest in submitted.media:
                self._media_users[digest] -= 1
                if not self._media_users[digest]:
                    self._media_bytes -= self._media.pop(digest)[1]
                    del self._media_users[digest]
            self._changed.notify_all()
        if future.cancelled():
            self._on_cancel(task_id)


def _returned_tokens(task: Task) -> int:
    """The tokens that count against the window. An urgent task has none, since its server has a limit of its own."""
    is_held_back = isinstance(task.goal, Encode) and task.goal.returns_embedding and not task.urgent
    return task.prompt.tile_tokens if is_held_back else 0


def _settle(future: Future[Outcome], result: Outcome | Exception) -> None:
    with contextlib.suppress(InvalidStateError):  # cancelled meanwhile
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)
