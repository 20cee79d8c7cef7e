"""Which of a survey's lines a server has yet to answer. Only this side has the saved rows, so it checks them."""

import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, islice
from typing import NamedTuple

from ..asking.items import Item
from ..asking.survey import Survey
from ..cache.keys import canonical, digest
from ..media.addresses import page_url
from ..media.corrections import correction_of, corrections_by_name
from ..media.reader import MediaReader, is_local, media_name
from ..pipeline.batch import Batch
from ..pipeline.released_answers import was_cut_early, with_literal_choices
from ..pipeline.responses import Json
from ..pipeline.runner import Progress, Result
from ..pipeline.unverified import unverified_notice
from .remote import Remote
from .uploads import Upload

log = logging.getLogger(__name__)

_READERS = 8  # threads that read, download and hash
_FINGERPRINT_KIND = "chat on a server"


class Request(NamedTuple):
    line: int
    custom_id: str | None
    body: Json
    fingerprint: str
    line_fingerprint: str  # with the file's name in place of its bytes


def accepted_fingerprints(model: Json) -> list[str]:
    """A server's own, and those that it would have at the precisions whose answers it accepts."""
    return [model["fingerprint"], *model.get("equivalent_fingerprints", [])]


def _marks_of_correction(upload: Upload) -> Json:
    """A field that servers ignore. With it, neither a saved row nor a batch from before the correction matches."""
    correction = correction_of(upload.data or b"")
    return {"metadata": {"correction": correction}} if correction else {}


@dataclass
class Unanswered:
    """Iterate once. It uploads only the media that its requests need, from the bytes that their fingerprints cover."""

    survey: Survey
    batch: Batch
    limit: int | None  # Only this many of the first lines count.
    remote: Remote
    model: Json  # as /v1/models gives it
    reader: MediaReader
    chosen: Iterable[object] | None = None  # for each item, whether the batch has its lines, if not all do
    kept: int = 0
    unverified: int = 0  # of those kept: their media could not be read
    _borrowed: int = 0  # of those kept: they are of another precision than the server's
    _first_fault: str = ""

    def __iter__(self) -> Iterator[Request]:
        lines, detail = islice(self.batch.indexed_lines(by_kin=False), self.limit), self.survey.detail
        for item, upload in self._uploads():
            url, marks = None, _marks_of_correction(upload)
            content = page_url(upload.file_id, upload.page) if upload.page else upload.file_id
            for asked, line in zip(self.survey.about(item), lines, strict=False):
                sent = asked.question.body(content, item.kind, detail) | marks
                named, corrections = asked.question.body(item.name, item.kind, detail), corrections_by_name(item.name)
                fingerprint, by_name = self._fingerprint(sent), self._fingerprint(named, *corrections)
                row = self.batch.earlier_row(line) if line.answered_as else None
                if row and upload.fault and (system := self._saved_on(row, "line_fingerprint", named, *corrections)):
                    self.kept, self.unverified = self.kept + 1, self.unverified + 1
                    self._first_fault = self._first_fault or upload.fault
                elif (
                    row
                    and (system := self._saved_on(row, "fingerprint", sent))
                    and not was_cut_early(sent, row["response"]["body"])
                ):
                    self.kept += 1
                else:
                    url = url or upload.send(self.remote)
                    body = asked.question.body(url, item.kind, detail) | marks
                    yield Request(line.number, self.batch.read(line).custom_id, body, fingerprint, by_name)
                    continue
                self._borrowed += system != self.model["fingerprint"]

    def within_whole(self, progress: Progress) -> Progress:
        return replace(progress, total=self.batch.total, kept=self.kept, unverified=self.unverified)

    def finish(self, result: Result) -> Result:
        self.batch.finish()
        stats = result.stats
        if self._borrowed:
            stats = stats | {"other_precisions": stats.get("other_precisions", {}) | {"answers": self._borrowed}}
        if self.unverified:
            log.warning("%s", notice := unverified_notice(self.unverified, self._first_fault))
            stats = stats | {"notices": [*stats.get("notices", []), notice]}
        return Result(self.within_whole(result.progress), stats)

    def _uploads(self) -> Iterator[tuple[Item, Upload]]:
        sources = self.survey.sources if self.chosen is None else compress(self.survey.sources, self.chosen)
        items = islice(sources, self.survey.items_within(self.limit))
        read = partial(_read, self.reader.for_job())  # The pages of one document share one read.
        with ThreadPoolExecutor(_READERS, "reader") as threads:
            while some := list(islice(items, _READERS)):
                yield from zip(some, threads.map(read, some), strict=True)

    def _fingerprint(self, body: Json, *corrections: str) -> str:
        return digest(_FINGERPRINT_KIND, self.model["fingerprint"], canonical(body), *corrections)

    def _saved_on(self, row: Json, field: str, body: Json, *corrections: str) -> str | None:
        """The fingerprint of the server whose answer to `body` the row holds, if that answer stands for this server."""
        for form in map(canonical, filter(None, [body, with_literal_choices(body, row["response"]["body"])])):
            for system in accepted_fingerprints(self.model):
                if row.get(field) == digest(_FINGERPRINT_KIND, system, form, *corrections):
                    return system
        return None


def _read(reader: MediaReader, item: Item) -> Upload:
    upload = Upload.read(item.url, reader)
    return upload if is_local(item.url) else replace(upload, url=media_name(item.url))
