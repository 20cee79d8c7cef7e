"""The in-process pool, stepped by hand, with a pipeline before it and by default a fake Redis behind it."""

import time
from functools import partial
from pathlib import Path

import fakeredis

from prefill_pool.cache.redis_tier import RedisTier, pipelined
from prefill_pool.configs.settings import Settings
from prefill_pool.engine.devices import Device, Devices
from prefill_pool.models.registry import load_model
from prefill_pool.pipeline.answering import Pipeline, load_template
from prefill_pool.storage.reader import ALLOW_ALL, MediaReader
from prefill_pool.workers.cluster.placement import Placement
from prefill_pool.workers.in_process import InProcessPool
from prefill_pool.workers.protocol import PoolConfig
from prefill_pool.workers.redis_access import RedisAccess
from tests.support.samples import url_of


class Rig:
    def __init__(self, model, redis=None, transport=None, encoder=None, **settings):
        self.settings = Settings(**{"model": str(model), "precision": "f32", "kv_cache_bytes": 4 << 20} | settings)
        self.model = load_model(self.settings.model, self.settings.weights)
        self.template = load_template(self.model, self.settings)
        self.redis, access = redis or fakeredis.FakeRedis(server=fakeredis.FakeServer()), RedisAccess(None)
        self.redis_tier = access.tier = RedisTier(transport or partial(pipelined, self.redis))
        access.kv_tier = RedisTier(transport or partial(pipelined, self.redis))
        device = Device("CPU", self.settings.precision, threads=1)  # Other tests have the other core.
        devices = Devices(device, encoder or device)
        config = PoolConfig(self.settings, self.model.id, self.template.text, devices.precisions)
        self.pool = InProcessPool(config, self.model, Placement("", "rig", devices), access, time.time())
        self.engine, self.counts = self.pool.loop.engine, self.pool.own_counts
        self.pipeline = Pipeline(self.model, self.template, self.settings, devices.precisions, self.pool)
        self.reader = MediaReader(ALLOW_ALL, Path.cwd())

    @property
    def media_reads(self):
        return self.engine.tiles.decoded

    def prepare(self, body):
        return self.pipeline.prepare(url_of(body), body, self.reader)

    def start(self, *bodies):
        return [self.pipeline.submit(self.prepare(body)) for body in bodies]

    def step(self):
        if not self.pool.loop.step():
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
