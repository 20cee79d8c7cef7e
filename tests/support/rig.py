"""A pipeline and an engine in one process, without Ray."""

import time
from collections import Counter
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import fakeredis

from prefill_pool.cache.redis_tier import RedisTier, pipelined
from prefill_pool.configs.settings import Settings
from prefill_pool.engine.devices import Device, Devices
from prefill_pool.engine.engine import Engine
from prefill_pool.engine.events import Finished
from prefill_pool.media.reader import ALLOW_ALL, MediaReader
from prefill_pool.models.registry import load_model
from prefill_pool.pipeline.answering import Pipeline, load_template
from tests.support.samples import url_of


class Rig:
    def __init__(self, model, redis=None, transport=None, encoder=None, **settings):
        self.settings = Settings(**{"model": str(model), "precision": "f32", "kv_cache_bytes": 4 << 20} | settings)
        self.model = load_model(self.settings.model, self.settings.weights)
        self.redis = redis or fakeredis.FakeRedis(server=fakeredis.FakeServer())
        self.redis_tier = RedisTier(transport or partial(pipelined, self.redis))
        device = Device("CPU", self.settings.precision)
        devices = Devices(device, encoder or device)
        self.engine = Engine("rig", self.model, devices, self.settings, self.redis_tier)
        self.template = load_template(self.model, self.settings)
        self.pipeline = Pipeline(self.model, self.template, self.settings, devices.precisions, self)
        self.reader = MediaReader(ALLOW_ALL, Path.cwd())
        self.counts, self.media_reads, self.events = Counter(), 0, []
        self._futures = {}

    def submit(self, task, media, on_text=None):
        def read(digest):
            self.media_reads += 1
            return media[digest]

        future = self._futures[task.id] = Future()
        future.add_done_callback(lambda _: future.cancelled() and self.engine.cancel(task.id))
        self.engine.add(task, read)
        return future

    def count(self, counts):
        self.counts.update(counts)

    def prepare(self, body):
        return self.pipeline.prepare(url_of(body), body, self.reader)

    def start(self, *bodies):
        return [self.pipeline.submit(self.prepare(body)) for body in bodies]

    def step(self):
        busy = self.engine.step()
        for event in self.engine.take_events():
            if not isinstance(event, Finished):
                self.events.append(event)
            elif not (future := self._futures.pop(event.task_id)).cancelled():
                (future.set_exception if isinstance(event.result, Exception) else future.set_result)(event.result)
        if not busy:
            self.engine.wake.wait(0.005)
            self.engine.wake.clear()

    def step_until(self, condition):
        deadline = time.monotonic() + 200
        while not condition():
            assert time.monotonic() < deadline, "the engine spins"
            self.step()

    def finish(self, futures):
        self.step_until(lambda: all(future.done() for future in futures))
        self.engine.kv.flush()
        return [future.result() for future in futures]

    def together(self, *bodies):
        return self.finish(self.start(*bodies))

    def answer(self, body):
        return self.together(body)[0]
