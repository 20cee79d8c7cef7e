"""Keeps a job running for each unfinished batch, through any fault that is not the batch's own."""

import contextlib
import logging
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from cachetools import TTLCache

from ..configs.errors import SetupError
from ..configs.polling import on_thread
from ..configs.settings import Settings
from ..pipeline.responses import Json
from ..workers.protocol import PoolClient
from .batches import Batches
from .files import FileStore, disk_error

log = logging.getLogger(__name__)

_POLL_S = 0.5
_FIRST_WAIT_S = 1.0
_LONGEST_WAIT_S = 30.0
_SETBACKS_A_TURN = 6  # After so many in a row, with no new reply, a batch lets those behind it go first.
_CLOSE_TIMEOUT_S = 5
_EXPIRY_INTERVAL_S = 600
_FORGET_FAULT_AFTER_S = 600
_SAY_AFTER_S = 3  # A job that dies with its pool does so before the pool is known to be lost, which says it all.

JobState = Literal["absent", "running", "succeeded", "failed"]


class Jobs(Protocol):
    """Runs `job.run_batch` for a batch's record: as a Ray job, or on a thread."""

    failure: SetupError | None  # why no job will ever start again, once that is so

    def new_ray_job_id(self, batch_id: str) -> str | None:
        """The record holds this before its job starts, so that no job is ever lost track of."""

    def start(self, record: Json) -> None: ...

    def state(self, record: Json) -> JobState:
        """The state of the batch's latest job. One that was stopped, or that went with an earlier server, is absent."""

    def fault(self, record: Json) -> BaseException:
        """Why that job failed."""

    def stop(self, record: Json) -> None:
        """Returns at once, perhaps before the job has ended."""


@dataclass
class _Turn:
    """A batch's place in the queue, and how it has fared."""

    due_s: float = 0.0
    wait_s: float = 0.0
    setbacks: int = 0  # since its latest reply
    headway: int = 0  # at its latest setback
    dead_jobs: int = 0
    is_death_counted: bool = False  # of its latest job
    is_cancelled: bool = False


class _Fault(NamedTuple):
    at_s: float
    effect: str
    cause: str
    error: BaseException


class Dispatcher:
    """A batch fails only for its input. A dead job, a silent job server or a full disk is a setback, and waited out."""

    def __init__(self, settings: Settings, batches: Batches, files: FileStore, jobs: Jobs) -> None:
        self._settings, self._batches, self._files, self._jobs = settings, batches, files, jobs
        self._queue: dict[str, _Turn] = {}  # The first `max_jobs` may have a job.
        self._expiry_due_s = 0.0
        self._unsaid: deque[_Fault] = deque()
        self._said: TTLCache[str, None] = TTLCache(100, _FORGET_FAULT_AFTER_S)

    def running(self, pool: PoolClient) -> contextlib.AbstractContextManager[None]:
        """Steps on a thread. Batches that are unfinished at the end go on when a server next uses this folder."""

        def run(closed: threading.Event) -> None:
            while not (closed.wait(_POLL_S) or pool.failure):
                self.step(time.monotonic())
            for record in self._batches.unfinished():
                with contextlib.suppress(SetupError):
                    self._jobs.stop(record)

        return on_thread(run, "dispatcher", _CLOSE_TIMEOUT_S)  # Ray's job client has no timeouts, and may hang there.

    def step(self, now_s: float) -> None:
        records = {record["id"]: record for record in self._batches.unfinished()}
        self._queue = {key: self._queue.get(key, _Turn()) for key in [*self._queue, *records] if key in records}
        for rank, (batch_id, turn) in enumerate(list(self._queue.items())):
            if records[batch_id]["status"] == "cancelling" and not turn.is_cancelled:
                turn.is_cancelled, turn.due_s = True, now_s
            if turn.due_s <= now_s and (rank < self._settings.max_jobs or turn.is_cancelled):
                try:
                    self._advance(records[batch_id], turn, now_s)
                except Exception as error:
                    self._set_back(batch_id, turn, error, now_s)
        if self._expiry_due_s <= now_s:
            self._expiry_due_s = now_s + min(_EXPIRY_INTERVAL_S, self._settings.file_lifetime_s)
            try:
                self._files.expire(time.time())
            except Exception as error:
                self._unsaid.append(_Fault(now_s, "Files cannot expire", self._describe(error), error))
        while self._unsaid and self._unsaid[0].at_s + _SAY_AFTER_S <= now_s:
            self._say_once(self._unsaid.popleft())

    def _advance(self, record: Json, turn: _Turn, now_s: float) -> None:
        batch_id, state = record["id"], self._jobs.state(record)
        if state == "running":
            if turn.is_cancelled:
                self._jobs.stop(record)
        elif state == "succeeded":
            self._batches.conclude(batch_id, "completed")
        elif turn.is_cancelled:
            self._batches.conclude(batch_id, "cancelled")
        elif state == "failed" and not turn.is_death_counted:
            turn.is_death_counted, turn.dead_jobs = True, turn.dead_jobs + 1
            self._set_back(batch_id, turn, self._jobs.fault(record), now_s)
            if turn.setbacks >= _SETBACKS_A_TURN:
                self._queue[batch_id] = self._queue.pop(batch_id)
        elif cause := self._batches.folder(batch_id).input_fault(record.get("input_filename")):
            self._batches.conclude(batch_id, "failed", cause)
        elif begun := self._batches.begin(batch_id, self._jobs.new_ray_job_id(batch_id)):
            turn.is_death_counted = False
            self._jobs.start(begun)

    def _set_back(self, batch_id: str, turn: _Turn, error: BaseException, now_s: float) -> None:
        folder = self._batches.folder(batch_id)
        if folder.headway > turn.headway:
            turn.headway, turn.setbacks, turn.wait_s = folder.headway, 0, 0.0
        turn.setbacks += 1
        turn.wait_s = min(2 * turn.wait_s or _FIRST_WAIT_S, _LONGEST_WAIT_S)
        turn.due_s = now_s + turn.wait_s
        cause = self._describe(error).replace(f"{folder.path}/", "")
        self._batches.note_setback(batch_id, cause, turn.dead_jobs)
        self._unsaid.append(_Fault(now_s, f"{batch_id} is tried again", cause, error))

    def _describe(self, error: BaseException) -> str:
        if isinstance(error, OSError):
            return disk_error(error, f"the state folder {self._settings.state_dir}").message
        return str(error) if isinstance(error, SetupError) else f"internal error: {error!r}"

    def _say_once(self, fault: _Fault) -> None:
        """Logs a fault once, however many batches it holds up, and for however long."""
        if fault.cause not in self._said:
            stack = None if isinstance(fault.error, SetupError | OSError) else fault.error
            log.warning("%s: %s", fault.effect, fault.cause, exc_info=stack)
        self._said[fault.cause] = None
