"""What the pipelines of both kinds of model share: a prepared request's way to a pool and back."""

import contextlib
import copy
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from functools import partial
from typing import Self

from ..configs.borrowing import borrowable
from ..configs.settings import Precisions, Settings
from ..engine.tasks import Executor, OnText, Outcome, Task
from ..models.registry import Model
from ..storage.origins import Lease
from ..storage.reader import MediaReader
from .bodies import Body
from .requests import Request
from .responses import Json, outcome_counts

OnCounts = Callable[[Counter[str]], object]  # is told what one request adds to the stats
PipelineRecipe = Callable[[Model | None], "ModelPipeline"]  # can be pickled, and is given a worker's model


@dataclass(frozen=True)
class Prepared:
    body: Body
    tasks: tuple[Task, ...]  # several only for a list of inputs
    media: dict[str, bytes]
    fingerprint: str  # of all that decides the answer
    fingerprint_at: Callable[[str], str]  # the same, at any of a pipeline's `precisions`
    leases: tuple[Lease, ...] = ()  # kept until it is answered, so that other requests share its media

    def media_of(self, task: Task) -> dict[str, bytes]:
        return {span.digest: self.media[span.digest] for span in task.prompt.spans}


class ModelPipeline(ABC):
    def __init__(self, settings: Settings, precisions: Precisions, pool: Executor | None) -> None:
        """Without a `pool`, it can only prepare."""
        self._pool, self.settings, self._pools_precisions = pool, settings, precisions
        pairs = borrowable(settings, precisions)
        # An answer that may stem from a lender's tiles is marked as mixed, so that no named precision keeps it.
        self.precision = _precision_text(precisions, is_mixed=settings.mixed_precision or bool(pairs))
        others = (_precision_text(pair, is_mixed) for is_mixed in (False, True) for pair in pairs)
        self.precisions = tuple(dict.fromkeys([self.precision, *others]))  # at which a saved answer stands

    @abstractmethod
    def description(self) -> Json:
        """What /v1/models says, by which a client can tell whether a saved answer stands."""

    @property
    @abstractmethod
    def recipe(self) -> PipelineRecipe:
        """Makes the same pipeline on a node, without a pool."""

    def on(self, pool: Executor) -> Self:
        (other := copy.copy(self))._pool = pool
        return other

    @abstractmethod
    def prepare(self, url: str, raw_body: object, reader: MediaReader) -> Prepared: ...

    @abstractmethod
    def respond(self, body: Body, tasks: Sequence[Task], as_arrays: bool, outcomes: Sequence[Outcome]) -> Json: ...

    def matching(self, saved: str | None, fingerprint_at: Callable[[str], str]) -> str | None:
        """Which of `precisions` gives a saved fingerprint."""
        return next((precision for precision in self.precisions if fingerprint_at(precision) == saved), None)

    def answered_at(self, request: Request, prepared: Prepared, reply: Json) -> str | None:
        """The one of `precisions` at which a saved reply answers this prompt, or None if it does not."""
        return self.matching(reply["fingerprint"], prepared.fingerprint_at)

    def submit(
        self,
        prepared: Prepared,
        on_text: OnText | None = None,
        on_counts: OnCounts | None = None,
        as_arrays: bool = False,
    ) -> Future[Json]:
        """Fails with a `RequestError`, which the caller counts. Cancelling it stops the work.

        With `as_arrays`, a response of /v1/encode holds arrays in place of base64, and its size has no limit.
        """
        assert self._pool
        if not as_arrays:
            self.checked_response_bytes(prepared)
        answer = partial(self.respond, prepared.body, prepared.tasks, as_arrays)
        leases = list(prepared.leases)  # the callbacks must not keep the media alive once the request has ended
        parts = [self._pool.submit(task, prepared.media_of(task), on_text) for task in prepared.tasks]
        response: Future[Json] = Future()
        pending, lock = set(parts), threading.Lock()

        def gather(part: Future[Outcome]) -> None:
            with lock:
                pending.discard(part)
                is_last, ended = not pending, parts.copy()
            if is_last and not response.cancelled():
                with contextlib.suppress(InvalidStateError):  # cancelled just now
                    try:
                        result = answer(outcomes := [part.result() for part in ended])
                        self.count(counts := outcome_counts(outcomes))
                        if on_counts:
                            on_counts(counts)
                        response.set_result(result)
                    except Exception as error:
                        response.set_exception(error)

        def let_go(_: Future[Json]) -> None:
            """The futures refer to each other, which would keep their tensors until the garbage collector comes."""
            leases.clear()
            for part in parts:
                part.cancel()
            parts.clear()

        response.add_done_callback(let_go)
        for part in parts.copy():
            part.add_done_callback(gather)
        return response

    def checked_response_bytes(self, prepared: Prepared) -> int:
        """Of the tensors in a response, where those have a limit. It refuses one past that limit."""
        return 0

    def count(self, counts: Counter[str]) -> None:
        assert self._pool
        self._pool.count(counts)


def _precision_text(precisions: Precisions, is_mixed: bool) -> str:
    """As fingerprints name it."""
    return " and ".join(precisions) + " or others" * is_mixed
