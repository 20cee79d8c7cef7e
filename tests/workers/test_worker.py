"""The worker's actor, as a plain object."""

import threading
from functools import partial

from prefill_pool.cache.redis_tier import pipelined
from prefill_pool.engine.engine import Engine
from prefill_pool.workers import worker
from prefill_pool.workers.local import place_here
from tests.support.samples import chat


def test_a_worker_whose_engine_fails_ends_its_process(rig, monkeypatch):
    ended = threading.Event()
    monkeypatch.setattr(worker, "connect", lambda _: partial(pipelined, rig.redis))
    monkeypatch.setattr(worker, "pin_process", lambda _: None)
    monkeypatch.setattr(worker.os, "_exit", lambda _: ended.set())
    actor = worker.Worker()
    actor.start("worker-0", place_here(rig.settings), rig.pool.config, None)
    monkeypatch.setattr(Engine, "_run", lambda *_: 1 / 0)
    actor.add([(task, {}) for task in rig.prepare(chat("Hi")).tasks])
    assert ended.wait(60)
