"""Has any number of rows encoded, for `cache warm` and `cache export`."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator

from ..configs.errors import SetupError
from ..configs.settings import MIB, Settings
from ..data.answers import error_of
from ..data.row_requests import job_reader, request_about
from ..data.rows import Row
from ..pipeline.backends.protocol import Backend
from ..pipeline.bodies import ENCODE_URL
from ..pipeline.progress import Meter
from ..pipeline.requests import Request
from ..pipeline.responses import Json
from ..pipeline.run import run
from .backends import with_user_cache

log = logging.getLogger(__name__)

_ROWS_A_WORKER = 16  # at once
_MAX_ROWS_AT_ONCE = 512
_CACHE_WAITS_S = (0.5, 2, 4)  # before each further try of a row that the caches do not take


def encode(
    rows: Iterable[Row], backend: Backend, meter: Meter | None = None, as_arrays: bool = False
) -> Generator[tuple[Row, Json | None], None, None]:
    """Each row in turn with its response, or with None if it failed, which the log then says.

    Caches that take nothing end the job, whose work would all be lost.
    """
    waiting, reader = deque[Row](), job_reader()

    def requests() -> Iterator[Request]:
        for number, row in enumerate(rows, 1):
            waiting.append(row := row.for_model(backend.model.kinds))
            yield request(row, number)

    def request(row: Row, number: int) -> Request:
        body = encode_body(row, backend, as_arrays)
        return request_about(row, number, ENCODE_URL, body, reader)._replace(wants_arrays=as_arrays)

    window = min(_MAX_ROWS_AT_ONCE, _ROWS_A_WORKER * backend.workers)
    with contextlib.closing(run(requests(), backend, meter=meter, window=window)) as replies:
        for reply in replies:
            row, waits_s = waiting.popleft(), iter(_CACHE_WAITS_S)
            while reply["error"] and reply["error"]["code"] == "cache_unavailable":
                if (wait_s := next(waits_s, None)) is None:
                    raise SetupError(f"the cache is not warm: {error_of(row, reply)}")
                time.sleep(wait_s)
                [reply] = run([request(row, reply["line"])], backend)
            if error := error_of(row, reply):
                log.warning("Failed: %s", error if row.name in error else f"{row.name}: {error}")
            yield row, None if error else reply["response"]["body"]


def encode_body(row: Row, backend: Backend, return_embeddings: bool = False) -> Json:
    part = {"type": f"{row.kind}_url", f"{row.kind}_url": {"url": row.url, "detail": backend.detail}}
    return {"input": [part], "return_embeddings": return_embeddings}


def with_named_caches(settings: Settings) -> Settings:
    """The `cache` commands are about the folder of `ask`, unless they are given a Redis or another folder."""
    return settings if settings.redis else with_user_cache(settings)


def for_one_pass(settings: Settings) -> Settings:
    """Each row comes once, so caches that end with the job need hold only those that workers share right now.

    These are other defaults, and must not count as given: a given `private_redis_bytes` asks for Ray.
    """
    settings = with_named_caches(settings)
    small = {"memory_cache_bytes": 16 * MIB} | ({} if settings.address else {"private_redis_bytes": 64 * MIB})
    given = settings.model_fields_set
    values = dict(settings) | {name: size for name, size in small.items() if name not in given}
    return Settings.model_construct(given, **values)
