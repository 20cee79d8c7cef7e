"""One run of `convert`: a survey with one question, here or on a server."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from ..asking.disk_cache import with_user_cache
from ..asking.sources import Sources
from ..asking.survey import Survey
from ..configs.errors import SetupError
from ..configs.settings import Settings, load_settings
from ..converting.binder import Binder
from ..converting.folder import Folder
from ..converting.formats import check_format
from ..converting.journal import Journal
from ..converting.names import FileNames
from ..converting.reading import DEFAULT_MAX_TOKENS, DEFAULT_MODEL, PageQuestion
from ..media.pages import PageRanges
from ..media.reader import ALLOW_ALL, MediaReader
from ..pipeline.bucket_output import path_or_url
from ..pipeline.runner import OnProgress, Result
from .ask_server import answer_on_server, served_model
from .remote import Remote
from .unanswered import Unanswered

_KINDS = ("image",)
# A page reserves KV for its longest answer: 360 MiB in f32, so the usual pool would decode only two pages at once.
_KV_BYTES_A_WORKER = 2 << 30
_MAX_KV_BYTES_IN_PROCESS = 6 << 30


class Conversion:
    """Making it finds most of a user's mistakes."""

    def __init__(
        self, names: Sequence[str], output: str, to: str, pages: str | None, max_tokens: int | None, show: OnProgress
    ) -> None:
        check_format(to)
        sources = Sources.find(names, None, None if pages is None else PageRanges.parse(pages))
        if sources.manifests:
            raise SetupError("convert takes no manifest: name the documents, or their folder")
        self._sources, self._file_names = sources.of_kinds(_KINDS), FileNames(names, to)
        self._question = PageQuestion(max_tokens=max_tokens or DEFAULT_MAX_TOKENS)
        self._folder, self._show = Folder(path_or_url(output)), show
        self._reader = MediaReader(ALLOW_ALL, Path.cwd())

    def here(self, flags: dict[str, Any]) -> tuple[Result, Binder]:
        from ..api.session import Session  # a client of a server has no use for OpenVINO

        settings = self._with_room_for_pages(with_user_cache(_settings(flags)))
        with self._binding("rows.jsonl", flags) as (_, journal, binder), contextlib.ExitStack() as stack:
            session = Session.start(settings, stack, self._sources.is_small_job)
            return session.run(journal, self._reader, None, self._show), binder

    def on_server(self, remote: Remote, flags: dict[str, Any]) -> tuple[Result, Binder]:
        model = served_model(remote, flags | {"model": _settings(flags).model, "config": None})
        if "fingerprint" not in model:
            raise SetupError(f"the server at {remote.url} is too old for convert: upgrade it")
        with self._binding("server-chat-rows.jsonl", flags) as (survey, journal, binder):
            unanswered = Unanswered(survey, journal, None, remote, model, self._reader)
            return answer_on_server(unanswered, self._sources.is_small_job(_KINDS), self._show), binder

    @contextlib.contextmanager
    def _binding(self, rows_name: str, flags: dict[str, Any]) -> Iterator[tuple[Survey, Journal, Binder]]:
        """Only a flag lowers the detail: a setting meant for photos would make pages illegible."""
        survey = Survey(self._sources, [self._question], _settings(flags).detail if flags.get("detail") else "high")
        with tempfile.TemporaryDirectory() as scratch:
            survey.write_requests(requests := Path(scratch, "pages.jsonl"))
            with Journal(requests, self._folder.state / rows_name) as journal:
                yield survey, journal, (binder := Binder(survey, journal, self._folder, self._file_names))
                binder.finish()

    def _with_room_for_pages(self, settings: Settings) -> Settings:
        """A block of KV takes memory only once it is written to."""
        if settings.kv_cache_bytes or settings.device != "CPU":
            return settings
        kv_bytes = _KV_BYTES_A_WORKER
        if settings.in_process or (settings.leaves_workers_open and self._sources.is_small_job(_KINDS)):
            kv_bytes = max(kv_bytes, min(_MAX_KV_BYTES_IN_PROCESS, psutil.virtual_memory().total // 4))
        return settings.model_copy(update={"kv_cache_bytes": kv_bytes})


def _settings(flags: dict[str, Any]) -> Settings:
    settings = load_settings(**flags)
    return settings if "model" in settings.model_fields_set else settings.model_copy(update={"model": DEFAULT_MODEL})
