"""A pool of workers, for Python programs."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from ..asking.agreement import check_agree
from ..asking.questions import Answer, Question, questions_from
from ..asking.stream import Media, agreeing_answers, stream_answers
from ..configs.errors import RequestError, SetupError
from ..configs.settings import load_settings
from ..media.pages import PageRanges
from ..media.reader import ALLOW_ALL, MediaReader
from ..pipeline.batch import Batch
from ..pipeline.batch_buckets import local_files
from ..pipeline.bodies import CHAT_URL
from ..pipeline.runner import OnProgress, Result
from .session import Session

PathLike = str | os.PathLike[str]

_ITEMS_A_WORKER = 16  # that `ask` holds at once


class Pool:
    """Warm workers, until `close` or the end of a `with` block. Takes any setting as a keyword."""

    def __init__(self, config: PathLike | None = None, **settings: Any) -> None:
        loaded = load_settings(Path(config) if config else None, **settings)
        with contextlib.ExitStack() as stack:
            self._session = Session.start(loaded, stack)
            self._pipeline, self._client = self._session.pipeline, self._session.client
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self, input: PathLike, output: PathLike, *, limit: int | None = None, on_progress: OnProgress | None = None
    ) -> Result:
        """Answers a batch file, keeping whatever `output` already holds for it. Either may be in a bucket."""
        with local_files(input, output) as files, Batch(*files) as batch:
            return self._run(batch, limit, on_progress)

    def ask(
        self,
        media: Media,
        question: str,
        *more_questions: str,
        choices: Sequence[str] | None = None,
        max_tokens: int | None = None,
        system: str | None = None,
        schema: dict[str, Any] | type[BaseModel] | None = None,
        agree: float | None = None,
        pages: str | Iterable[int] | None = None,
    ) -> Iterator[Answer]:
        """One answer for each item and question, in that order.

        `media` is a folder, one item, or any number of items or of pairs `(id, item)`.
        `schema` is a JSON schema, or a pydantic model, whose instance each answer's `value` then is.
        With `agree`, pictures get only the detail that it takes for that share of answers to equal full detail's.
        With `pages`, such as "all", "1-3,7" or [1, 2], each of those pages of a PDF or TIFF is an item.
        In a folder, all pages are unless `pages` chooses some.
        """
        questions = questions_from([question, *more_questions], choices, max_tokens, system, schema)
        model = schema if isinstance(schema, type) else None
        if pages is None and isinstance(media, str | os.PathLike) and os.path.isdir(media):  # noqa: PTH112
            pages = "all"
        ranges = None if pages is None else PageRanges.of(pages)
        if agree is None:
            return self._ask(media, questions, model, ranges)
        check_agree(agree)
        if isinstance(media, Iterator):
            raise SetupError("agree needs all items at once, and an iterator may never end: give list(media)")
        return agreeing_answers(self._pipeline, media, questions, self._window(), model, agree, ranges)

    def answer(self, body: dict[str, Any], url: str = CHAT_URL) -> dict[str, Any]:
        """Answers one request body, or raises `RequestError`. Calls from several threads run side by side."""
        try:
            return self._pipeline.submit(self._pipeline.prepare(url, body, MediaReader(ALLOW_ALL, Path.cwd()))).result()
        except RequestError:
            self._pipeline.count_failure()
            raise

    def stats(self) -> dict[str, Any]:
        """Of the whole pool since it started."""
        return self._client.snapshot().document()

    def restart_workers(self) -> None:
        """Replaces every worker with a fresh one. Redis stays as it is."""
        self._client.restart_workers()

    def scale(self, workers: int) -> None:
        """Adds or drains workers, during a run too, and returns once that is done."""
        if workers < 1:
            raise SetupError(f"workers is {workers}, but must be at least 1")
        self._client.scale(workers, wait=True)

    def close(self) -> None:
        self._resources.close()

    def _ask(
        self,
        media: Media,
        questions: Sequence[Question],
        model: type[BaseModel] | None = None,
        pages: PageRanges | None = None,
    ) -> Iterator[Answer]:
        return stream_answers(self._pipeline, media, questions, self._window(), model, pages)

    def _window(self) -> int:
        return _ITEMS_A_WORKER * max(1, len(self._client.snapshot().workers))

    def _run(self, batch: Batch, limit: int | None, on_progress: OnProgress | None) -> Result:
        return self._session.run(batch, MediaReader(ALLOW_ALL, batch.input_path.absolute().parent), limit, on_progress)


def run(
    input: PathLike,
    output: PathLike,
    *,
    limit: int | None = None,
    on_progress: OnProgress | None = None,
    config: PathLike | None = None,
    **settings: Any,
) -> Result:
    """`Pool.run` on a pool of its own, which starts only once both files have proved usable."""
    with local_files(input, output) as files, Batch(*files) as batch, Pool(config, **settings) as pool:
        return pool._run(batch, limit, on_progress)
