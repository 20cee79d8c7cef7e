"""Every question about every row as a request, and the replies as answered rows."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, groupby, repeat
from json.encoder import encode_basestring_ascii as as_json
from typing import Any

from ..cache.schema.keys import canonical
from ..configs.errors import RequestError
from ..configs.settings import Detail, StageName
from ..pipeline.bodies import CHAT_URL
from ..pipeline.requests import Delivery, IndexedRequests, Request, SharedPrefix
from ..pipeline.responses import Json
from ..storage.access import OPEN_ACCESS, Access
from ..storage.reader import MediaReader
from .answers import Answer, AnsweredRow
from .questions import Question
from .rows import Row, RowStore
from .templates import Earlier, Template

# Of half the KV that a worker has at least, the share that a picture's tokens take.
_PICTURE_LOADS = {"low": 1 / 32, "medium": 1 / 14, "high": 1 / 6}
_MAX_ROW_LOAD = 0.5  # so that one row is read while another is answered


def job_reader(access: Access = OPEN_ACCESS) -> MediaReader:
    """For one job's rows. The questions about a picture, and the pages of a document, share one read."""
    return access.reader.for_job()


def request_id(row_id: str, question: Question) -> str:
    """Users' saved replies hold these, so they must stay as they are."""
    return canonical([row_id, *question.identity])


def request_about(row: Row, number: int, route: str, body: Json, reader: MediaReader) -> Request:
    """A row that has a fault and a URL is tried all the same, since it may have a saved answer."""
    fault = RequestError(row.fault, code="media_error") if row.fault and not row.url else None
    return Request(number, None, route, body, row.reader(reader), fault, media_name=row.media[-1].name, noted=row.noted)


def row_load(row: Row, detail: Detail, has_follow_ups: bool = False) -> float:
    """Few rows may be under way if a follow-up is to find their KV still there, or if each holds many frames."""
    if row.kind == "video" and (has_follow_ups or row.times_s):
        return _MAX_ROW_LOAD
    return min(_MAX_ROW_LOAD, len(row.media) * _PICTURE_LOADS[detail]) if has_follow_ups else 0


@dataclass(frozen=True)
class RowRequests(IndexedRequests):
    """They are numbered row by row, and within a row question by question."""

    rows: RowStore
    templates: Sequence[Template]
    detail: Detail
    kinds: Collection[str]  # that the model takes
    delivery: Delivery  # unless there are follow-ups, which cannot wait for a batch to end
    chosen: Iterable[object] | None = None  # for each row, whether it is asked about, unless all are
    reader: MediaReader = field(default_factory=job_reader)

    @cached_property
    def follow_up_count(self) -> int:
        return sum(bool(template.needs) for template in self.templates)

    def index(self) -> Iterator[tuple[int, str, SharedPrefix]]:
        """It puts each `request_id` together from parts, since a million rows must not wait for their first answer."""
        rests = [canonical(template.question.identity[1:])[1:] for template in self.templates]
        branches = [hash((template.question.system, template.question.examples)) for template in self.templates]
        cells = (row.cells for row in self.rows) if any(it.columns for it in self.templates) else repeat({})
        entries: Iterable[Any] = enumerate(zip(self.rows.index(), cells, strict=False))
        entries = entries if self.chosen is None else compress(entries, self.chosen)
        for place, ((row_id, file, part), its_cells) in entries:
            for which, template in enumerate(self.templates):
                id_ = f"[{row_id},{as_json(template.text_about(its_cells))},{rests[which]}"
                yield place * len(self.templates) + which + 1, id_, (file, branches[which], part)

    def __getitem__(self, number: int) -> Request:
        return self._request(number, self.rows[(number - 1) // len(self.templates)].for_model(self.kinds), {})

    def is_follow_up(self, number: int) -> bool:
        return bool(self.templates[(number - 1) % len(self.templates)].needs)

    def follow_ups(self, number: int, reply_to: Callable[[int], Json | None]) -> Iterator[tuple[int, Request | None]]:
        place, which = divmod(number - 1, len(self.templates))
        for later, template in enumerate(self.templates if self.follow_up_count else ()):
            replies = {at: reply_to(number - which + at) for at in template.needs} if which in template.needs else {}
            if replies and all(replies.values()):
                due, row = number - which + later, self.rows[place].for_model(self.kinds)
                yield due, self._follow_up(due, row, template, replies)

    def answered(self, replies: Iterable[Json], details: Sequence[StageName] = ()) -> Iterator[AnsweredRow]:
        """From replies by ascending number. `details` has each row's, where `agree` chose them."""
        for place, its_replies in groupby(replies, lambda reply: (reply["line"] - 1) // len(self.templates)):
            row, answers = self.rows[place].for_model(self.kinds), dict[int, Answer]()
            for reply in its_replies:
                question = self.templates[which := (reply["line"] - 1) % len(self.templates)].about(row.cells, answers)
                answers[which] = Answer.of(row, question, reply, details[place] if details else None)
                if which == len(self.templates) - 1:  # Looking for more would wait for the next row's first reply.
                    break
            yield AnsweredRow(row, answers, place)

    def _follow_up(self, number: int, row: Row, template: Template, replies: dict[int, Any]) -> Request | None:
        if any(
            it["response"] and not it["error"] and "choices" not in it["response"]["body"] for it in replies.values()
        ):
            return self._request(number, row, {})  # A dry run has no answers, and counts every follow-up.
        earlier = {at: Answer.of(row, self.templates[at].question, reply) for at, reply in replies.items()}
        if error := next((answer.error for answer in earlier.values() if answer.error), None):
            return self._request(number, row, {})._replace(fault=RequestError(error))
        return self._request(number, row, earlier) if template.is_asked(earlier) else None

    def _request(self, number: int, row: Row, earlier: Earlier) -> Request:
        """A follow-up's id has `{NAME}` in place of the earlier answer, since the journal needs it sooner."""
        template = self.templates[(number - 1) % len(self.templates)]
        question = template.about(row.cells)
        body = (template.about(row.cells, earlier) if earlier else question).body(row.media, self.detail)
        load = row_load(row, self.detail, bool(self.follow_up_count)) / (len(self.templates) - self.follow_up_count)
        return request_about(row, number, CHAT_URL, body, self.reader)._replace(
            id=request_id(row.id, question), delivery="live" if self.follow_up_count else self.delivery, load=load
        )
