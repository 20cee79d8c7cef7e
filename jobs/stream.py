"""`Pool.ask` and `AskStage`: answers about what a program holds, in order and as they come."""

import contextlib
import logging
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count

from ..configs.settings import Settings
from ..data.answers import Answer
from ..data.questions import Question, Template
from ..data.row_requests import RowRequests, job_reader, request_about
from ..data.rows import Row, RowStore
from ..data.sources.objects import Media, read_now, rows_of
from ..media.pages import PageRanges
from ..pipeline.backends.protocol import Backend
from ..pipeline.bodies import CHAT_URL
from ..pipeline.journal import Journal
from ..pipeline.progress import Meter
from ..pipeline.requests import Request
from ..pipeline.run import run
from .agreement.guarantee import Guarantee
from .agreement.report import summary
from .agreement.rounds import Agreement
from .backends import OpenBackend

log = logging.getLogger(__name__)

_ROWS_A_WORKER = 16  # that are read ahead

Answers = Generator[tuple[Row, Answer], None, None]


def stream_answers(rows: Iterable[Row], templates: Sequence[Template], backend: Backend) -> Answers:
    """Closing the iterator cancels the rows that it has read ahead."""
    waiting, numbers, reader = deque[tuple[Row, Question]](), count(1), job_reader()

    def requests() -> Iterator[Request]:
        for row in rows:
            for question in (template.about(row.cells) for template in templates):
                waiting.append((row._replace(content=None), question))  # The pool holds the bytes while it needs them.
                body = question.body(row.url, row.kind, backend.detail)
                yield request_about(row, next(numbers), CHAT_URL, body, reader)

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
    guarantee: Guarantee | None,
) -> Iterator[Answer]:
    """With a `guarantee`, it takes in all of `media`, and gives its first answer once the last is settled."""
    backend = open_backend()
    rows = chain.from_iterable(read_now(row, pages) for row in rows_of(media, backend.model.kinds))
    templates, record_type = [Template(question, {}) for question in questions], questions[0].record_type
    if guarantee:
        answers = _agreeing(rows, templates, backend, guarantee, open_backend.settings)
    else:
        answers = stream_answers(rows, templates, backend)
    with contextlib.closing(answers):
        for row, answer in answers:
            answer = replace(answer, file=str(row.cells.get("file", row.name)))
            if record_type and answer.answer and not answer.cut:
                answer = replace(answer, value=record_type.model_validate_json(answer.answer))
            yield answer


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
        for row, answers in requests.answered(agreement.replies(), agreement.details):
            yield from ((row, answer) for answer in answers.values())
