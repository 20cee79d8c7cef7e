"""`ask` and `Pool.table`: from sources and questions to a table."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ByteSize

from ..configs.errors import RequestError, SetupError
from ..configs.settings import StageName
from ..data.answers import AnsweredRow
from ..data.media_note import hidden_folder
from ..data.questions import Question
from ..data.records import Records
from ..data.row_requests import RowRequests, job_reader
from ..data.sinks.table_file import TableFile
from ..data.sinks.table_layout import TableLayout, names_of
from ..data.sources.find import SourceOptions, Sources
from ..data.templates import templates_of
from ..data.truth import truths_of
from ..media.pictures import Picture
from ..pipeline.backends.protocol import Backend
from ..pipeline.journal import Journal
from ..pipeline.progress import Meter, OnProgress, Result
from ..pipeline.requests import Delivery
from ..pipeline.responses import Json
from ..pipeline.run import run
from ..storage.access import OPEN_ACCESS, Access
from ..storage.reader import is_local
from .agreement.guarantee import Guarantee
from .agreement.rounds import Agreement
from .backends import OpenBackend, with_user_cache
from .batch import check_limit
from .evaluation import Evaluation
from .journals import hidden_journal, reply_files, saved_reply

log = logging.getLogger(__name__)

Sink = Callable[[TableLayout, Iterable[AnsweredRow]], object]
_SAMPLED_FILES = 32
_SMALL_PIXELS = 512  # along the longer edge: one tile holds all of such a picture


@dataclass
class Ask:
    given: Sequence[object]  # the sources, as the user gave them
    questions: Sequence[Question]
    output: Path | str | None = None  # Text is the URL of an object. Without one, nothing is saved for a rerun.
    options: SourceOptions = SourceOptions()  # noqa: RUF009 (it is frozen)
    wide: bool = False
    scores: bool = False
    guarantee: Guarantee | None = None  # With one, rows get cheaper looks than the backend's detail.
    truth: str | None = None  # the column with the right answers, for the questions that name none
    keeps_bytes: bool = False  # whether the sink can hold the media that a manifest has as bytes
    _sources: Sources | None = None

    def __post_init__(self) -> None:
        if self._ending == ".html" and (self.wide or self.scores):
            raise SetupError("--wide and --scores give columns, which a gallery lacks: name another output")
        self._records = Records(self.questions) if self.options.per == "document" else None
        self._asked = self._records.asked if self._records else self.questions
        if self._records and self.guarantee:
            raise SetupError("--agree does not go with --per document, which weighs each page's own probabilities")

    def run(
        self,
        open_backend: OpenBackend,
        limit: int | None = None,
        on_progress: OnProgress | None = None,
        sink: Sink | None = None,
    ) -> Result:
        """`sink` gets the rows as they come, or after the output if there is one."""
        check_limit(limit)
        table = None if self.output is None else TableFile(self.output)
        with (
            table.opened(open_backend.shares_state) if table else contextlib.nullcontext(),
            hidden_journal(table.folder, table.mirror.is_on) if table else hidden_journal(None) as journal,
        ):
            sources, layout = self._read(journal, open_backend.access(partial(open_backend, None, with_user_cache)))
            backend = open_backend(sources.is_small_job, with_user_cache)
            requests, meter, first = self._requests(backend), Meter(backend, on_progress), dict[str, Any]()
            evaluation, layout.model = (
                Evaluation(self._truths, layout.names, bool(self._records)),
                Path(backend.model.name).name,
            )
            agreement = self.guarantee and Agreement(requests, backend, journal, meter, open_backend.settings)
            if agreement and self.guarantee:
                agreement.reach(self.guarantee, limit)
            elif journal.is_empty:
                advise(requests, backend)
            details = agreement.details if agreement else ()
            replies = agreement.replies() if agreement else run(requests, backend, journal, meter=meter, limit=limit)
            with contextlib.closing(replies):
                rows = evaluation.scoring(_noting_faults(self._rows(requests, replies, details), first))
                if table:
                    table.write(layout, rows)
                    rows = self._rows(requests, (agreement or journal).replies(), details)
                if sink:
                    sink(layout, rows)
            result = agreement.result(**first) if agreement else meter.result(**first)
            return replace(result, stats=result.stats | {"evaluation": evaluation.report()}) if self._truths else result

    @contextlib.contextmanager
    def rehearsal(self, backend: Backend) -> Iterator[tuple[RowRequests, Journal]]:
        """The job's requests, and a journal that has its saved answers but writes nothing."""
        with Journal(None, [] if self.output is None else reply_files(hidden_folder(self.output))) as journal:
            self._read(journal, OPEN_ACCESS)
            yield self._requests(backend), journal

    @property
    def _ending(self) -> str:
        return Path(self.output or "").suffix.lower()

    def _read(self, journal: Journal, access: Access) -> tuple[Sources, TableLayout]:
        """This finds most of a user's mistakes."""
        find_reply = partial(saved_reply, journal, self._asked)
        sources = self._sources = self._sources or Sources(
            self.given, self.options, saved_reply=find_reply, access=access
        )
        sources.check_not_output(self.output)
        tables = {manifest.name: manifest.columns for manifest in sources.manifests}
        self._templates = templates_of(self._asked, tables)
        if sources.file_count and (filled := [column for template in self._templates for column in template.columns]):
            file = sources.rows[0].name
            raise SetupError(f"a question has {{{filled[0]}}}, but {file} is in no manifest: ask about it apart")
        keeps_bytes = self._ending == ".parquet" or (self.keeps_bytes and not self.output)
        names = names_of(self.questions, columns := list(sources.columns))
        self._truths = truths_of(self.questions, names, self.truth, columns, sources.rows)
        wide = self.wide or (bool(self._records) and self._ending != ".html")
        folders, details = any(truth.column is None for truth in self._truths.values()), bool(self.guarantee)
        return sources, TableLayout(sources, self.questions, wide, self.scores, keeps_bytes, details, folders=folders)

    def _rows(
        self, requests: RowRequests, replies: Iterable[Json], details: Sequence[StageName]
    ) -> Iterator[AnsweredRow]:
        rows = requests.answered(replies, details)
        return self._records.of(requests.rows, rows) if self._records else rows

    def _requests(self, backend: Backend) -> RowRequests:
        sources, kinds = self._sources, backend.model.kinds
        assert sources is not None
        sources.check_taken(kinds)
        sources.settle(backend.model.video_s)
        delivery: Delivery = "live" if sources.is_small_job(kinds) else "batch"
        return RowRequests(
            sources.rows, self._templates, backend.detail, kinds, delivery, reader=job_reader(sources.access)
        )


def _noting_faults(rows: Iterable[AnsweredRow], noted: dict[str, Any]) -> Iterator[AnsweredRow]:
    """Names the first failed and the first cut answer by file, since the user has seen no lines."""
    noted["cut"] = 0
    for row in rows:
        for answer in row.answers.values():
            if answer.error:
                noted.setdefault("first_error", f"{answer.file}: {answer.error}")
            if answer.cut:
                noted.setdefault("first_cut", f"{answer.file}: {answer.question}")
                noted["cut"] += 1
        yield row


def advise(requests: RowRequests, backend: Backend) -> None:
    """Warns, from a sample of the files, of what would waste hours. A server's operator chooses its settings."""
    if not backend.session:
        return
    pipeline, settings, count = backend.session.pipeline, backend.session.client.config.settings, len(requests.rows)
    places, sampled_bytes, enlarged = range(0, count, -(-count // _SAMPLED_FILES)), 0, 0
    for place in places:
        row, request = requests.rows[place], requests[place * len(requests.templates) + 1]
        if not request.fault and (is_local(row.url) or row.url.startswith("data:")):  # A download is too slow for this.
            with contextlib.suppress(RequestError):  # Its row will say so.
                prepared = pipeline.prepare(request.route, request.body, request.reader)
                sampled_bytes += pipeline.embedding_bytes(prepared)
                span = prepared.tasks[0].prompt.spans[-1]
                if row.kind == "image" and span.layout.tiles > 1:
                    enlarged += max(Picture(prepared.media[span.digest], row.name).size) <= _SMALL_PIXELS
    if enlarged > len(places) / 2:
        log.warning("Most of these pictures would fit one tile, but are enlarged to many: --detail low is far quicker.")
    if settings.cache_dir and (needed := sampled_bytes * count // len(places)) > (cap := settings.disk_cache_bytes):
        log.warning(
            "These files need about %s of cache, but its cap is %s. It keeps the first that fit; as for the rest, "
            "a later question will encode them again. Raise PREFILL_POOL_DISK_CACHE_BYTES, or use --detail low.",
            *(ByteSize(size).human_readable(decimal=True, separator=" ") for size in (needed, cap)),
        )
