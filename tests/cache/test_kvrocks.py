"""Kvrocks speaks Redis's protocol, but keeps its entries on disk and evicts none."""

import os
import tracemalloc

import numpy as np
import pytest
from pydantic import SecretStr

from prefill_pool.api import Pool
from prefill_pool.cache import store as claims
from prefill_pool.cache.disk import DiskTier
from prefill_pool.cache.inventory import clear, holdings, named_tiers
from prefill_pool.cache.kv_store import DEFAULT_BUDGET_BYTES, KvStore
from prefill_pool.cache.redis_link import check_url
from prefill_pool.cache.redis_tier import RedisTier
from prefill_pool.cache.schema.entry import Entry
from prefill_pool.cache.schema.keys import NAMESPACE
from prefill_pool.cache.store import KVROCKS_LIFETIME_S, EmbeddingStore, MemoryTier
from prefill_pool.configs.errors import SetupError
from prefill_pool.configs.settings import Settings
from prefill_pool.workers.cluster.redis_service import connect
from prefill_pool.workers.redis_access import RedisAccess
from tests.support.processes import KvrocksServer, wait_for
from tests.support.samples import assert_same, cached_tokens, chat, encoded, image

pytestmark = pytest.mark.kvrocks

ENTRY = Entry.of_text("an embedding")


@pytest.fixture
def kvrocks(tmp_path):
    with KvrocksServer(tmp_path / "kvrocks") as server:
        yield server


@pytest.fixture
def rig_on(new_rig):
    return lambda server, **settings: new_rig(transport=connect(SecretStr(server.url)), **settings)


def access_to(server):
    return RedisAccess.checked(SecretStr(server.url))


def store_on(server, lifetime_s=None, disk=None):
    store = EmbeddingStore(MemoryTier(10**6), access_to(server).tier, disk, lifetime_s)
    store.get(["any"])  # as a worker does before it stores anything
    return store


def lifetimes_s(server, pattern):
    return [server.client.ttl(name) for name in server.client.scan_iter(NAMESPACE + pattern)]


def test_workers_share_through_it_and_lose_nothing_when_it_is_killed(kvrocks, rig_on, alone):
    first, second = rig_on(kvrocks), rig_on(kvrocks)
    first.together(*(chat(image(seed), "What?") for seed in range(2)))
    kvrocks.stop()
    assert_same([first.answer(chat(image(2)))], alone(chat(image(2))))
    kvrocks.start()
    bodies = [chat(image(0), "Why?"), chat("Look: ", image(1))]
    responses = second.together(*bodies)
    assert_same(responses, alone(*bodies))
    assert encoded(*responses) == 0 and cached_tokens(responses[0]) >= 64 and second.redis_tier.errors == 0
    for kind in ("tile", "item"):
        assert {round(left_s / KVROCKS_LIFETIME_S, 2) for left_s in lifetimes_s(kvrocks, f"{kind}:*")} == {1}
    assert {*lifetimes_s(kvrocks, "label:*")} == {*lifetimes_s(kvrocks, "record:*")} == {-1}


def test_it_needs_its_password(tmp_path):
    with KvrocksServer(tmp_path, "--requirepass", "hush") as server:
        check_url(SecretStr(server.url.replace("//", "//:hush@")))
        for url in (server.url, server.url.replace("//", "//:wrong@")):
            with pytest.raises(SetupError, match="password"):
                check_url(SecretStr(url))


def test_without_resp3_it_is_refused_until_the_url_asks_for_the_older_protocol(tmp_path):
    with KvrocksServer(tmp_path, "--resp3-enabled", "no") as server:
        with pytest.raises(SetupError, match="protocol=2"):
            check_url(SecretStr(server.url))
        tier = RedisAccess.checked(SecretStr(f"{server.url}?protocol=2")).tier
        tier.put({"key": ENTRY})
        assert tier.get(["key"])["key"].text == ENTRY.text and tier.is_kvrocks


def test_a_claim_has_one_holder_and_even_a_damaged_one_ends(kvrocks, monkeypatch):
    tier, name = access_to(kvrocks).tier, f"{NAMESPACE}claim:key"
    with claims.claim(tier, "key") as won, claims.claim(tier, "key") as also_won:
        assert won and not also_won and 0 < kvrocks.client.pttl(name) <= claims.LIFETIME_MS
    assert not kvrocks.client.exists(name)
    kvrocks.client.set(name, "")
    monkeypatch.setattr(claims, "LIFETIME_MS", 50)
    with claims.claim(tier, "key") as won:
        assert not won
    wait_for(lambda: not kvrocks.client.exists(name), timeout_s=10)
    assert tier.errors == 0


def test_kv_keeps_to_its_budget_and_mends_a_damaged_index(kvrocks):
    kvrocks.client.config_set("max-db-size", 1000)
    assert access_to(kvrocks).kv_budget_bytes(Settings()) == DEFAULT_BUDGET_BYTES
    kvrocks.client.mset({f"{NAMESPACE}kv-index": "no set", f"{NAMESPACE}kv-written": "no number"})
    store = KvStore(access_to(kvrocks).kv_tier, 50_000, np.ones((2, 40, 512), np.float32))
    store.publish([(f"kv:{block}", block) for block in range(40)])
    store.flush()
    assert 25_000 < sum(map(kvrocks.client.strlen, kvrocks.client.scan_iter(f"{NAMESPACE}kv:*"))) <= 50_000
    assert len(store.fetch(["kv:38", "kv:39"]).result()) == 2
    assert (store.counts()["redis.damaged"], store.counts()["redis.refused"]) == (2, 0)


@pytest.mark.parametrize("kind", ["kvrocks", pytest.param("redis_server", marks=pytest.mark.redis_server)])
def test_a_hit_renews_an_aged_entry_and_shortens_no_life(kind, request, tmp_path):
    server, disk = request.getfixturevalue(kind), DiskTier(tmp_path / "disk", 10**6)
    before = {"aged": 100, "young": 950, "longer": 5000, "unused": 100, "in memory": 100}
    store = store_on(server, 1000, disk)
    for key, lifetime_s in (before | {"for ever": 0}).items():
        store_on(server, lifetime_s).put(key, ENTRY)
    store.put("in memory", ENTRY)
    server.client.expire(f"{NAMESPACE}in memory", 100)
    disk.put("on disk", ENTRY)
    after = before | {"aged": 1000, "in memory": 1000, "on disk": 1000, "for ever": -1}
    assert len(store.get(used := after.keys() - {"unused"})) == len(used)
    assert {key: server.client.ttl(NAMESPACE + key) for key in after} == pytest.approx(after, abs=20)
    asked = server.client.info("commandstats")["cmdstat_pttl"]["calls"]
    store.get(["aged", "young"])
    assert server.client.info("commandstats")["cmdstat_pttl"]["calls"] == asked


@pytest.mark.parametrize(("lifetime_s", "left_s"), [(0, -1), (5000, 5000)])
def test_the_setting_overrules_the_default(kvrocks, rig_on, lifetime_s, left_s):
    rig_on(kvrocks, redis_lifetime_s=lifetime_s).answer(chat(image(1)))
    assert lifetimes_s(kvrocks, "tile:*") == pytest.approx([left_s] * 5, rel=0.1)


def test_on_redis_nothing_expires_unless_the_setting_says_so(redis_server):
    store = store_on(redis_server)
    store.put("key", ENTRY)
    assert store.get(["key"]) and lifetimes_s(redis_server, "key") == [-1]
    assert "cmdstat_pttl" not in redis_server.client.info("commandstats")


def test_expired_tiles_are_encoded_again_with_advice_that_fits(kvrocks, rig_on, tiny_model, alone):
    rig_on(kvrocks, prefix_cache=False).answer(chat(image(1)))
    for name in kvrocks.client.scan_iter(f"{NAMESPACE}tile:*"):
        kvrocks.client.pexpire(name, 1)
    with Pool(model=str(tiny_model), precision="f32", in_process=True, redis=kvrocks.url) as pool:
        assert_same([pool.answer(chat(image(1)))], alone(chat(image(1))))
        stats = pool.stats()
    assert stats["redis"]["up"] and stats["redis"]["errors"] == 0
    assert stats["misses"]["lost"] == stats["tiles"]["encoded"] == 5
    assert "raise redis_lifetime_s" in stats["advice"][0] and "maxmemory" not in stats["advice"][0]


def test_info_and_clear_see_every_entry_in_flat_memory(kvrocks):
    kvrocks.client.mset({f"{NAMESPACE}tile:0123abcd:{number:064x}": "12345" for number in range(3000)} | {"theirs": 1})
    [(_, tier)] = named_tiers(Settings(redis=kvrocks.url))
    tracemalloc.start()
    try:
        assert holdings(tier) == [("unnamed (0123abcd)", "tile", 3000, 15_000)]
        assert clear(tier) == 15_000
        assert tracemalloc.get_traced_memory()[1] < 350_000  # The keys alone would take 375 KB.
    finally:
        tracemalloc.stop()
    assert list(kvrocks.client.scan_iter()) == [b"theirs"]


def test_its_figures_are_those_of_its_disk(kvrocks):
    kvrocks.client.mset({str(number): os.urandom(100_000) for number in range(50)})
    kvrocks.stop()  # A start moves what was in its log to its tables.
    kvrocks.start().client.config_set("max-db-size", 2)
    figures = access_to(kvrocks).memory()
    assert 5e6 < figures["used_memory"] < 6e6 and figures["maxmemory"] == 2 << 30


@pytest.mark.thorough
def test_when_it_is_full_it_still_serves_and_can_be_cleared(kvrocks, rig_on, alone):
    rig_on(kvrocks).answer(chat(image(1)))
    kvrocks.client.config_set("max-db-size", 1)
    filler, noise = RedisTier(connect(SecretStr(kvrocks.url))), os.urandom(1 << 20)
    for number in range(4000):
        if filler.send([("SET", f"{NAMESPACE}filler:{number}", noise)]) != [True]:
            break
        wait_for(lambda: number % 64 or not kvrocks.client.info()["num_running_flushes"])  # noqa: B023
    assert filler.faults["refused"] == 1
    rig, bodies = rig_on(kvrocks, prefix_cache=False), [chat(image(1), "Why?"), chat(image(2))]
    responses = rig.together(*bodies)
    assert_same(responses, alone(*bodies))
    assert list(map(encoded, responses)) == [0, 5] and rig.redis_tier.up and rig.redis_tier.faults["refused"]
    [(_, tier)] = named_tiers(Settings(redis=kvrocks.url))
    assert clear(tier) > 10**8
    kvrocks.client.execute_command("COMPACT")
    wait_for(lambda: filler.send([("SET", "room", "")]) == [True], timeout_s=30)
