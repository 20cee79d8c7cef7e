"""A piece is some requests whose media a worker reads itself. This is what that worker does with it."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from ..configs.errors import RequestError
from ..configs.settings import Detail
from ..workers.errands import Site, unpacked
from .attempts import Attempts
from .backends.pool import PipelineBackend
from .replies import Outcome, serialised
from .requests import Request
from .responses import Json
from .saved_answers import Saved, SavedAnswers
from .submitting import ModelPipeline, PipelineRecipe, Prepared


class Round(NamedTuple):
    """What all pieces of one `run` share. A worker fetches it once."""

    recipe: PipelineRecipe
    detail: Detail
    has_journal: bool
    is_output: bool
    orphan_keys: NDArray[np.uint32]  # ascending


class PieceResult(NamedTuple):
    outcomes: list[Outcome]
    orphan_keys: dict[int, list[int]]  # by number, of each request that has no outcome, since an orphan may fit it
    counts: Counter[str]
    seconds: float


_rounds: LRUCache[str, tuple[Round, ModelPipeline]] = LRUCache(8)
_lock = threading.Lock()


@dataclass(frozen=True)
class Piece:
    round_name: str
    requests: Sequence[tuple[Request, bool]]  # each with whether it may be sent to the model
    saved: Mapping[str | None, Sequence[Saved]]  # by the requests' ids
    orphans: Mapping[int, Sequence[Saved]]  # by number, for the requests that have come a second time

    def __call__(self, site: Site) -> PieceResult:
        with _lock:
            if self.round_name not in _rounds:
                round_: Round = unpacked(site.read_media(self.round_name))
                _rounds[self.round_name] = round_, round_.recipe(site.model)
            round_, pipeline = _rounds[self.round_name]
        began_s, pipeline = time.monotonic(), pipeline.on(site)

        def send(_: Request, prepared: Prepared) -> Future[Json]:
            return pipeline.submit(replace(prepared, leases=()), None, backend.count)

        backend, excerpt = PipelineBackend(pipeline, send), _Excerpt(self, round_.orphan_keys, round_.is_output)
        backend.detail = round_.detail
        with contextlib.closing(Attempts(backend, excerpt if round_.has_journal else None)) as attempts:
            for request, may_send in self.requests:
                attempts.start(request, may_send)
            outcomes = [attempts.next_outcome()[0] for _ in self.requests]
        outcomes = [outcome for outcome in outcomes if outcome.reply["line"] not in excerpt.wanted]
        if round_.has_journal:  # Parsing a line is quicker than writing one, and the head must have both forms.
            outcomes = [outcome._replace(reply={}, line=serialised(outcome.reply)) for outcome in outcomes]
        return PieceResult(outcomes, excerpt.wanted, backend.counts, time.monotonic() - began_s)


@dataclass
class _Excerpt(SavedAnswers):
    """A journal's answers to a piece's requests. Of its orphans, which may be millions, it knows only the keys."""

    piece: Piece
    orphan_keys: NDArray[np.uint32]
    is_output: bool
    wanted: dict[int, list[int]] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return not (self.piece.saved or len(self.orphan_keys))

    def saved(self, custom_id: str | None) -> Sequence[Saved]:
        return self.piece.saved.get(custom_id, ())

    def orphans(self, number: int, keys: Iterable[int]) -> Iterator[Saved]:
        if number in self.piece.orphans:
            yield from self.piece.orphans[number]
        elif known := [key for key in keys if self._is_orphans(key)]:
            self.wanted[number] = known
            raise RequestError("it waits for the orphans that may fit it")

    def adopt(self, reply: Json) -> bool:
        return True  # The journal has the last word, once the outcome is back.

    def _is_orphans(self, key: int) -> bool:
        place = int(self.orphan_keys.searchsorted(np.uint32(key)))
        return place < len(self.orphan_keys) and self.orphan_keys[place] == key
