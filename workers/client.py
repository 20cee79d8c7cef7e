"""Starts or joins a pool on Ray. The connection to its actor outlives that actor's deaths, and sends tasks again."""

import contextlib
import itertools
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import ray

from ..cache.redis_link import check_url
from ..configs.errors import SetupError
from ..configs.settings import Settings
from ..engine.tasks import Finished, OnText, Outcome, Task
from ..models.registry import ModelId
from .advice import NoticeLog
from .cluster.connection import NAMESPACE, check_ray, inherited_address, ray_connection
from .cluster.ray_runtime import RayRuntime, on_node
from .in_flight import InFlight
from .pool import PoolActor
from .protocol import ClientMessage, Ledger, NotJoined, PoolConfig, PoolMessage
from .stats import Snapshot

_RETRY_S = 0.2
_REJOIN_TIMEOUT_S = 120
_MAX_RESTARTS_IN_VAIN = 5  # with tasks waiting and none answered, so that it may be they that kill the actor
_HEALTH_PATIENCE_S = 3
_LEAST_SILENCE_S = 30  # before the actor counts as hung, however short `step_timeout_s` is
_CLOSE_PATIENCE_S = 10


class _Interrupted(SetupError):
    """The actor is between two lives, or does not answer."""


def call(method: Any, *arguments: object, patience_s: int | None = None) -> Any:
    """The result of a call to the pool's actor, or its error without Ray's wrapping.

    It waits a second at a time, so that it sees Ray go, and time spent suspended does not count.
    """
    check_ray()
    reference = method.remote(*arguments)
    for _ in range(patience_s) if patience_s else itertools.count():
        try:
            return ray.get(reference, timeout=1)
        except ray.exceptions.GetTimeoutError:
            check_ray()
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.ActorUnavailableError:
            raise _Interrupted("the pool's actor has died") from None
        except ray.exceptions.RayError:
            check_ray()
            raise SetupError("the pool has stopped") from None
    raise TimeoutError


class RayPoolClient:
    """A `PoolClient`. The one that has the pool's ledger is its owner, and starts it again if it dies."""

    def __init__(self, actor: Any, ledger: Ledger | None = None) -> None:
        self._actor, self._ledger, self._id = actor, ledger, uuid.uuid4().hex
        self.own_counts: Counter[str] = Counter()
        self._in_flight: InFlight[Any] = InFlight(_hold, self._cancel)
        self._notices = NoticeLog()
        self._changed = threading.Condition()
        self._message = ClientMessage()
        self._sending = threading.Lock()
        self._restarts_in_vain = 0
        self.config = self._join()
        self._threads = [
            threading.Thread(target=self._repeat, args=[step], daemon=True) for step in (self._send, self._receive)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def failure(self) -> SetupError | None:
        return self._in_flight.failure

    def submit(self, task: Task, media: Mapping[str, bytes], on_text: OnText | None = None) -> Future[Outcome]:
        submitted = self._in_flight.add(task, media, on_text)
        with self._next_message() as message:
            message.tasks.append((task, submitted.media))
        return submitted.future

    def count(self, counts: Counter[str]) -> None:
        with self._next_message() as message:
            self.own_counts.update(counts)
            message.counts = self.own_counts

    def snapshot(self) -> Snapshot:
        self._post()
        snapshot: Snapshot = self._ask(self._actor.snapshot)
        self._notices.say_once(*snapshot.notices)
        return snapshot

    def has_ready_worker(self) -> bool:
        try:
            return not self.failure and bool(call(self._actor.has_ready_worker, patience_s=_HEALTH_PATIENCE_S))
        except (SetupError, TimeoutError):
            return False

    def flush(self) -> None:
        self._ask(self._actor.flush)

    def scale(self, workers: int, wait: bool) -> None:
        self._ask(self._actor.scale, workers, wait)

    def restart_workers(self) -> None:
        self._ask(self._actor.restart_workers)

    def close(self) -> None:
        """Leaves the pool. It does not wait for an actor that has just died."""
        had_failed = self.failure
        self._fail(SetupError("the pool is closed"))
        if not had_failed:
            with contextlib.suppress(SetupError, TimeoutError):
                self._post()
                call(self._actor.flush, patience_s=self._patience_s)
                call(self._actor.leave, self._id, patience_s=_LEAST_SILENCE_S)
        for thread in self._threads:
            thread.join(_HEALTH_PATIENCE_S)

    @property
    def _patience_s(self) -> int:
        return max(_LEAST_SILENCE_S, int(self.config.settings.step_timeout_s))

    def _ask(self, method: Any, *arguments: object, patience_s: int | None = None) -> Any:
        """Calls the actor. If it has died, this waits for its next life and calls again."""
        for _ in range(int(_REJOIN_TIMEOUT_S / _RETRY_S)):
            if self.failure:
                raise SetupError(str(self.failure))
            with contextlib.suppress(_Interrupted):
                return call(method, *arguments, patience_s=patience_s)
            time.sleep(_RETRY_S)
        raise SetupError(f"the pool's actor died, and Ray has not started it again in {_REJOIN_TIMEOUT_S} s")

    def _cancel(self, task_id: str) -> None:
        with self._next_message() as message:
            message.cancelled.append(task_id)

    @contextlib.contextmanager
    def _next_message(self) -> Iterator[ClientMessage]:
        with self._changed:
            yield self._message
            self._changed.notify_all()

    def _repeat(self, step: Callable[[], None]) -> None:
        try:
            while not self.failure:
                step()
        except Exception as error:
            self._fail(error if isinstance(error, SetupError) else SetupError(f"the pool failed: {error!r}"))

    def _send(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.failure or self._message != ClientMessage())
        self._post()

    def _post(self) -> None:
        """Sends one message at a time, so that they stay in order and what piles up meanwhile goes in one call."""
        with self._sending:
            with self._changed:
                message, self._message = self._message, ClientMessage()
                message.counts = message.counts and message.counts.copy()
            try:
                call(self._actor.post, self._id, message, patience_s=self._patience_s)
            except (_Interrupted, NotJoined, TimeoutError):
                with self._next_message() as again:
                    again.tasks[:0], again.counts = message.tasks, self.own_counts
                    again.cancelled += message.cancelled
                time.sleep(_RETRY_S)

    def _receive(self) -> None:
        try:
            message: PoolMessage = call(self._actor.collect, self._id, patience_s=self._patience_s)
        except (_Interrupted, NotJoined, TimeoutError) as error:
            if not self.failure:
                self._rejoin(is_hung=isinstance(error, TimeoutError))
            return
        self._ledger = message.ledger or self._ledger
        self._in_flight.fit_to(message.workers)
        self._notices.say_once(*message.notices)
        for event in message.events:
            self._in_flight.deliver(event)
            if isinstance(event, Finished):
                self._restarts_in_vain = 0

    def _rejoin(self, is_hung: bool) -> None:
        self._restarts_in_vain = self._restarts_in_vain + 1 if self._in_flight.all() else 0
        if self._restarts_in_vain > _MAX_RESTARTS_IN_VAIN:
            raise SetupError(f"the pool's actor has died or hung {self._restarts_in_vain} times without an answer")
        if self._ledger:
            self._notices.say_once("The pool's actor died or hung. It is started again, and its requests run again.")
            if is_hung:
                ray.kill(self._actor, no_restart=False)
        self._join()
        with self._next_message() as message:
            message.tasks = [(submitted.task, submitted.media) for submitted in self._in_flight.all()]
            message.counts = self.own_counts

    def _join(self) -> PoolConfig:
        """Only the owner can give the actor a new life, so every other client waits for it without a limit."""
        patience_s = _REJOIN_TIMEOUT_S if self._ledger else None
        config: PoolConfig = self._ask(self._actor.join, self._id, self._ledger, patience_s=patience_s)
        return config

    def _fail(self, error: SetupError) -> None:
        self._in_flight.fail(error)
        with self._changed:
            self._changed.notify_all()


def _hold(data: bytes) -> Any:
    """Puts an item in Ray's object store. A fault here is Ray's, and must not become a request's error."""
    check_ray()
    try:
        return ray.put(data)
    except (ray.exceptions.RayError, OSError) as error:
        raise SetupError(f"Ray's object store does not take a picture: {error}") from None


@contextlib.contextmanager
def launch_pool(settings: Settings, model: ModelId, template: str, began_at_s: float) -> Iterator[RayPoolClient]:
    """A pool with a name is there for others to join, so a private Ray then gets a job server."""
    if settings.redis:
        check_url(settings.redis)
    with ray_connection(settings.address, job_server=bool(settings.pool), verbose=settings.verbose):
        options = on_node(ray.get_runtime_context().get_node_id()) | _naming(settings.pool) | {"max_restarts": -1}
        try:
            actor: Any = ray.remote(PoolActor).options(**options).remote(settings, RayRuntime())
        except ray.exceptions.ActorAlreadyExistsError:
            raise SetupError(
                f"this cluster already has a pool named {settings.pool!r}: choose another --pool"
            ) from None
        try:
            ledger = call(actor.start, model, template, began_at_s)
            with contextlib.closing(RayPoolClient(actor, ledger)) as client:
                yield client
        finally:
            with contextlib.suppress(SetupError, TimeoutError):
                call(actor.close, patience_s=_CLOSE_PATIENCE_S)
            with contextlib.suppress(SetupError):
                check_ray()
                ray.kill(actor)  # and with it the workers that it owns


@contextlib.contextmanager
def join_pool(settings: Settings) -> Iterator[RayPoolClient]:
    with ray_connection(settings.address or inherited_address() or "auto", verbose=settings.verbose):
        try:
            actor = ray.get_actor(**_naming(settings.pool))
        except ValueError:
            raise SetupError(
                f"this cluster has no pool named {settings.pool!r}: `prefill-pool serve` keeps one"
            ) from None
        with contextlib.closing(RayPoolClient(actor)) as client:
            yield client


def _naming(pool: str | None) -> dict[str, str]:
    return {"name": f"pool:{pool}", "namespace": NAMESPACE} if pool else {}
