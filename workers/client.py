"""A driver's connection to the pool actor."""

import contextlib
import logging
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import Any

import ray

from ..configs.errors import SetupError
from ..engine.events import Finished, Wrote
from ..engine.tasks import OnText, Outcome, Task
from .pool import ClientMessage, Notice, PoolMessage
from .stats import Snapshot
from .worker import PoolConfig

log = logging.getLogger(__name__)

_MAX_MEDIA_BYTES = 512 << 20  # in Ray's object store at once; one task alone may pass it


def call(reference: Any) -> Any:
    """The result of a call to the pool actor, or its error without Ray's wrapping."""
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayActorError:
        raise SetupError("the pool has stopped") from None


class PoolClient:
    """An `engine.tasks.Executor`. Safe across threads."""

    def __init__(self, actor: Any, is_owner: bool) -> None:
        self._actor, self._id = actor, uuid.uuid4().hex
        self.config: PoolConfig = self.ask("join", self._id, is_owner)
        self.own_counts: Counter[str] = Counter()
        self._changed = threading.Condition()
        self._message = ClientMessage()
        self._sending = threading.Lock()
        self._futures: dict[str, Future[Outcome]] = {}
        self._listeners: dict[str, OnText] = {}
        self._media: dict[str, tuple[Any, int]] = {}  # by digest: its reference and size
        self._media_users: Counter[str] = Counter()
        self._media_bytes = 0
        self._failure: SetupError | None = None
        self._said: dict[str, object] = {}
        self._threads = [
            threading.Thread(target=self._repeat, args=[job], daemon=True) for job in (self._send, self._receive)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, task: Task, media: Mapping[str, bytes], on_text: OnText | None = None) -> Future[Outcome]:
        """Blocks while too much media is on its way."""
        future: Future[Outcome] = Future()
        with self._changed:
            self._changed.wait_for(lambda: self._failure or self._has_room_for(media))
            if self._failure:
                raise self._failure
            for digest, data in media.items():
                if digest not in self._media:
                    self._media[digest] = ray.put(data), len(data)
                    self._media_bytes += len(data)
                self._media_users[digest] += 1
            self._futures[task.id] = future
            if on_text:
                self._listeners[task.id] = on_text
            self._message.tasks.append((task, {digest: self._media[digest][0] for digest in media}))
            self._changed.notify_all()
        future.add_done_callback(partial(self._release, task.id, list(media)))
        return future

    def count(self, counts: Counter[str]) -> None:
        with self._changed:
            self.own_counts.update(counts)
            self._message.counts.update(counts)
            self._changed.notify_all()

    def ask(self, method: str, *arguments: object) -> Any:
        return call(getattr(self._actor, method).remote(*arguments))

    def snapshot(self) -> Snapshot:
        self._post()
        snapshot: Snapshot = self.ask("snapshot")
        for text in snapshot.notices:
            self._say_once(text)
        return snapshot

    def close(self) -> None:
        self._fail(SetupError("the pool is closed"))
        with contextlib.suppress(SetupError):
            self._post()
            self.ask("flush")
            self.ask("leave", self._id)
        for thread in self._threads:
            thread.join()

    def _has_room_for(self, media: Mapping[str, bytes]) -> bool:
        new_bytes = sum(len(data) for digest, data in media.items() if digest not in self._media)
        return not (new_bytes and self._media) or self._media_bytes + new_bytes <= _MAX_MEDIA_BYTES

    def _release(self, task_id: str, digests: list[str], future: Future[Outcome]) -> None:
        with self._changed:
            del self._futures[task_id]
            self._listeners.pop(task_id, None)
            if future.cancelled():
                self._message.cancelled.append(task_id)
            for digest in digests:
                self._media_users[digest] -= 1
                if not self._media_users[digest]:
                    self._media_bytes -= self._media.pop(digest)[1]
                    del self._media_users[digest]
            self._changed.notify_all()

    def _repeat(self, job: Callable[[], None]) -> None:
        try:
            while not self._failure:
                job()
        except Exception as error:
            self._fail(error if isinstance(error, SetupError) else SetupError(f"the pool failed: {error!r}"))

    def _send(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or self._message != ClientMessage())
        self._post()

    def _post(self) -> None:
        """One message at a time, so that they stay in order and what piles up meanwhile goes in one call."""
        with self._sending:
            with self._changed:
                message, self._message = self._message, ClientMessage()
            self.ask("post", self._id, message)

    def _receive(self) -> None:
        messages: list[PoolMessage] = self.ask("collect", self._id)
        for item in messages:
            if isinstance(item, Notice):
                self._say_once(item.text)
            elif isinstance(item, Wrote):
                if on_text := self._listeners.get(item.task_id):
                    on_text(item.text)
            elif not isinstance(item, Finished):
                raise item
            elif future := self._futures.get(item.task_id):
                _settle(future, item.result)

    def _say_once(self, text: str) -> None:
        if self._said.setdefault(text, mine := object()) is mine:  # atomic, so once across threads too
            log.warning("%s", text)

    def _fail(self, error: SetupError) -> None:
        with self._changed:
            self._failure = self._failure or error
            futures = list(self._futures.values())
            self._changed.notify_all()
        for future in futures:
            _settle(future, error)


def _settle(future: Future[Outcome], result: Outcome | Exception) -> None:
    with contextlib.suppress(InvalidStateError):  # cancelled meanwhile
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)
