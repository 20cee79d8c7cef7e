"""One run of `convert`: a survey with one question, here or on a server."""

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil

from ..asking.disk_cache import with_user_cache
from ..asking.listing import Listing
from ..asking.sources import Sources
from ..asking.survey import Survey
from ..configs.errors import SetupError
from ..configs.settings import Settings, load_settings
from ..converting.binder import Binder
from ..converting.folder import Folder
from ..converting.formats import check_format
from ..converting.journal import Journal
from ..converting.names import FileNames
from ..converting.reading import DEFAULT_MAX_TOKENS, DEFAULT_MODEL, RETRIES, PageQuestion
from ..media.page_ranges import PageRanges
from ..media.reader import ALLOW_ALL, MediaReader
from ..pipeline.bucket_output import path_or_url
from ..pipeline.runner import OnProgress, Result
from .ask_rounds import added_stats
from .ask_server import answer_on_server, served_model
from .remote import Remote
from .unanswered import Unanswered

_KINDS = ("image",)
# A long page needs 360 MiB of KV in f32, so the usual pool would hold only two at once.
_KV_BYTES_A_WORKER = 2 << 30
_MAX_KV_BYTES_IN_PROCESS = 6 << 30


class Conversion:
    """Making it finds most of a user's mistakes."""

    def __init__(
        self,
        names: Sequence[str],
        output: str,
        to: str,
        pages: str | None,
        max_tokens: int | None,
        show: OnProgress,
        encoding: str | None,
    ) -> None:
        check_format(to)
        wanted = None if pages is None else PageRanges.parse(pages)
        sources = Sources.find(names, None, wanted, encoding=encoding)
        if sources.manifests:
            raise SetupError("convert takes no manifest: name the documents, or their folder")
        self._sources, self._file_names = sources.of_kinds(_KINDS), FileNames(names, to, wanted)
        self._max_tokens = max_tokens or DEFAULT_MAX_TOKENS
        self._folder, self._show = Folder(path_or_url(output)), show
        self._reader = MediaReader(ALLOW_ALL, Path.cwd())

    def here(self, flags: dict[str, Any]) -> tuple[Result, Binder]:
        from ..api.session import Session  # a client of a server has no use for OpenVINO

        settings = self._with_room_for_pages(with_user_cache(_settings(flags)))
        with contextlib.ExitStack() as stack:
            # The pool starts only once the first journal is locked, and serves the retries too.
            session = cache(partial(Session.start, settings, stack, self._sources.is_small_job))
            return self._read(
                "rows.jsonl", flags, lambda pages, _: session().run(pages, self._reader, None, self._show)
            )

    def on_server(self, remote: Remote, flags: dict[str, Any]) -> tuple[Result, Binder]:
        model = served_model(remote, flags | {"model": _settings(flags).model, "config": None})
        if "fingerprint" not in model:
            raise SetupError(f"the server at {remote.url} is too old for convert: upgrade it")

        def answer(journal: Journal, prefix: str) -> Result:
            unanswered = Unanswered(journal.survey, journal, None, remote, model, self._reader)
            return answer_on_server(unanswered, journal.survey.sources.is_small_job(_KINDS), self._show, prefix)

        return self._read("server-chat-rows.jsonl", flags, answer)

    def _read(
        self, rows_name: str, flags: dict[str, Any], answer: Callable[[Journal, str], Result]
    ) -> tuple[Result, Binder]:
        """Reads every page, and then again those that loop. Each round has a prefix for the files that it saves."""
        # Only a flag lowers the detail: a setting meant for photos would make pages illegible.
        detail = _settings(flags).detail if flags.get("detail") else "high"
        binder, sources, results = Binder(self._sources, self._folder, self._file_names.take), self._sources, []
        with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as journals:
            for retry, sampling in enumerate([{}, *RETRIES]):
                prefix = f"retry-{retry}-" if retry else ""
                survey = Survey(sources, [PageQuestion(max_tokens=self._max_tokens, sampling=sampling)], detail)
                requests, rows = Path(scratch, f"{prefix}pages.jsonl"), self._folder.state / (prefix + rows_name)
                results.append(answer(journals.enter_context(Journal(survey, requests, rows, binder.add)), prefix))
                if not (sources := Sources(Listing(binder.looped()))):
                    break
            binder.finish()
        return _together(results), binder

    def _with_room_for_pages(self, settings: Settings) -> Settings:
        """A block of KV takes memory only once it is written to."""
        if settings.kv_cache_bytes or settings.device != "CPU":
            return settings
        kv_bytes = _KV_BYTES_A_WORKER
        if settings.in_process or (settings.leaves_workers_open and self._sources.is_small_job(_KINDS)):
            kv_bytes = max(kv_bytes, min(_MAX_KV_BYTES_IN_PROCESS, psutil.virtual_memory().total // 4))
        return settings.model_copy(update={"kv_cache_bytes": kv_bytes})


def _together(rounds: Sequence[Result]) -> Result:
    """Counts each page once, and the time and stats of all rounds."""
    first, *retries = rounds
    seconds = sum(result.progress.seconds for result in rounds)
    stats = added_stats([result.stats for result in rounds if result.stats]) if retries else first.stats
    return Result(replace(first.progress, seconds=seconds), stats)


def _settings(flags: dict[str, Any]) -> Settings:
    settings = load_settings(**flags)
    return settings if "model" in settings.model_fields_set else settings.model_copy(update={"model": DEFAULT_MODEL})
