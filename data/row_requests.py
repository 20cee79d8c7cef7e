"""Every question about every row as a request, and the replies as answered rows."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, groupby, repeat
from json.encoder import encode_basestring_ascii as as_json
from pathlib import Path
from typing import Any

from ..cache.schema.keys import canonical
from ..configs.errors import RequestError
from ..configs.settings import Detail, StageName
from ..pipeline.bodies import CHAT_URL
from ..pipeline.requests import Delivery, IndexedRequests, Request, SharedPrefix
from ..pipeline.responses import Json
from ..storage.reader import ALLOW_ALL, MediaReader
from .answers import Answer, AnsweredRow
from .questions import Question, Template
from .rows import Row, RowStore


def job_reader() -> MediaReader:
    """For one job's rows. The questions about a picture, and the pages of a document, share one read."""
    return MediaReader(ALLOW_ALL, Path.cwd()).for_job()


def request_id(row_id: str, question: Question) -> str:
    """Users' saved replies hold these, so they must stay as they are."""
    return canonical([row_id, *question.identity])


def request_about(row: Row, number: int, route: str, body: Json, reader: MediaReader) -> Request:
    """A row that has a fault and a URL is tried all the same, since it may have a saved answer."""
    fault = RequestError(row.fault, code="media_error") if row.fault and not row.url else None
    return Request(number, None, route, body, row.reader(reader), fault, media_name=row.name)


@dataclass(frozen=True)
class RowRequests(IndexedRequests):
    """They are numbered row by row, and within a row question by question."""

    rows: RowStore
    templates: Sequence[Template]
    detail: Detail
    kinds: Collection[str]  # that the model takes
    delivery: Delivery
    chosen: Iterable[object] | None = None  # for each row, whether it is asked about, unless all are
    reader: MediaReader = field(default_factory=job_reader)

    def index(self) -> Iterator[tuple[int, str, SharedPrefix]]:
        """It puts each `request_id` together from parts, since a million rows must not wait for their first answer."""
        rests = [canonical(template.question.identity[1:])[1:] for template in self.templates]
        branches = [hash(template.question.system) for template in self.templates]
        cells = (row.cells for row in self.rows) if any(it.columns for it in self.templates) else repeat({})
        entries: Iterable[Any] = enumerate(zip(self.rows.index(), cells, strict=False))
        entries = entries if self.chosen is None else compress(entries, self.chosen)
        for place, ((row_id, file, page), its_cells) in entries:
            for which, template in enumerate(self.templates):
                id_ = f"[{row_id},{as_json(template.text_about(its_cells))},{rests[which]}"
                yield place * len(self.templates) + which + 1, id_, (file, branches[which], page)

    def __getitem__(self, number: int) -> Request:
        place, which = divmod(number - 1, len(self.templates))
        row = self.rows[place].for_model(self.kinds)
        question = self.templates[which].about(row.cells)
        request = request_about(row, number, CHAT_URL, question.body(row.url, row.kind, self.detail), self.reader)
        return request._replace(id=request_id(row.id, question), delivery=self.delivery)

    def answered(self, replies: Iterable[Json], details: Sequence[StageName] = ()) -> Iterator[AnsweredRow]:
        """From replies by ascending number. `details` has each row's, where `agree` chose them."""
        for place, its_replies in groupby(replies, lambda reply: (reply["line"] - 1) // len(self.templates)):
            row, answers = self.rows[place].for_model(self.kinds), {}
            for reply in its_replies:
                question = self.templates[which := (reply["line"] - 1) % len(self.templates)].about(row.cells)
                answers[which] = Answer.of(row, question, reply, details[place] if details else None)
                if which == len(self.templates) - 1:  # Looking for more would wait for the next row's first reply.
                    break
            yield AnsweredRow(row, answers)
