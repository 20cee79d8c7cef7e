"""Sends reading to a pool's workers, for the buckets and hosts that they reach as this machine does."""

import logging
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError, Future
from functools import lru_cache, partial
from typing import Any, TypeVar

from ..configs.errors import RequestError, SetupError
from ..engine.tasks import Errand, Outcome, Prompt, Returned, Task
from ..storage.stores import whereabouts
from ..workers.errands import Site, packed, unpacked
from .responses import new_id
from .submitting import ModelPipeline

log = logging.getLogger(__name__)

T = TypeVar("T")
Submit = Callable[[Task, Mapping[str, bytes]], Future[Outcome]]

_ORIGIN = re.compile(r"(?:(s3|gs|az)|(https?))://(?:[^/?#]*@)?([^/?#]+)", re.IGNORECASE)
_FORGIVEN_FAILURES = 8  # at an origin, beyond one for each read that has worked there
_MAX_ORIGINS = 100_000  # A list of web URLs may have a host for each row.


class Nodes:
    """A node reads with its own credentials. What it cannot read, the caller does. Safe across threads."""

    def __init__(self, submit: Submit, pipeline: ModelPipeline) -> None:
        self._submit, self.pipeline, self._lock = submit, pipeline, threading.Lock()
        self._credit, self._given_up = Counter[str](), set[str]()
        self._whereabouts = lru_cache(whereabouts)

    def origin_of(self, url: str) -> str | None:
        """Its bucket or host, such as s3://photos. None for what is to be read on this machine."""
        found = _ORIGIN.match(url)
        origin = found and f"{(found[1] or found[2]).lower()}://{found[3]}"
        return None if origin in self._given_up else origin

    def send(
        self,
        work: Callable[[Site], object],
        origins: Iterable[str],
        shared: Mapping[str, bytes] = {},
        files: Iterable[int] = (),
        requests: int = 1,
    ) -> Future[Outcome]:
        """`shared` goes to a node only when `work` asks its site for it. `result_of` opens what comes back."""
        work = partial(_where_alike, {origin: self._whereabouts(origin) for origin in origins}, work)
        return self._submit(Task(new_id(), Prompt([]), Errand(packed(work), tuple(files), requests)), shared)

    def result_of(self, sent: Future[Outcome]) -> Any:
        """Raises RequestError if the node did not do the work."""
        try:
            returned = sent.result().output
        except CancelledError:
            raise SetupError("the pool was closed during the run") from None
        assert isinstance(returned, Returned)
        result, elsewhere = unpacked(returned.value)
        for origin in elsewhere:
            self._give_up(origin, "a node takes that name for another store or machine")
        if elsewhere:
            raise RequestError("the node did not read it")
        return result

    def delegate(self, url: str, read: Callable[[], T], /) -> T | None:
        """An `access.Delegate`."""
        if not (origin := self.origin_of(url)):
            return None
        sent = self.send(partial(_ignoring_site, read), [origin])
        try:
            result: T = self.result_of(sent)
        except RequestError as error:
            result = read()  # If it fails here too, the fault is not the node's.
            self.note_failure(origin, str(error))
        else:
            self.note_reads([origin])
        return result

    def note_reads(self, origins: Iterable[str]) -> None:
        with self._lock:
            if len(self._credit) < _MAX_ORIGINS:
                self._credit.update(origins)

    def note_failure(self, origin: str, cause: str) -> None:
        """Of a read that failed on a node, and then worked here."""
        with self._lock:
            self._credit[origin] -= 1
        if self._credit[origin] <= -_FORGIVEN_FAILURES:
            self._give_up(origin, cause)

    def _give_up(self, origin: str, cause: str) -> None:
        with self._lock:
            if origin not in self._given_up:
                log.warning("This machine reads %s for the nodes, which is slower: %s", origin, cause)
            self._given_up.add(origin)


def _where_alike(expected: dict[str, str], work: Callable[[Site], T], site: Site) -> tuple[T | None, list[str]]:
    """Another store may well have a bucket of the same name, whose objects would give wrong answers."""
    elsewhere = [origin for origin, place in expected.items() if whereabouts(origin) != place]
    return None if elsewhere else work(site), elsewhere


def _ignoring_site(read: Callable[[], T], _: Site) -> T:
    return read()
