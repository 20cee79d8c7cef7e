"""KV costs embeddings nothing, arrives whole or is counted, and never meets another layout."""

import threading

import fakeredis
import numpy as np
import pytest
import redis

from prefill_pool.cache import kv_store
from prefill_pool.cache import kv_store as kv_backlog
from prefill_pool.cache.kv_store import KvStore
from prefill_pool.cache.redis_tier import RedisTier, pipelined
from prefill_pool.engine.attention import PagedBackend
from tests.support.samples import assert_same, cached_tokens, chat, encoded, image

BODIES = [chat(letter * 100) for letter in "abcdefgh"]


class HeldWrites:
    """A transport that lets no KV be written until it is opened."""

    def __init__(self):
        self.redis, self.opened = fakeredis.FakeRedis(server=fakeredis.FakeServer()), threading.Event()

    def __call__(self, commands):
        if commands[0][0] == "INCRBY":
            assert self.opened.wait(60)
        return pipelined(self.redis, commands)


def answer_while_held(rig, held, bodies):
    for body in bodies:
        [future] = rig.start(body)
        rig.step_until(future.done)
    held.opened.set()
    rig.engine.kv.flush()
    return rig.pool.snapshot().document()


def test_failing_kv_transfers_cost_no_embedding_and_no_claim(new_rig):
    client, claims = fakeredis.FakeRedis(server=fakeredis.FakeServer()), set()

    def transport(commands):
        if ":kv" in commands[0][1]:
            raise redis.TimeoutError
        claims.update(command[1] for command in commands if ":claim:" in command[1])
        return pipelined(client, commands)

    rig = new_rig(client, transport)
    responses = [rig.answer(chat(image(seed))) for seed in range(2)]
    assert len(client.keys("*:tile:*")) == len(claims) == encoded(*responses) == 10
    stats = rig.pool.snapshot().document()
    assert stats["redis"]["kv_blocks_dropped"] == sum(each["usage"]["prompt_tokens"] // 32 for each in responses)
    assert stats["redis"]["errors"] > 0 and stats["notices"] == []


def test_a_backlog_larger_than_the_room_for_copies_arrives_whole(monkeypatch):
    monkeypatch.setattr(kv_backlog, "_MAX_COPIED_BYTES", 0)
    monkeypatch.setattr(kv_store, "_TRIP_BYTES", 1)
    held, kv = HeldWrites(), np.random.default_rng(0).random((4, 32, 2, 32, 8), np.float32)
    store, keys = KvStore(RedisTier(held), 10**9, kv), [f"kv:{block}" for block in range(32)]
    store.publish(list(zip(keys, range(32), strict=True)))
    held.opened.set()
    store.flush()
    np.testing.assert_array_equal(np.stack(store.fetch(keys).result(), axis=1), kv)


@pytest.mark.parametrize("has_room", [True, False])
def test_a_block_that_loses_its_place_is_stored_as_it_was_or_counted(new_rig, alone, monkeypatch, has_room):
    prompt = new_rig()
    prompt.together(*BODIES)
    wanted = prompt.redis.keys("*:kv:*")
    monkeypatch.setattr(kv_backlog, "_MAX_COPIED_BYTES", has_room << 20)
    held = HeldWrites()
    room = 8 * prompt.engine.language_model.backend.kv[:, 0].nbytes
    stats = answer_while_held(new_rig(held.redis, held, kv_cache_bytes=room), held, BODIES)
    dropped = stats["redis"]["kv_blocks_dropped"]
    assert len(held.redis.keys("*:kv:*")) + dropped == len(wanted)
    assert bool(dropped) == any("KV" in notice for notice in stats["notices"]) == (not has_room)
    assert_same(new_rig(held.redis).together(*BODIES), alone(*BODIES))


def test_a_flush_gives_up_on_a_slow_redis_and_counts_the_rest(monkeypatch):
    monkeypatch.setattr(kv_store, "_FLUSH_TIMEOUT_S", 0)
    monkeypatch.setattr(kv_store, "_TRIP_BYTES", 1)
    held, drop_all = HeldWrites(), kv_backlog.KvBacklog.drop_all
    monkeypatch.setattr(kv_backlog.KvBacklog, "drop_all", lambda self: drop_all(self) or held.opened.set())
    store = KvStore(RedisTier(held), 10**9, np.zeros((2, 5, 8), np.float32))
    store.publish([(f"kv:{block}", block) for block in range(5)])
    store.flush()
    assert store.counts()["redis.kv_blocks_dropped"] == 5 - len(held.redis.keys("*:kv:*")) >= 4


def test_blocks_that_a_full_redis_refuses_are_counted():
    def transport(commands):
        replies = pipelined(fakeredis.FakeRedis(server=fakeredis.FakeServer()), commands)
        return [redis.OutOfMemoryError() if c[0] == "SET" else r for c, r in zip(commands, replies, strict=True)]

    store = KvStore(RedisTier(transport), 10**9, np.zeros((2, 5, 8), np.float32))
    store.publish([(f"kv:{block}", block) for block in range(5)])
    store.flush()
    assert store.counts()["redis.kv_blocks_dropped"] == 5


def test_blocks_of_the_same_shape_in_another_order_get_keys_of_their_own(rig, new_rig, alone, monkeypatch):
    real = PagedBackend.run

    def run_with_transposed_blocks(self, *given):
        *outer, tokens, size = self.kv.shape
        self.kv[:] = self.kv.reshape(*outer, size, tokens).swapaxes(-1, -2).copy()
        hidden = real(self, *given)
        self.kv[:] = self.kv.swapaxes(-1, -2).copy().reshape(self.kv.shape)
        return hidden

    body = BODIES[0] | {"max_tokens": 1}  # A second pass would shuffle blocks that are on their way to Redis.
    wanted = alone(body) * 3
    rig.answer(body)
    responses = [new_rig(rig.redis, attention="plain").answer(body)]
    monkeypatch.setattr(PagedBackend, "run", run_with_transposed_blocks)
    responses += [new_rig(rig.redis, attention="paged").answer(body) for _ in range(2)]
    assert [cached_tokens(response) > 0 for response in responses] == [True, False, True]
    assert_same(responses, wanted)
