"""A driver's connection to the pool actor."""

import contextlib
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import ray

from ..configs.errors import SetupError
from ..engine.tasks import OnText, Outcome, Task
from .in_flight import InFlight
from .notices import NoticeLog
from .pool import ClientMessage, Notice, PoolMessage
from .protocol import PoolConfig
from .stats import Snapshot


def call(reference: Any) -> Any:
    """The result of a call to the pool actor, or its error without Ray's wrapping."""
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayActorError:
        raise SetupError("the pool has stopped") from None


class RayPoolClient:
    """A `PoolClient`."""

    def __init__(self, actor: Any, is_owner: bool) -> None:
        self._actor, self._id = actor, uuid.uuid4().hex
        self.config: PoolConfig = self._ask("join", self._id, is_owner)
        self.own_counts: Counter[str] = Counter()
        self._in_flight: InFlight[Any] = InFlight(ray.put, self._cancel)
        self._notices = NoticeLog()
        self._changed = threading.Condition()
        self._message = ClientMessage()
        self._sending = threading.Lock()
        self._threads = [
            threading.Thread(target=self._repeat, args=[job], daemon=True) for job in (self._send, self._receive)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, task: Task, media: Mapping[str, bytes], on_text: OnText | None = None) -> Future[Outcome]:
        submitted = self._in_flight.add(task, media, on_text)
        with self._next_message() as message:
            message.tasks.append((task, submitted.media))
        return submitted.future

    def count(self, counts: Counter[str]) -> None:
        with self._next_message() as message:
            self.own_counts.update(counts)
            message.counts.update(counts)

    def snapshot(self) -> Snapshot:
        self._post()
        snapshot: Snapshot = self._ask("snapshot")
        self._notices.say_once(*snapshot.notices)
        return snapshot

    def has_ready_worker(self) -> bool:
        return bool(self._ask("has_ready_worker"))

    def flush(self) -> None:
        self._ask("flush")

    def scale(self, workers: int, wait: bool) -> None:
        self._ask("scale", workers, wait)

    def restart_workers(self) -> None:
        self._ask("restart_workers")

    def close(self) -> None:
        self._fail(SetupError("the pool is closed"))
        with contextlib.suppress(SetupError):
            self._post()
            self.flush()
            self._ask("leave", self._id)
        for thread in self._threads:
            thread.join()

    def _ask(self, method: str, *arguments: object) -> Any:
        return call(getattr(self._actor, method).remote(*arguments))

    def _cancel(self, task_id: str) -> None:
        with self._next_message() as message:
            message.cancelled.append(task_id)

    @contextlib.contextmanager
    def _next_message(self) -> Iterator[ClientMessage]:
        with self._changed:
            yield self._message
            self._changed.notify_all()

    def _repeat(self, job: Callable[[], None]) -> None:
        try:
            while not self._in_flight.failure:
                job()
        except Exception as error:
            self._fail(error if isinstance(error, SetupError) else SetupError(f"the pool failed: {error!r}"))

    def _send(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._in_flight.failure or self._message != ClientMessage())
        self._post()

    def _post(self) -> None:
        """One message at a time, so that they stay in order and what piles up meanwhile goes in one call."""
        with self._sending:
            with self._changed:
                message, self._message = self._message, ClientMessage()
            self._ask("post", self._id, message)

    def _receive(self) -> None:
        messages: list[PoolMessage] = self._ask("collect", self._id)
        for message in messages:
            if isinstance(message, Notice):
                self._notices.say_once(message.text)
            elif isinstance(message, SetupError):
                raise message
            else:
                self._in_flight.deliver(message)

    def _fail(self, error: SetupError) -> None:
        self._in_flight.fail(error)
        with self._changed:
            self._changed.notify_all()
