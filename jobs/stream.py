"""`Pool.ask`: answers about what a program holds, in order and as they come."""

import contextlib
import logging
import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count

from ..configs.settings import Settings
from ..data.answers import Answer
from ..data.questions import Question
from ..data.row_requests import RowRequests, job_reader, request_about, row_load
from ..data.rows import Row, RowStore
from ..data.sources.objects import Media, read_now, rows_of
from ..data.sources.segments import with_segments
from ..data.templates import Template
from ..media.pages import PageRanges
from ..pipeline.backends.protocol import Backend
from ..pipeline.bodies import CHAT_URL
from ..pipeline.journal import Journal
from ..pipeline.progress import Meter
from ..pipeline.requests import Request
from ..pipeline.run import run
from ..storage.addresses import split_part
from .agreement.guarantee import Guarantee
from .agreement.report import summary
from .agreement.rounds import Agreement
from .backends import OpenBackend

log = logging.getLogger(__name__)

_ROWS_A_WORKER = 16  # that are read ahead

Answers = Generator[tuple[Row, Answer], None, None]


def _streaming(rows: Iterable[Row], templates: Sequence[Template], backend: Backend) -> Answers:
    """Closing the iterator cancels the rows that it has read ahead."""
    waiting, numbers, reader = deque[tuple[Row, Question]](), count(1), job_reader()

    def requests() -> Iterator[Request]:
        for row in rows:
            for question in (template.about(row.cells) for template in templates):
                waiting.append((row._replace(content=None), question))  # The pool holds the bytes while it needs them.
                request = request_about(row, next(numbers), CHAT_URL, question.body(row.media, backend.detail), reader)
                yield request._replace(load=row_load(row, backend.detail) / len(templates))

    window = _ROWS_A_WORKER * backend.workers * len(templates)
    with contextlib.closing(run(requests(), backend, window=window)) as replies:
        for reply in replies:
            row, question = waiting.popleft()
            yield row, Answer.of(row, question, reply)


def ask_objects(
    media: Media,
    questions: Sequence[Question],
    open_backend: OpenBackend,
    pages: PageRanges | None,
    every_s: float | None,
    guarantee: Guarantee | None,
) -> Iterator[Answer]:
    """With a `guarantee`, it takes in all of `media`, and gives its first answer once the last is settled."""
    backend = open_backend()
    items = _with_segments(rows_of(media, backend.model.kinds), every_s or backend.model.video_s)
    rows = chain.from_iterable(read_now(row, pages) for row in items)
    templates, record_type = [Template(question, {}) for question in questions], questions[0].record_type
    if guarantee:
        answers = _agreeing(rows, templates, backend, guarantee, open_backend.settings)
    else:
        answers = _streaming(rows, templates, backend)
    with contextlib.closing(answers):
        for row, answer in answers:
            answer = replace(answer, file=str(row.cells.get("file", row.name)))
            if record_type and answer.answer and not answer.cut:
                answer = replace(answer, value=record_type.model_validate_json(answer.answer))
            yield answer


def _with_segments(rows: Iterable[Row], length_s: float) -> Iterator[Row]:
    """A caller's id gains the segment, as a name does."""
    for whole in rows:
        for row in with_segments([whole], length_s) if length_s < math.inf else [whole]:
            part = split_part(row.name)[1] if row.name != whole.name else ""
            yield row._replace(cells={name: f"{id_}{part}" for name, id_ in row.cells.items()})


def _agreeing(
    rows: Iterable[Row], templates: Sequence[Template], backend: Backend, guarantee: Guarantee, settings: Settings
) -> Answers:
    requests = RowRequests(RowStore(rows), templates, backend.detail, backend.model.kinds, "batch")
    if not requests.rows:
        return
    with Journal(None) as journal:
        (agreement := Agreement(requests, backend, journal, Meter(backend), settings)).reach(guarantee)
        for sentence in summary(agreement.report):
            log.info("%s", sentence)
        for row, answers, _ in requests.answered(agreement.replies(), agreement.details):
            yield from ((row, answer) for answer in answers.values())
