"""Each kind of reuse gives the answer of none, and saves what it should."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from prefill_pool.cache import store
from prefill_pool.cache.disk import DiskTier
from prefill_pool.cache.schema.entry import Entry
from prefill_pool.cache.schema.keys import Producer
from prefill_pool.configs.errors import RequestError
from prefill_pool.engine.encoder import Encoder
from tests.support.samples import assert_same, cached_tokens, chat, choose, drawing, encoded, file_bytes, image

QUESTIONS = [chat(image(1), question) for question in ("Who?", "What is it?", "Where, and why there?")]
SHARED = 96  # their picture ends at token 100


def test_requests_share_a_prefix_within_one_step(new_rig, alone):
    rig = new_rig(redis_kv_bytes=0)
    futures = rig.start(*QUESTIONS)
    rig.step_until(lambda: any(future.done() for future in futures))
    assert all(future.done() for future in futures)
    assert [cached_tokens(response) for response in rig.finish(futures)] == [0, SHARED, SHARED]
    assert_same(rig.finish(futures), alone(*QUESTIONS))
    assert rig.media_reads == 1


def test_a_fresh_worker_takes_the_prefix_from_redis(rig, new_rig, alone):
    rig.answer(QUESTIONS[0])
    fresh, bodies = new_rig(rig.redis), [QUESTIONS[1], choose(image(1), "Which?", choices=["one", "two", "three"])]
    assert_same(fresh.together(*bodies), alone(*bodies))
    assert fresh.counts["prompt_tokens.redis_hits"] == fresh.counts["prompt_tokens.local_hits"] == SHARED
    assert (fresh.counts["tiles.prefix_hits"], fresh.media_reads) == (8, 0)


def test_a_chain_with_a_hole_is_used_up_to_the_hole(rig, new_rig, alone):
    rig.answer(QUESTIONS[0])
    rig.redis.delete(rig.redis.zrange("prefill-pool:kv-index", 1, 1)[0])
    response = new_rig(rig.redis).answer(QUESTIONS[1])
    assert cached_tokens(response) == 32
    assert_same([response], alone(QUESTIONS[1]))


def test_without_the_prefix_cache_every_token_is_computed(new_rig, alone):
    rig = new_rig(prefix_cache=False)
    responses = rig.together(*QUESTIONS)
    assert not any(map(cached_tokens, responses)) and not rig.redis.keys("prefill-pool:kv*")
    assert_same(responses, alone(*QUESTIONS))


def test_equal_blocks_after_different_beginnings_are_not_shared(rig, alone):
    bodies = [chat(first + "x" * 100) for first in "ab"]
    assert_same([rig.answer(body) for body in bodies], alone(*bodies))
    assert not rig.counts["prompt_tokens.local_hits"]


def test_blocks_keyed_by_placeholders_alone_would_be_caught(rig, alone, monkeypatch):
    bodies = [chat(image(seed), "Who?") for seed in (1, 2)]
    wanted, real = alone(*bodies), Producer.block_keys
    assert_same([rig.answer(body) for body in bodies], wanted)
    monkeypatch.setattr(Producer, "block_keys", lambda self, salt, ids, _, size: real(self, salt, ids, [], size))
    with pytest.raises(AssertionError):
        assert_same([rig.answer(body) for body in bodies], wanted)


def test_requests_that_waited_on_a_failed_ones_blocks_fill_them_themselves(rig, alone):
    lead, broken = "x" * 70, image(file_bytes(drawing(1))[:-60])
    bodies = [chat(lead, "y" * 70, "1"), chat(lead, "y" * 70, "2")]
    failed, *futures = rig.start(chat(lead, broken), *bodies)
    assert_same(rig.finish(futures), alone(*bodies))
    assert isinstance(failed.exception(), RequestError)


def test_a_sick_language_model_shares_nothing(rig):
    embed = rig.engine.language_model.embed
    rig.engine.language_model.embed = lambda token_ids: embed(token_ids) * np.nan
    with pytest.raises(FloatingPointError):
        rig.answer(chat("x" * 100))
    rig.engine.kv.flush()
    assert not rig.redis.keys("prefill-pool:kv*")


def test_kv_keeps_to_its_budget_across_workers_and_spares_embeddings(new_rig, redis_server):
    rigs = [new_rig(redis_server.client, redis_kv_bytes=200_000) for _ in range(2)]
    for seed in range(12):
        rigs[seed % 2].answer(chat(image(seed), "Who?"))
        blocks = redis_server.client.keys("prefill-pool:kv:*")
        assert sum(map(redis_server.client.strlen, blocks)) <= 200_000
    assert len(blocks) == 12 and all(redis_server.client.ttl(block) > 0 for block in blocks)
    assert len(redis_server.client.keys("prefill-pool:tile:*")) == 12 * 5


@pytest.fixture
def slow_encoder(monkeypatch):
    real = Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *arguments: time.sleep(0.05) or real(*arguments))


def test_workers_that_meet_the_same_picture_encode_each_tile_once(new_rig, redis_server, alone, slow_encoder):
    rigs = [new_rig(redis_server.client) for _ in QUESTIONS]
    with ThreadPoolExecutor(3) as threads:
        responses = list(threads.map(lambda rig, body: rig.answer(body), rigs, QUESTIONS))
    assert sum(rig.engine.tiles.encoded for rig in rigs) == encoded(*responses) == 5
    assert_same(responses, alone(*QUESTIONS))


def test_a_helpers_tiles_are_credited_to_the_request(rig, new_rig, alone):
    helper, prepared = new_rig(rig.redis), rig.prepare(chat(image(1), image(2)))
    helper.engine.help_with(prepared.tasks[0], prepared.media.get, first_token=0)
    helper.step_until(lambda: helper.engine.tiles.encoded == 7)
    [response] = rig.finish([rig.pipeline.submit(prepared)])
    assert (rig.engine.tiles.encoded, encoded(response)) == (3, 10)
    assert_same([response], alone(chat(image(1), image(2))))
    helper.step_until(lambda: not helper.engine._helping)
    assert helper.engine.tiles.encoded == 7


def test_a_dead_holders_claim_delays_only_its_own_tile(rig, new_rig, alone):
    rig.answer(QUESTIONS[0])
    tile = rig.redis.keys("prefill-pool:tile:*")[0]
    rig.redis.flushall()
    rig.redis.set(tile.replace(b":", b":claim:", 1), "")
    fresh = new_rig(rig.redis)
    blocked, other = fresh.start(QUESTIONS[0], chat(image(2)))
    fresh.finish([other])
    assert not blocked.done() and fresh.engine.tiles.encoded == 9
    rig.redis.pexpire(tile.replace(b":", b":claim:", 1), 50)
    assert_same(fresh.finish([blocked]), alone(QUESTIONS[0]))


def test_a_claim_expires_unless_its_holder_lives_to_renew_it(rig, monkeypatch):
    monkeypatch.setattr(store, "LIFETIME_MS", 900)
    with store.claim(rig.redis_tier, "tile") as first:
        time.sleep(1.2)
        with store.claim(rig.redis_tier, "tile") as second:
            assert (first, second) == (True, False)
        assert 0 < rig.redis.pttl("prefill-pool:claim:tile") <= 900
    assert not rig.redis.keys("*:claim:*")


def test_the_disk_serves_a_worker_with_an_empty_redis(new_rig, tmp_path):
    cold, fresh = new_rig(cache_dir=tmp_path).answer(QUESTIONS[0]), new_rig(cache_dir=tmp_path)
    assert_same([fresh.answer(QUESTIONS[0])], [cold], tolerance=0)
    assert (fresh.counts["tiles.disk_hits"], fresh.media_reads) == (5, 0)
    assert len(fresh.redis.keys("prefill-pool:tile:*")) == 5
    assert encoded(fresh.answer(QUESTIONS[0] | {"cache_salt": "other"})) == 5


def test_the_disk_keeps_to_its_cap_under_several_processes(tmp_path):
    script = f"""
import sys, numpy as np
from prefill_pool.cache.disk import DiskTier
from prefill_pool.cache.schema.entry import Entry
disk = DiskTier({str(tmp_path)!r}, 2_000_000)
for number in range(150):
    disk.put(str(number), Entry(np.full(20_000, number, np.float32)))
    earlier = disk.get(str(number - 3))
    assert earlier is None or (earlier.tensor == number - 3).all()
"""
    writers = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(3)]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert 500_000 < sum(path.stat().st_size for path in tmp_path.rglob("*.val")) <= 2_000_000


def test_a_damaged_or_pickled_file_is_a_counted_miss(tmp_path):
    disk = DiskTier(tmp_path, 10**7)
    disk.put("cut", Entry(np.zeros(20_000, np.float32)))
    next(tmp_path.rglob("*.val")).write_bytes(b"PPT1")
    disk._cache.set("pickled", Entry(np.zeros(1)))
    assert (disk.get("cut"), disk.get("pickled"), disk.errors) == (None, None, 2)
