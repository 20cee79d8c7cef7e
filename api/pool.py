"""A pool of workers or a server, for Python programs."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from ..configs.errors import RequestError, SetupError
from ..configs.settings import Detail, load_settings
from ..data.answers import Answer, AnsweredRow
from ..data.questions import GivenQuestion, gather_questions, questions_in
from ..data.sinks.table_layout import TableLayout
from ..data.sources.find import SourceOptions
from ..data.sources.objects import Media, Medium, is_folder
from ..data.sources.segments import check_every
from ..jobs.agreement.guarantee import Guarantee
from ..jobs.ask import Ask
from ..jobs.backends import OpenBackend, backend_for, server_backends
from ..jobs.batch import Name, answer_batch
from ..jobs.convert import Conversion, convert
from ..jobs.embed import DEFAULT_TOP, VectorJob
from ..jobs.stream import ask_objects
from ..media.pages import PageRanges
from ..pipeline.backends.remote import Remote
from ..pipeline.bodies import CHAT_URL
from ..pipeline.progress import OnProgress, Result, in_notebook
from ..pipeline.requests import Request
from ..pipeline.responses import Json
from ..storage.bucket_output import path_or_url
from ..storage.reader import ALLOW_ALL, MediaReader

Schema = dict[str, Any] | type[BaseModel]
Pages = str | Iterable[int]


class Pool:
    """Warm workers, until `close` or the end of a `with` block. It takes any setting as a keyword.

    With `server`, the workers are those of the server at that URL, and of the settings only `model` and `detail` apply.
    """

    def __init__(self, config: Name | None = None, *, server: str | None = None, **settings: Any) -> None:
        flags = settings | {"config": Path(config) if config else None}
        with contextlib.ExitStack() as stack:
            self._workers = ServerConnection(server, flags, stack) if server else OwnWorkers(flags, stack)
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def table(
        self,
        source: Any,
        questions: GivenQuestion | Iterable[GivenQuestion],
        *,
        output: Name | None = None,
        choices: Sequence[str] | None = None,
        max_tokens: int | None = None,
        schema: Schema | None = None,
        system: str | None = None,
        media_column: str | Sequence[str] | None = None,
        encoding: str | None = None,
        pages: Pages | None = None,
        per: str = "page",
        every: float | None = None,
        sample: int | None = None,
        truth: str | None = None,
        wide: bool = False,
        scores: bool = False,
        agree: float | None = None,
        recall: Mapping[str, float] | None = None,
        limit: int | None = None,
        on_progress: OnProgress | None = None,
    ) -> Any:
        """Does what the command `ask` does, and returns its table as a `pyarrow.Table`.

        `source` is what the command takes, or a pandas, Polars or Arrow table, or a list of those. A question is a
        text, a dict with the keys of a `[[question]]`, or the path of a TOML file. With an `output`, the table is
        written there too, and the same call goes on from the answers that are saved beside it.
        With a `truth`, the schema's metadata has the `evaluation` as JSON.
        """
        given = [questions] if isinstance(questions, str | Mapping | os.PathLike) else questions
        given = [Path(it) if isinstance(it, str) and it.endswith(".toml") else it for it in given]
        asked = gather_questions(given, system, choices=choices, max_tokens=max_tokens, schema=schema)
        options = SourceOptions(media_column, pages, encoding, per, every, sample)
        target, goal, tables = path_or_url(output) if output else None, Guarantee.of(agree, recall, asked), list[Any]()
        job = Ask(_as_list(source), asked, target, options, wide, scores, goal, truth, keeps_bytes=True)
        result = job.run(self._workers.open_backend, limit, on_progress or in_notebook(), partial(_collect, tables))
        [table] = tables
        if evaluation := result.stats.get("evaluation"):
            return table.replace_schema_metadata(
                (table.schema.metadata or {}) | {b"evaluation": json.dumps(evaluation)}
            )
        return table

    def embed(
        self,
        source: Any,
        output: Name | None = None,
        *,
        media_column: str | Sequence[str] | None = None,
        encoding: str | None = None,
        pages: Pages | None = None,
        on_progress: OnProgress | None = None,
    ) -> Any:
        """Does what the command `embed` does, and returns its table as a `pyarrow.Table`."""
        job, tables = self._vector_job(source, output, SourceOptions(media_column, pages, encoding), on_progress)
        job.embed()
        return tables[0]

    def search(
        self,
        source: Any,
        text: str | None = None,
        *,
        like: Medium | None = None,
        top: int = DEFAULT_TOP,
        output: Name | None = None,
        media_column: str | Sequence[str] | None = None,
        encoding: str | None = None,
        pages: Pages | None = None,
        on_progress: OnProgress | None = None,
    ) -> Any:
        """Does what the command `search` does, and returns the best rows as a `pyarrow.Table`."""
        job, tables = self._vector_job(source, output, SourceOptions(media_column, pages, encoding), on_progress)
        job.search(text, like, top)
        return tables[0]

    def convert(
        self,
        source: Name | Sequence[Name],
        output: Name,
        *,
        to: str = "md",
        pages: Pages | None = None,
        max_tokens: int | None = None,
        encoding: str | None = None,
        detail: Detail = "high",
        on_progress: OnProgress | None = None,
    ) -> Conversion:
        """Does what the command `convert` does. The pool's model should be one that writes DocTags."""
        options, show = SourceOptions(None, pages, encoding), on_progress or in_notebook("pages")
        return convert(_as_list(source), output, self._workers.open_backend, options, to, max_tokens, detail, show)

    def run(
        self, input: Name, output: Name, *, limit: int | None = None, on_progress: OnProgress | None = None
    ) -> Result:
        """Answers a batch file, keeping whatever `output` already holds for it. Either may be in a bucket."""
        return answer_batch(input, output, self._workers.open_backend, limit, on_progress or in_notebook())

    def ask(
        self,
        media: Media,
        question: str,
        *more_questions: str,
        choices: Sequence[str] | None = None,
        max_tokens: int | None = None,
        system: str | None = None,
        schema: Schema | None = None,
        agree: float | None = None,
        recall: Mapping[str, float] | None = None,
        pages: Pages | None = None,
        every: float | None = None,
    ) -> Iterator[Answer]:
        """One answer for each item and question, in that order.

        `media` is a folder, one item, or any number of items or of pairs `(id, item)`.
        `schema` is a JSON schema, or a pydantic model, whose instance each answer's `value` then is.
        With `agree`, pictures get only the detail that it takes for that share of answers to equal those at the pool's.
        `recall`, such as `{"Yes": 0.9}`, adds that this share of the model's answers of a choice is found.
        With `pages`, such as "all", "1-3,7" or [1, 2], each of those pages of a PDF or TIFF is an item.
        In a folder, all pages are unless `pages` chooses some.
        A video that is longer than the model sees, or than `every` seconds, is an item for each segment.
        """
        check_every(every)
        form = {"choices": choices, "max_tokens": max_tokens, "schema": schema}
        questions = questions_in([{"text": text, **form} for text in (question, *more_questions)], system)
        pages = "all" if pages is None and is_folder(media) else pages
        if (goal := Guarantee.of(agree, recall, questions)) and isinstance(media, Iterator):
            raise SetupError("agree needs all items at once, and an iterator may never end: give list(media)")
        ranges = None if pages is None else PageRanges.of(pages)
        return ask_objects(media, questions, self._workers.open_backend, ranges, every, goal)

    def answer(self, body: dict[str, Any], url: str = CHAT_URL) -> dict[str, Any]:
        """Answers one request body, or raises `RequestError`. Calls from several threads run side by side."""
        return self._workers.answer(url, body)

    def stats(self) -> dict[str, Any]:
        """The stats of the whole pool since it started."""
        return self._workers.stats()

    def restart_workers(self) -> None:
        """Replaces every worker with a fresh one. Redis stays as it is."""
        self._workers.restart()

    def scale(self, workers: int) -> None:
        """Adds or drains workers, during a run too. It returns once that is done, or on a server once it has begun."""
        if workers < 1:
            raise SetupError(f"workers is {workers}, but must be at least 1")
        self._workers.scale(workers)

    def close(self) -> None:
        self._resources.close()

    def _vector_job(
        self, source: Any, output: Name | None, options: SourceOptions, on_progress: OnProgress | None
    ) -> tuple[VectorJob, list[Any]]:
        target, show, tables = path_or_url(output) if output else None, on_progress or in_notebook("items"), list[Any]()
        sink = partial(_collect, tables)
        return VectorJob(_as_list(source), self._workers.open_backend, target, options, show, sink, True), tables


def run(
    input: Name,
    output: Name,
    *,
    limit: int | None = None,
    on_progress: OnProgress | None = None,
    config: Name | None = None,
    **settings: Any,
) -> Result:
    """`Pool.run` on a pool of its own, which starts only once both files have proved usable."""
    with backend_for(settings | {"config": Path(config) if config else None}) as open_backend:
        return answer_batch(input, output, open_backend, limit, on_progress or in_notebook())


def _collect(tables: list[Any], layout: TableLayout, rows: Iterable[AnsweredRow]) -> None:
    from ..data.sinks.parquet import arrow_table  # pyarrow is slow to load

    tables.append(arrow_table(layout.columns, layout.cells(rows)))


def _as_list(source: Any) -> list[Any]:
    return list(source) if isinstance(source, list | tuple) else [source]


class OwnWorkers:
    """Workers that this program has started, or a named pool that it has joined."""

    def __init__(self, flags: dict[str, Any], stack: contextlib.ExitStack) -> None:
        from ..pipeline.backends.pool import Session  # A client of a server has no use for OpenVINO.

        self.session = Session.start(settings := load_settings(**flags), stack)
        self.open_backend = OpenBackend(settings, self.session.backend)

    def answer(self, route: str, body: Json) -> Json:
        pipeline = self.session.pipeline
        try:
            return pipeline.submit(pipeline.prepare(route, body, MediaReader(ALLOW_ALL, Path.cwd()))).result()
        except RequestError:
            pipeline.count(Counter({"requests.failed": 1}))
            raise

    def stats(self) -> Json:
        return self.session.client.snapshot().document()

    def restart(self) -> None:
        self.session.client.restart_workers()

    def scale(self, workers: int) -> None:
        self.session.client.scale(workers, wait=True)


class ServerConnection:
    def __init__(self, url: str, flags: dict[str, Any], stack: contextlib.ExitStack) -> None:
        self._remote = stack.enter_context(contextlib.closing(Remote(url, flags.pop("api_key", None))))
        self.open_backend = server_backends(self._remote, flags)
        self._backend = self.open_backend()  # This finds out at once whether the server is there.

    def answer(self, route: str, body: Json) -> Json:
        request = Request(1, None, route, body)
        response = self._backend.prepare(request, request.reader).send({})
        assert response
        return response.result()

    def stats(self) -> Json:
        return dict(self._remote.call("GET", "/stats"))

    def restart(self) -> None:
        raise SetupError("a server's workers are not restarted from outside: restart the server")

    def scale(self, workers: int) -> None:
        self._remote.call("POST", "/scale", json={"workers": workers})
