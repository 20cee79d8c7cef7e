"""Says what a run would still have to do, and how long this machine would take over it."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice

from ..cache.inventory import Presence
from ..cache.schema.keys import Producer
from ..configs.borrowing import borrowable_encoders
from ..configs.settings import Settings
from ..data.row_requests import RowRequests
from ..engine.costs import DecoderCosts, EncoderCosts, measure_decoder, measure_encoder
from ..engine.devices import DTYPES
from ..models.registry import load_embedding_model, load_model, load_same_model
from ..pipeline.answering import Pipeline, load_template
from ..pipeline.backends.notices import check_kernels
from ..pipeline.backends.pool import Session
from ..pipeline.journal import Journal
from ..pipeline.progress import Meter
from ..pipeline.requests import IndexedRequests
from ..pipeline.responses import Json
from ..storage.bucket_output import path_or_url
from ..workers.local import place_here
from ..workers.redis_access import RedisAccess
from .agreement.forecast import Forecast, likely_share
from .agreement.guarantee import Guarantee
from .agreement.rounds import why_no_gain, why_no_probe
from .ask import Ask
from .backends import with_user_cache
from .batch import Name, opened_batch
from .journals import saved_replies
from .vectors import Vectors, open_index
from .workload import WorkCounter, Workload

_USUAL_ANSWER_TOKENS = 64  # where no earlier answer says otherwise
_SAMPLED_ROWS = 500


@dataclass(frozen=True)
class Estimate:
    work: Workload
    cache_bytes: int  # for all tiles of the work, cached or not
    seconds: float
    longest_s: float  # if every answer runs to its token limit
    forecast: Forecast | None = None  # for a job with `agree`. All the rest is about asking about each row.

    @property
    def likely_s(self) -> float:
        return self.seconds * self.forecast.looks + self.forecast.embedding_s if self.forecast else self.seconds

    def document(self) -> Json:
        counts = {name: round(getattr(self.work, name)) for name in ("requests", "tiles", "tiles_cached")}
        document: Json = counts | {"cache_bytes": self.cache_bytes, "seconds": round(self.seconds, 3)}
        if self.forecast:
            document["agreement"] = {"embeddings": self.forecast.embeddings, "seconds": round(self.likely_s, 3)}
        return document


def estimate(job: Ask | tuple[Name, Name], settings: Settings, limit: int | None, sample: bool) -> Estimate:
    """A batch is given as its input and output."""
    if isinstance(job, Ask):
        dry_run = _DryRun(with_user_cache(settings))
        with job.rehearsal(dry_run.counter.backend) as (requests, journal):
            plain = dry_run.estimate(requests, journal, limit, sample or bool(job.guarantee))
            return replace(plain, forecast=dry_run.forecast(requests, job.guarantee, limit)) if job.guarantee else plain
    with opened_batch(*job) as batch, saved_replies(path_or_url(job[1])) as files, Journal(None, files) as journal:
        return _DryRun(settings).estimate(batch, journal, limit, sample)


class _DryRun:
    """It needs Ray only to ask a named pool for its model and settings."""

    def __init__(self, settings: Settings) -> None:
        began_s = time.monotonic()
        if settings.pool:
            with contextlib.ExitStack() as stack:
                session = Session.join(settings, stack)
            pool, pipeline = session.client.config, session.pipeline
            self._model, self._settings, self._precisions = load_same_model(pool.model), pool.settings, pool.precisions
        else:
            check_kernels(settings)
            self._model, self._settings = load_model(settings.model, settings.weights, settings.revision), settings
            self._precisions = place_here(settings).devices.precisions
            template = load_template(self._model, settings)
            pipeline = Pipeline(self._model, template, settings, self._precisions, None)
        self._loading_s, settings, model = time.monotonic() - began_s, self._settings, self._model
        lent = borrowable_encoders(settings, self._precisions)
        producer = Producer.of(model.id.vision_digest, model.id.language_digest, *self._precisions, *lent)
        caches = Presence(RedisAccess.checked(settings.redis).tier, settings.cache_dir, settings.disk_cache_bytes)
        self.counter = WorkCounter(pipeline, producer, caches.cached_tiles, settings.prefix_cache)

    def estimate(self, requests: IndexedRequests, journal: Journal, limit: int | None, sample: bool) -> Estimate:
        """For the first `limit` requests that have no saved answer. With `sample`, a long job is read only in part."""
        settings, model, work = self._settings, self._model, self.counter.count(requests, journal, limit, sample)
        encoder, decoder = EncoderCosts(), DecoderCosts()
        if work.requests:
            devices = place_here(settings).devices
            decoder = measure_decoder(model, devices.decoder, settings)
            if work.tile_tokens_to_encode:
                encoder = measure_encoder(model, devices.encoder, work.specimens)
        fixed_s = self._loading_s + work.reading_s + _prefill_seconds(work, encoder, decoder)
        expected = {limit: _expected_tokens(work, limit) for limit in work.free_answers}
        at_most = {limit: float(limit or model.context_tokens) for limit in work.free_answers}
        token_bytes = model.family.decoder.input_width * DTYPES[self._precisions.encoder].itemsize
        return Estimate(
            work,
            cache_bytes=round(work.tile_tokens * token_bytes),
            seconds=fixed_s + _decode_seconds(work, expected, decoder, settings.max_running),
            longest_s=fixed_s + _decode_seconds(work, at_most, decoder, settings.max_running),
        )

    def forecast(self, requests: RowRequests, guarantee: Guarantee, limit: int | None) -> Forecast:
        rows = islice(requests.rows, limit and -(-limit // len(requests.templates)))
        places = [place for place, row in enumerate(rows) if row.kind == "image"]
        if reason := why_no_gain(requests, len(places), guarantee):
            return Forecast(1, why_no_gain=reason)
        if why_no_probe(requests, len(places)):
            return Forecast(likely_share(len(places), requests.detail, guarantee, has_probe=False))
        with open_index(self._settings) as index:
            vectors = Vectors(embedder := self.counter.backend.embedder, index, Meter(embedder), requests.reader)
            cached = vectors.cached_share([requests.rows[at] for at in places[:: -(-len(places) // _SAMPLED_ROWS)]])
        new, model = round(len(places) * (1 - cached)), load_embedding_model(self._settings.embedding_model)
        vector_s = measure_encoder(model, place_here(self._settings).devices.encoder, []).token_s if new else 0
        return Forecast(likely_share(len(places), requests.detail, guarantee, has_probe=True), new, new * vector_s)


def _prefill_seconds(work: Workload, encoder: EncoderCosts, decoder: DecoderCosts) -> float:
    encoding_s = work.items_to_decode * encoder.item_s + work.tile_tokens_to_encode * encoder.token_s
    prefill_s = work.items_to_decode * decoder.step_s + work.prefill_tokens * decoder.prefill_token_s
    return encoder.start_s + decoder.start_s + encoding_s + prefill_s


def _decode_seconds(work: Workload, lengths: Mapping[int, float], costs: DecoderCosts, max_running: int) -> float:
    """Running answers share their steps. While tiles are encoded, there is a step after each, however few run."""
    tokens = sum(count * max(0, lengths[limit] - 1) for limit, count in work.free_answers.items())
    steps = max(tokens / max_running, work.tiles - work.tiles_cached) + max(lengths.values(), default=0)
    return min(steps, tokens) * costs.step_s + tokens * costs.decode_token_s


def _expected_tokens(work: Workload, limit: int) -> float:
    if answers := work.earlier_answers[limit]:
        return work.earlier_tokens[limit] / answers
    return min(limit or _USUAL_ANSWER_TOKENS, _USUAL_ANSWER_TOKENS)
