"""Ray's autoscaler keeps one request for a whole cluster, until the next. So one actor adds up those of all pools."""

import asyncio
import time

import ray
from ray.autoscaler.sdk import request_resources

_LAPSE_S = 30  # after which a pool that has not repeated its demand counts as dead


class Demand:
    """It belongs to no pool, so that it can withdraw the demand of the last one, and then it ends."""

    def __init__(self) -> None:
        self._cores: dict[str, tuple[int, float]] = {}  # by pool, with when it said so
        self._requested: int | None = None
        self._lock, self._watching = asyncio.Lock(), asyncio.ensure_future(self._watch())

    async def ask_for(self, pool: str, cores: int) -> None:
        self._cores[pool] = cores, time.monotonic()
        await self._request()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_LAPSE_S / 6)
            self._cores = {pool: it for pool, it in self._cores.items() if time.monotonic() - it[1] < _LAPSE_S}
            await self._request()
            if not self._cores:
                ray.kill(ray.get_runtime_context().current_actor)

    async def _request(self) -> None:
        async with self._lock:
            if (total := sum(cores for cores, _ in self._cores.values())) != self._requested:
                await asyncio.to_thread(request_resources, bundles=[{"CPU": 1}] * total)
                self._requested = total
