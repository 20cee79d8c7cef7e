"""Runs errands: functions that a client sends to a worker, so that media are read where they are encoded."""

import pickle
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from ..configs.errors import RequestError, SetupError, as_request_error
from ..engine.embedder import CANCELLED, Embedder
from ..engine.engine import Engine
from ..engine.items import ReadMedia
from ..engine.loop import EngineLoop
from ..engine.tasks import Errand, Event, Finished, OnText, Outcome, Prefilled, Returned, Task
from ..models.registry import Model
from .in_flight import InFlight, Submitted

OnEvents = Callable[[list[Event]], object]


def packed(value: object) -> bytes:
    """It only ever goes from one process of a pool to another, and is never stored."""
    return zlib.compress(pickle.dumps(value))


def unpacked(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))


class Errands:
    """It stands before a worker's engine, and passes on all that is no errand. `add` and `cancel` run on the `loop`.

    Each errand has a thread. The tasks that it makes go straight to the engine, and the pool never sees them.
    """

    def __init__(self, worker: str, model: Model | None, engine: Engine | Embedder, report: OnEvents) -> None:
        self.worker, self.model, self.report, self.loop = worker, model, report, EngineLoop(engine, self._sift)
        self.in_flight = InFlight[bytes](lambda data: data, lambda it: self.loop.order(partial(self.cancel, it)))
        self._site_of: dict[str, Site] = {}  # by the id of a task that is on the engine
        self._sites: dict[str, Site] = {}  # by the errand's id

    def add(self, task: Task, read_media: ReadMedia) -> None:
        if isinstance(task.goal, Errand):
            site = self._sites[task.id] = Site(self, task, read_media)
            threading.Thread(target=self._run, args=[task, site], name="errand", daemon=True).start()
        else:
            self.loop.engine.add(task, read_media)

    def cancel(self, task_id: str) -> None:
        if site := self._sites.get(task_id):
            site.cancel()
        else:
            self.loop.engine.cancel(task_id)

    def replace_engine(self, engine: Engine | Embedder) -> None:
        """The errands' own tasks begin again on the new one."""
        self._sift(self.loop.engine.take_events())
        self.loop.engine = engine
        for submitted in self.in_flight.all():
            if submitted.task.id in self._site_of:
                engine.add(submitted.task, submitted.media.__getitem__)

    def add_own(self, site: "Site", submitted: Submitted[bytes]) -> None:
        self._site_of[submitted.task.id] = site
        self.loop.engine.add(submitted.task, submitted.media.__getitem__)

    def _sift(self, events: list[Event]) -> None:
        others = []
        for event in events:
            if (site := self._site_of.get(event.task_id)) is None:
                others.append(event)
            elif isinstance(event, Prefilled):
                site.note_prefilled()
            elif isinstance(event, Finished):
                del self._site_of[event.task_id]
                self.in_flight.deliver(event)
        if others:
            self.report(others)

    def _run(self, task: Task, site: "Site") -> None:
        assert isinstance(task.goal, Errand)
        result: Outcome | RequestError | SetupError
        try:
            result = Outcome(Returned(packed(unpacked(task.goal.work)(site))), self.worker, 0, ())
        except SetupError as error:
            result = SetupError(str(error))
        except Exception as error:
            result = as_request_error(error)
        self.loop.order(partial(self._finish, task.id, site, result))

    def _finish(self, errand_id: str, site: "Site", result: Outcome | RequestError | SetupError) -> None:
        if self._sites.get(errand_id) is site:  # The same errand may have come again since this one was cancelled.
            del self._sites[errand_id]
        self.report([Finished(errand_id, CANCELLED if site.is_cancelled else result)])


class Site:
    """What an errand is given: the worker's model, the errand's own media, and an `Executor` on the worker's engine."""

    def __init__(self, errands: Errands, task: Task, read_media: ReadMedia) -> None:
        self.model, self.read_media, self.is_cancelled = errands.model, read_media, False
        self._errands, self._id, self._to_prefill = errands, task.id, task.requests
        self._unfinished: set[Future[Outcome]] = set()

    def submit(self, task: Task, media: Mapping[str, bytes], on_text: OnText | None = None) -> Future[Outcome]:
        errands = self._errands
        submitted = errands.in_flight.add(task, media, on_text)
        errands.loop.order(partial(errands.add_own, self, submitted))
        self._unfinished.add(submitted.future)
        submitted.future.add_done_callback(self._unfinished.discard)
        if self.is_cancelled:
            submitted.future.cancel()
        return submitted.future

    def count(self, counts: Counter[str]) -> None:
        """An errand returns its counts, so that one which runs twice is counted once."""

    def note_prefilled(self) -> None:
        """Once its requests only decode, the worker has room for another errand."""
        self._to_prefill -= 1
        if not self._to_prefill:
            self._errands.report([Prefilled(self._id, 0, 0)])

    def cancel(self) -> None:
        self.is_cancelled = True
        for future in self._unfinished.copy():
            future.cancel()
