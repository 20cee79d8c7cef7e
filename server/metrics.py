"""The stats in Prometheus's format."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ..engine.tasks import MissKind, TileSource, TokenSource
from ..workers.stats import Snapshot

_COUNTERS = [  # a group of the stats, its label, the label's values, and what it counts
    ("requests", "outcome", ("completed", "failed"), "Requests that have ended."),
    ("tiles", "source", get_args(TileSource), "Tiles of answered requests."),
    ("prompt_tokens", "source", get_args(TokenSource), "Prompt tokens of answered requests."),
    ("misses", "cause", get_args(MissKind), "Tiles that were encoded for answered requests."),
    ("other_precisions", "kind", ("tiles", "answers"), "Hits and kept answers that another precision computed."),
    ("templates", "result", ("hits", "misses"), "Lookups of compiled chat templates."),
]


@dataclass(frozen=True)
class Metrics(Collector):
    snapshot: Snapshot

    def collect(self) -> Iterator[Metric]:
        stats = self.snapshot.document()
        for group, label, values, text in _COUNTERS:
            counter = CounterMetricFamily(f"prefill_pool_{group}", text, labels=[label])
            for value in values:
                counter.add_metric([value], stats[group][value])
            yield counter
        for family, name, text, number in [
            (CounterMetricFamily, "items", "Pictures of answered requests.", stats["items"]["total"]),
            (CounterMetricFamily, "item_hits", "Pictures that needed no encoding.", stats["items"]["hits"]),
            (CounterMetricFamily, "redis_errors", "Failed commands and damaged values.", stats["redis"]["errors"]),
            (CounterMetricFamily, "redis_evictions", "Keys that Redis evicted.", stats["redis"]["evictions"]),
            (CounterMetricFamily, "redis_kv_blocks_dropped", "KV not stored.", stats["redis"]["kv_blocks_dropped"]),
            (GaugeMetricFamily, "redis_in_use", "Whether the pool has a Redis.", int(stats["redis"]["in_use"])),
            (GaugeMetricFamily, "redis_up", "Whether Redis answers.", int(stats["redis"]["up"])),
            (GaugeMetricFamily, "redis_bytes", "Redis's memory, or Kvrocks's disk.", stats["redis"]["bytes"]),
            (GaugeMetricFamily, "requests_running", "Requests on a worker.", stats["requests"]["running"]),
            (GaugeMetricFamily, "requests_queued", "Requests in the pool's queue.", stats["requests"]["queued"]),
        ]:
            yield family(f"prefill_pool_{name}", text, number)
        text = "Computed tokens of pictures that other text before them kept from being shared."
        unshared = stats["prompt_tokens"]["text_before_picture"]
        yield CounterMetricFamily("prefill_pool_text_before_picture_tokens", text, unshared)
        # A gauge, since it falls when the measured costs do.
        saved = GaugeMetricFamily("prefill_pool_saved_seconds", "Compute time that the caches saved.", labels=["work"])
        for name, seconds in stats["saved"].items():
            if seconds is not None:
                saved.add_metric([name.removesuffix("_s")], seconds)
        yield saved
        workers = GaugeMetricFamily("prefill_pool_workers", "Workers.", labels=["node", "state"])
        for labels, count in Counter((worker["node"], worker["state"]) for worker in stats["workers"]).items():
            workers.add_metric(labels, count)
        yield workers
        for name, text, histogram in [
            ("queue", "From reaching the pool to reaching a worker.", self.snapshot.queue_time),
            ("time_to_first_token", "From reaching the pool to the end of prefill.", self.snapshot.time_to_first_token),
        ]:
            yield HistogramMetricFamily(f"prefill_pool_{name}_seconds", text, histogram.buckets(), histogram.sum_s)
