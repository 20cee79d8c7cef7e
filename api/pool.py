"""Joins a pipeline to a pool of workers."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..configs.errors import RequestError, SetupError
from ..configs.settings import load_settings
from ..models.registry import load_model
from ..pipeline.answering import Pipeline, load_template
from ..pipeline.batch import Batch
from ..pipeline.bodies import CHAT_URL
from ..pipeline.media import ALLOW_ALL, MediaReader
from ..pipeline.runner import Progress, Runner
from ..workers.client import call
from ..workers.launch import launch_pool

PathLike = str | os.PathLike[str]
OnProgress = Callable[[Progress], object]

_LINES_A_WORKER = 256  # in the pool at once


@dataclass(frozen=True)
class Result:
    progress: Progress
    stats: dict[str, Any]  # of this run alone


class Pool:
    """Warm workers, until `close` or the end of a `with` block. Takes any setting as a keyword."""

    def __init__(self, config: PathLike | None = None, **settings: Any) -> None:
        began_at_s = time.time()
        self._settings = load_settings(Path(config) if config else None, **settings)
        model = load_model(self._settings.model)
        template = load_template(model, self._settings)
        with contextlib.ExitStack() as stack:
            self._client = stack.enter_context(launch_pool(self._settings, model.id, began_at_s))
            self._pipeline = Pipeline(model, template, self._settings, self._client.blueprint.precision, self._client)
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self, input: PathLike, output: PathLike, *, limit: int | None = None, on_progress: OnProgress | None = None
    ) -> Result:
        """Answers a batch file, keeping whatever `output` already holds for it."""
        with Batch(Path(input), Path(output)) as batch:
            return self._run(batch, limit, on_progress)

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
        call(self._client.actor.restart_workers.remote())

    def close(self) -> None:
        self._resources.close()

    def _run(self, batch: Batch, limit: int | None, on_progress: OnProgress | None) -> Result:
        if limit is not None and limit < 1:
            raise SetupError(f"limit is {limit}, but must be at least 1")
        start, counts_before = self._client.snapshot(), self._client.own_counts.copy()
        reader = MediaReader(ALLOW_ALL, batch.input_path.absolute().parent)
        progress = Runner(batch, self._pipeline, reader, _LINES_A_WORKER * len(start.workers)).run(limit, on_progress)
        call(self._client.actor.flush.remote())
        share = self._client.snapshot().since(start, self._client.own_counts - counts_before, progress.seconds)
        return Result(progress, share.document())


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
    with Batch(Path(input), Path(output)) as batch, Pool(config, **settings) as pool:
        return pool._run(batch, limit, on_progress)
