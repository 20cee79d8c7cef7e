"""`embed` and `search`: from sources to a column of vectors, or to the rows that are nearest to a text or a picture."""

import contextlib
import heapq
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ..configs.errors import RequestError, SetupError
from ..data.answers import Answer, AnsweredRow
from ..data.cells import NUMBER, vector_of
from ..data.questions import Question
from ..data.row_requests import job_reader
from ..data.rows import Row
from ..data.sinks.table_file import TableFile
from ..data.sinks.table_layout import Measure, TableLayout
from ..data.sources.find import SourceOptions, Sources
from ..data.sources.objects import Medium, row_of
from ..pipeline.progress import Meter, OnProgress, Result
from .ask import Sink
from .backends import OpenBackend
from .vectors import Embedded, Matrix, Vectors, counted_pages, open_index, open_journal

log = logging.getLogger(__name__)

DEFAULT_TOP = 20
_SMALL_JOB_ROWS = 2000  # that have no vector yet. Starting Ray would take longer than it saves.
_LOGGED_FAILURES = 20


@dataclass
class VectorJob:
    given: Sequence[object]  # the sources, as the user gave them
    open_backend: OpenBackend
    output: Path | str | None = None  # Text is the URL of an object.
    options: SourceOptions = SourceOptions()  # noqa: RUF009 (it is frozen)
    on_progress: OnProgress | None = None
    sink: Sink | None = None  # It gets the rows as well as the output does.
    keeps_bytes: bool = False  # whether the sink can hold the media that a manifest has as bytes

    def embed(self) -> Result:
        """A row that fails has no vector, and an error."""
        if self.output and Path(self.output).suffix.lower() == ".html":
            raise SetupError("a gallery cannot show vectors: name an output that ends in .parquet")
        with self._opened() as (sources, vectors, meter, write):
            pieces = vectors.of_rows(sources)
            rows = (row for piece in pieces for row in _with_vectors(piece))
            write(Measure("embedding", vector_of(vectors.dimensions), can_fail=True), "embedding", rows)
            return meter.result(first_error=vectors.first_error)

    def search(self, text: str | None, like: Medium | None, top: int = DEFAULT_TOP) -> Result:
        """The score is the cosine. Of rows with equal scores, the earlier comes first."""
        if (text is None) == (like is None) or (text is not None and not text.strip()):
            raise SetupError("give one text after the sources, in quotes, or else --like PICTURE")
        if top < 1:
            raise SetupError(f"top is {top}, but must be at least 1")
        with self._opened() as (sources, vectors, meter, write):
            title, query = _query(text, like, vectors)
            meter.begin(len(sources))
            best = _nearest(vectors.of_rows(sources), query, top, title)
            write(Measure("score", NUMBER), title, best)
            return meter.result(first_error=vectors.first_error)

    @contextlib.contextmanager
    def _opened(
        self,
    ) -> Iterator[tuple[Sources, Vectors, Meter, Callable[[Measure, str, Iterable[AnsweredRow]], None]]]:
        """The workers start only once the sources and the output have proved usable."""
        table = None if self.output is None else TableFile(self.output)
        with contextlib.ExitStack() as stack:
            if table:
                stack.enter_context(table.locked())
                stack.enter_context(table.opened(self.open_backend.shares_state))
            is_shared = table and table.mirror.is_on
            index = stack.enter_context(
                open_journal(table.folder) if table and is_shared else open_index(self.open_backend.settings)
            )
            access = self.open_backend.access(partial(self.open_backend.embedder, is_small=False))
            find_count = partial(counted_pages, index)
            sources = Sources(self.given, self.options, saved_reply=find_count, is_one_pass=True, access=access)
            sources.check_not_output(self.output)
            new_rows = len(sources) - len(index) * index.knows(next(iter(sources)).url)
            embedder = self.open_backend.embedder(is_small=new_rows <= _SMALL_JOB_ROWS)
            meter, self._model_name = Meter(embedder, self.on_progress, len(sources)), embedder.model.name
            yield (
                sources,
                Vectors(embedder, index, meter, job_reader(access)),
                meter,
                partial(self._write, sources, table),
            )

    def _write(
        self, sources: Sources, table: TableFile | None, measure: Measure, title: str, rows: Iterable[AnsweredRow]
    ) -> None:
        keeps_bytes = table.keeps_bytes if table else self.keeps_bytes
        layout = TableLayout(sources, [Question(text=title)], True, False, keeps_bytes, measure=measure)
        layout.model = Path(self._model_name).name
        rows = list(rows) if table and self.sink else rows
        if table:
            table.write(layout, rows)
        if self.sink:
            self.sink(layout, rows)


def _with_vectors(piece: Embedded) -> Iterator[AnsweredRow]:
    for place, (row, vector) in enumerate(zip(piece.rows, piece.vectors, strict=True)):
        error = piece.errors.get(place)
        yield AnsweredRow(row, {0: Answer(row.name, "embedding", error=error, value=None if error else vector)})


def _query(text: str | None, like: Medium | None, vectors: Vectors) -> tuple[str, Matrix]:
    """What the output calls it, and its vector."""
    if text is not None:
        try:
            return text, vectors.of_text(text)
        except RequestError as error:
            raise SetupError(error.message) from None
    [piece] = vectors.of_rows([row_of(like, "the picture", ("image", "video"))])
    if piece.errors:
        raise SetupError(f"--like: {piece.errors[0]}")
    return f"like {piece.rows[0].name}", piece.vectors[0]


def _nearest(pieces: Iterable[Embedded], query: Matrix, top: int, title: str) -> list[AnsweredRow]:
    best: list[tuple[float, int, Row]] = []  # a heap of scores, each with its row's negated place
    seen = failed = 0
    for rows, vectors, errors in pieces:
        for place, error in list(errors.items())[: max(0, _LOGGED_FAILURES - failed)]:
            log.warning("Failed: %s", error if rows[place].name in error else f"{rows[place].name}: {error}")
        scores = np.einsum("rd,d->r", vectors, query)  # Unlike BLAS, it gives equal rows equal bits.
        for place in np.flatnonzero(scores > (best[0][0] if len(best) == top else -np.inf)).tolist():
            if place not in errors:
                entry = round(float(scores[place]), 6), -seen - place, rows[place]
                (heapq.heappushpop if len(best) == top else heapq.heappush)(best, entry)
        seen, failed = seen + len(rows), failed + len(errors)
    ranked = sorted(best, reverse=True)
    return [AnsweredRow(row, {0: Answer(row.name, title, f"{score:.4f}", value=score)}) for score, _, row in ranked]
