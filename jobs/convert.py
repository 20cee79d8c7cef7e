"""`convert` and `Pool.convert`: from documents to a text file for each."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import psutil

from ..configs.errors import SetupError
from ..configs.settings import Detail, Settings
from ..data.doctags.formats import check_format
from ..data.doctags.page import DEFAULT_MAX_TOKENS, RETRIES, Page, PageQuestion
from ..data.row_requests import RowRequests, job_reader
from ..data.sinks.documents import DocumentFolder, DocumentWriter, FileNames
from ..data.sources.find import SourceOptions, Sources, are_few_pictures
from ..data.templates import Template
from ..pipeline.progress import Meter, OnProgress, Result
from ..pipeline.requests import Delivery
from ..pipeline.run import run
from ..storage.bucket_output import path_or_url
from .backends import OpenBackend, with_user_cache
from .batch import Name
from .journals import hidden_journal, saved_reply

_KINDS = ("image",)
# A long page needs 360 MiB of KV in f32, so the usual pool would hold only two at once.
_KV_BYTES_A_WORKER = 2 << 30
_MAX_KV_BYTES_IN_PROCESS = 6 << 30


@dataclass(frozen=True)
class Conversion(Result):
    """Its progress counts each page once."""

    files: list[str]  # that were written, within the output folder
    incomplete_pages: list[str]
    unwritten: list[str]  # documents that got no file
    mended_pages: list[str]  # that looped, and were read to their end in a retry


def convert(
    given: Sequence[Name],
    output: Name,
    open_backend: OpenBackend,
    options: SourceOptions,
    to: str = "md",
    max_tokens: int | None = None,
    detail: Detail = "high",
    on_progress: OnProgress | None = None,
) -> Conversion:
    """Reads every page, and then again those that loop. A pool's detail is meant for photos, and does not apply."""
    check_format(to)
    folder, question = DocumentFolder(path_or_url(output)), PageQuestion(max_tokens=max_tokens or DEFAULT_MAX_TOKENS)
    with folder.opened(open_backend.shares_state), hidden_journal(folder.state, folder.mirror.is_on) as journal:
        access = open_backend.access(partial(open_backend, None, partial(_with_room_for_pages, False)))
        find_reply = partial(saved_reply, journal, [question])
        sources = Sources(given, options, saved_reply=find_reply, kinds=_KINDS, access=access)
        if sources.manifests:
            raise SetupError("convert takes no manifest: name the documents, or their folder")
        names = FileNames(list(map(str, given)), to, sources.pages)
        rows, writer = sources.rows, DocumentWriter(sources.rows, folder, names.take)
        backend = open_backend(sources.is_small_job, partial(_with_room_for_pages, sources.is_small_job(_KINDS)))
        meter, chosen, counts = Meter(backend, on_progress), [True] * len(rows), None
        for sampling in [{}, *RETRIES]:
            templates = [Template(question.model_copy(update={"sampling": sampling}), {})]
            delivery: Delivery = "live" if are_few_pictures(compress(rows, chosen)) else "batch"
            requests = RowRequests(rows, templates, detail, _KINDS, delivery, chosen, job_reader(access))
            with contextlib.closing(run(requests, backend, journal, meter=meter)) as replies:
                for reply in replies:
                    writer.add(row := rows[reply["line"] - 1], Page.read(row, reply))
            counts = counts or meter.progress
            if not any(chosen := [writer.has_looped(row) for row in rows]):
                break
        writer.finish()
        assert counts
        result = meter.result(unverified=counts.unverified)
    spent = {name: getattr(result.progress, name) for name in ("tiles", "tiles_encoded", "seconds")}
    outcome = writer.files, writer.faulty_pages, writer.unwritten, writer.mended
    return Conversion(replace(counts, **spent), result.stats, *outcome)


def _with_room_for_pages(is_small: bool, settings: Settings) -> Settings:
    """A block of KV takes memory only once it is written to."""
    settings = with_user_cache(settings)
    if settings.kv_cache_bytes or settings.device != "CPU":
        return settings
    is_in_process = settings.in_process or (settings.leaves_workers_open and is_small)
    room_bytes = min(_MAX_KV_BYTES_IN_PROCESS, psutil.virtual_memory().total // 4) if is_in_process else 0
    return settings.model_copy(update={"kv_cache_bytes": max(_KV_BYTES_A_WORKER, room_bytes)})
