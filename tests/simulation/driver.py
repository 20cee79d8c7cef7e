"""The owner of a real pool on a fake cluster."""

import asyncio
import contextlib
import copy
from collections import Counter, defaultdict

from prefill_pool.configs.errors import SetupError
from prefill_pool.configs.settings import Settings
from prefill_pool.engine.tasks import Generate, Prompt, Span, Task
from prefill_pool.models.layout import Layout, Tiling
from prefill_pool.models.registry import ModelId
from prefill_pool.workers.pool import PoolActor
from prefill_pool.workers.protocol import ClientMessage

_TOKEN_IDS, _TILING, _LAYOUT = [0] * 880, Tiling(True, 2048), Layout("", 13, 8, 8)


def question(name, photo, urgent=False):
    """About a photo of 13 tiles."""
    span = Span(str(photo), "", _TILING, _LAYOUT, tuple(range(0, 13 * 64, 64)))
    return Task(str(name), Prompt(_TOKEN_IDS, (span,)), Generate(1), urgent)


class Driver:
    def __init__(self, cluster, **settings):
        self.cluster, self._settings = cluster, Settings.model_construct(**settings)
        self.pool = PoolActor(self._settings, cluster)
        self.waiting, self.results, self.counts = {}, defaultdict(list), Counter()

    async def start(self):
        self.ledger = copy.deepcopy(await self.pool.start(ModelId("model", None, "stored", 0, "", ""), "", 0))
        await self._join()
        return self

    async def submit(self, *tasks):
        self.waiting |= {task.id: task for task in tasks}
        await self.pool.post("driver", ClientMessage([(task, None) for task in tasks]))

    async def cancel(self, task_id):
        del self.waiting[task_id]
        await self.pool.post("driver", ClientMessage(cancelled=[task_id]))

    async def kill_pool(self):
        """Its workers go with it. Like the real client, this starts it again and sends what is unanswered."""
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.sleep(0)
        for worker in self.cluster.workers:
            worker.die()
        self.cluster.workers.clear()
        self.pool = PoolActor(self._settings, self.cluster)
        await self._join()
        await self.pool.post("driver", ClientMessage(counts=self.counts.copy()))
        await self.submit(*self.waiting.values())

    def in_background(self, call):
        async def quietly():
            with contextlib.suppress(SetupError):
                await call

        self._background = asyncio.create_task(quietly())

    async def until(self, condition, within_s):
        for _ in range(within_s):
            if condition():
                return True
            await asyncio.sleep(1)
        return False

    async def _join(self):
        await self.pool.join("driver", copy.deepcopy(self.ledger))
        self._collecting = asyncio.create_task(self._collect())

    async def _collect(self):
        while True:
            message = await self.pool.collect("driver")
            if message.ledger:  # The config never changes, and is slow to copy.
                self.ledger = copy.copy(message.ledger)
                self.ledger.client_counts = dict(message.ledger.client_counts)
            for event in message.events:
                self.results[event.task_id].append(event.result)
                self.waiting.pop(event.task_id, None)
                self.counts["requests.completed"] += 1
                if isinstance(event.result, SetupError) and self.cluster.serving:
                    self.cluster.misdeeds.append(f"{event.task_id} was given up while workers served")
            if message.events:
                await self.pool.post("driver", ClientMessage(counts=self.counts.copy()))
