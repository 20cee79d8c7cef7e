"""The backend whose workers this process reaches itself: on Ray, or one engine on a thread."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from ...configs.borrowing import borrowable
from ...configs.errors import SetupError
from ...configs.settings import Settings, is_int8
from ...models.registry import EmbeddingModel, Model, load_embedding_model, load_model, load_same_model
from ...storage.reader import MediaReader
from ...workers.in_process import InProcessPool, start_in_process
from ...workers.protocol import PoolClient
from ..answering import Pipeline, load_template
from ..embeddings import EmbeddingPipeline
from ..nodes import Nodes
from ..progress import Progress
from ..requests import Request
from ..responses import Json
from ..submitting import ModelPipeline, Prepared
from ..templates import ChatTemplate
from ..unverified import PartialCheck
from .notices import Int8Hint, check_kernels, warn_if_int8_is_unused
from .protocol import Backend, Ready

# A run that joins a pool has these for itself.
_OWN_SETTINGS = {"address", "pool", "detail", "chat_template", "served_model_name", "embedding_model", "verbose"}
_OWN_SETTINGS |= {"read_on_nodes"}

T = TypeVar("T")
IsSmall = Callable[[Collection[str]], bool]  # of a job, given the kinds of media that the model takes
_REQUESTS_A_WORKER = 256  # in the pool at once


@dataclass(frozen=True)
class Session:
    client: PoolClient
    pipeline: Pipeline

    @classmethod
    def start(cls, settings: Settings, stack: contextlib.ExitStack, is_small: IsSmall | None = None) -> "Session":
        return cls.join(settings, stack) if settings.pool else cls.launch(settings, stack, is_small)

    @classmethod
    def launch(cls, settings: Settings, stack: contextlib.ExitStack, is_small: IsSmall | None = None) -> "Session":
        began_at_s = time.time()
        check_kernels(settings)
        must_fit = settings.is_on_this_machine and settings.device == "CPU"
        model = load_model(settings.model, settings.weights, settings.revision, must_fit)
        template = load_template(model, settings)
        is_small_job = bool(settings.leaves_workers_open and is_small and is_small(model.family.placeholders))
        client = _launch(settings, model, template.text, stack, is_small_job, began_at_s)
        return cls(client, Pipeline(model, template, settings, client.config.precisions, client))

    @classmethod
    def join(cls, settings: Settings, stack: contextlib.ExitStack) -> "Session":
        from ...workers.client import join_pool

        client = stack.enter_context(join_pool(settings))
        pool, given = client.config, {name: getattr(settings, name) for name in settings.model_fields_set}
        # A pool that borrows from other precisions cannot promise the bits of the one that it computes in.
        is_exact = not borrowable(pool.settings, pool.precisions) and not is_int8(pool.precisions.encoder)
        resolved = pool.precisions.decoder if is_exact else "auto"
        for name in {"model", "weights", "device", "encoder_device", "precision"} & given.keys():
            if given[name] not in (actual := getattr(pool.settings, name), resolved, "auto"):
                raise SetupError(f"{name} is {given[name]!r}, but the pool {settings.pool!r} has {actual!r}")
        if settings.revision not in (None, pool.settings.revision, pool.model.commit):
            raise SetupError(
                f"revision is {settings.revision!r}, but the pool {settings.pool!r} has {pool.model.commit!r}"
            )
        model = load_same_model(pool.model)
        template = load_template(model, settings) if settings.chat_template else ChatTemplate(pool.template)
        merged = pool.settings.model_copy(update={name: given[name] for name in _OWN_SETTINGS & given.keys()})
        return cls(client, Pipeline(model, template, merged, pool.precisions, client))

    def backend(self) -> "PoolBackend":
        return PoolBackend(self.client, self.pipeline)


def start_embedder(settings: Settings, stack: contextlib.ExitStack, is_small: bool) -> Backend:
    """A pool for the embedding model alone, so that the other is neither downloaded nor loaded."""
    if settings.pool:
        return Session.join(settings, stack).backend().embedder
    began_at_s = time.time()
    check_kernels(settings)
    model = load_embedding_model(settings.embedding_model)
    client = _launch(settings, model, "", stack, is_small, began_at_s)
    return PoolBackend(client, EmbeddingPipeline(settings, client.config.precisions, client, model))


def _launch(
    settings: Settings,
    model: Model | EmbeddingModel,
    template: str,
    stack: contextlib.ExitStack,
    is_small: bool,
    began_at_s: float,
) -> PoolClient:
    """A small job runs in this process, unless the settings say anything about workers."""
    client: PoolClient
    if settings.in_process or (settings.leaves_workers_open and is_small):
        client = stack.enter_context(start_in_process(settings, model, template, began_at_s))
    else:
        from ...workers.client import launch_pool  # Ray takes a second to import

        client = stack.enter_context(launch_pool(settings, model.id, template, began_at_s))
    warn_if_int8_is_unused(client.config)
    return client


class PipelineBackend(Backend):
    """All that takes the model but no workers: preparing prompts, and checking saved answers against them."""

    workers, window, readers = 1, 8, 8

    def __init__(self, pipeline: ModelPipeline, send: Callable[[Request, Prepared], Future[Json]]) -> None:
        super().__init__(pipeline.description())
        self._pipeline, self._send = pipeline, send
        self._by_precision = dict(zip(pipeline.precisions, self.model.fingerprints, strict=True))

    def prepare(self, request: Request, reader: MediaReader) -> Ready:
        prepared = self._pipeline.prepare(request.route, request.body, reader)

        def given_by(reply: Json) -> str | None:
            return self._by_precision.get(self._pipeline.answered_at(request, prepared, reply) or "")

        return Ready(lambda _: self._send(request, prepared), prepared.fingerprint, given_by)

    def vouch(self, request: Request, reply: Json, named_by: str | None) -> str | None:
        if named_by:
            return named_by if self._partial_check.fits_readable_media(request, reply) else None
        return self._by_precision.get(self._partial_check.released_at(request, reply) or "")

    def named_in_release(self, request: Request, reply: Json) -> bool:
        return bool(self._partial_check.named_at(request, reply))

    @cached_property
    def embedder(self) -> Backend:
        return PipelineBackend(self._chat_pipeline.embeddings, self._send)

    @cached_property
    def _partial_check(self) -> PartialCheck:
        return PartialCheck(self._chat_pipeline)

    @property
    def _chat_pipeline(self) -> Pipeline:
        assert isinstance(self._pipeline, Pipeline), "an embedding model's backend has no journal, and no embedder"
        return self._pipeline


class PoolBackend(PipelineBackend):
    def __init__(self, client: PoolClient, pipeline: ModelPipeline, job: "_Unfinished | None" = None) -> None:
        super().__init__(pipeline, self._submit)
        self.session = Session(client, pipeline) if isinstance(pipeline, Pipeline) else None
        self._client, self._int8_hint, settings = client, Int8Hint(client.config), pipeline.settings
        self._start, self._unfinished = self._client.snapshot(), job or _Unfinished()
        self.workers = max(1, len(self._start.workers))
        # With room for the pool to grow during the job.
        self.window = _REQUESTS_A_WORKER * max(2 * self.workers, settings.max_workers or 1)
        if not isinstance(client, InProcessPool) if settings.read_on_nodes is None else settings.read_on_nodes:
            self.nodes = Nodes(lambda task, shared: self._unfinished.add(client.submit(task, shared)), pipeline)

    @cached_property
    def embedder(self) -> Backend:
        return PoolBackend(self._client, self._chat_pipeline.embeddings, self._unfinished)

    @property
    def is_stopped(self) -> bool:
        return self._unfinished.is_stopped

    def watch(self, progress: Progress) -> None:
        self._int8_hint.watch(progress)

    def count(self, counts: Counter[str]) -> None:
        self._pipeline.count(counts)
        super().count(counts)

    def stats(self, seconds: float) -> Json:
        self._client.flush()
        return self._client.snapshot().since(self._start, self.counts, seconds).document()

    def stop(self) -> None:
        """Cancels the job's requests, and any that come later, which ends its `run`. It is for any thread."""
        self._unfinished.stop()

    def _submit(self, request: Request, prepared: Prepared) -> Future[Json]:
        # A job's reader keeps what its next requests need. On Ray, a lease would be a second copy of all in flight.
        response = self._pipeline.submit(replace(prepared, leases=()), None, super().count, request.wants_arrays)
        return self._unfinished.add(response)


class _Unfinished:
    """What one job has in the pool."""

    def __init__(self) -> None:
        self._futures, self.is_stopped = set[Future[Any]](), False

    def add(self, future: Future[T]) -> Future[T]:
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        if self.is_stopped:
            future.cancel()
        return future

    def stop(self) -> None:
        self.is_stopped = True
        for future in self._futures.copy():
            future.cancel()
