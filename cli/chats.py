"""Asks a server about a few pictures in plain chat requests, which spares the start of a job."""

import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from multiprocessing.pool import ThreadPool

from ..configs.errors import RequestError, SetupError
from ..pipeline.batch import Batch
from ..pipeline.batch_output import answered_row, failed_row
from ..pipeline.bodies import CHAT_URL
from ..pipeline.responses import Json
from ..pipeline.runner import OnProgress, Progress, Result
from ..workers.stats import Histogram, Snapshot
from .remote import Remote
from .unanswered import Request

_MAX_AT_ONCE = 32


def as_chats(requests: Sequence[Request], batch: Batch, remote: Remote, model: Json, on_progress: OnProgress) -> Result:
    """Gives each request a row in `batch`, as soon as its answer arrives."""
    progress, counts = Progress(len(requests)), Counter[str]()
    start, started_s = server_snapshot(remote), time.monotonic()
    # Half of the server's queue is left to others. These threads, unlike an executor's, do not hold up a Ctrl-C.
    with ThreadPool(max(1, min(_MAX_AT_ONCE, model["max_queued_requests"] // 2))) as threads:
        for row, row_counts in threads.imap_unordered(partial(_answer, remote, model), requests):
            batch.write(row)
            counts.update(row_counts)
            on_progress(progress := progress._after(row, time.monotonic() - started_s))
    return Result(progress, server_snapshot(remote).since(start, counts, progress.seconds).document())


def _answer(remote: Remote, model: Json, request: Request) -> tuple[Json, dict[str, int]]:
    """Its row, and what it adds to the stats."""
    try:
        response, counts = remote.answer(CHAT_URL, request.body)
    except RequestError as error:
        return failed_row(request.line, request.custom_id, error), {"requests.failed": 1}
    if response.get("system_fingerprint") != model["fingerprint"]:
        raise SetupError(f"the model at {remote.url} has changed during the run: run again")
    row = answered_row(request.line, request.custom_id, response, request.fingerprint)
    return row | {"line_fingerprint": request.line_fingerprint}, counts


def server_snapshot(remote: Remote) -> Snapshot:
    """What a run's stats take from the whole pool's, read back from their document."""
    stats = remote.call("GET", "/stats")
    redis = stats["redis"]
    info = {"used_memory": redis["bytes"], "maxmemory": redis["max_bytes"], "evicted_keys": redis["evictions"]}
    return Snapshot(
        counts=Counter({"redis.errors": redis["errors"], "disk.errors": stats["disk"]["errors"]})
        + Counter({"redis.kv_blocks_dropped": redis.get("kv_blocks_dropped", 0)}),
        running=0,
        queued=0,
        redis=info if redis["up"] else None,
        startup_s=stats["seconds"]["startup"],
        serving_s=stats["seconds"]["serving"],
        workers=stats["workers"],
        notices=stats["notices"],
        queue_time=Histogram(),
        time_to_first_token=Histogram(),
    )
