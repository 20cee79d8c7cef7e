"""Failovers, slow links, and servers that can never work."""

import os

import numpy as np
import pytest
from pydantic import SecretStr

from prefill_pool.api import Pool
from prefill_pool.cache import redis_link
from prefill_pool.cache.inventory import holdings, named_tiers
from prefill_pool.cache.redis_link import Link, check_url
from prefill_pool.cache.redis_tier import RedisTier
from prefill_pool.cache.schema.entry import Entry
from prefill_pool.configs.errors import SetupError
from prefill_pool.configs.settings import Settings
from prefill_pool.workers.redis_access import RedisAccess
from tests.cache.proxy import Proxy
from tests.support.processes import RedisServer, free_port
from tests.support.samples import chat, image

pytestmark = pytest.mark.redis_server

ENTRY = Entry(np.arange(6, dtype=np.float32))
RULES = "~prefill-pool:* +ping +exists +get +set +del +pexpire"
KV_RULES = "+incrby +zadd +zrangebyscore +zrem"


def tier_at(url):
    return RedisTier(Link(SecretStr(url)).send)


def user_with(server, rules):
    server.client.execute_command("ACL", "SETUSER", "pool", "reset", "on", ">hush", *rules.split())
    return server.url.replace("//", "//pool:hush@")


def start_up(url, **settings):
    return RedisAccess.checked(SecretStr(url)).kv_budget_bytes(Settings(**settings))


@pytest.mark.parametrize("serves_stale_data", ["yes", "no"])
def test_after_a_failover_no_write_is_lost_to_the_old_primary(redis_server, serves_stale_data):
    with RedisServer() as promoted, Proxy(redis_server.port) as address:
        tier = tier_at(address.url)
        tier.put({"before": ENTRY})
        redis_server.client.config_set("replica-serve-stale-data", serves_stale_data)
        redis_server.client.replicaof("127.0.0.1", promoted.port)
        address.target_port = promoted.port
        tier.put({"after": ENTRY})
        assert (promoted.client.keys(), tier.errors) == ([b"prefill-pool:after"], 0)


def test_a_lasting_replica_is_read_and_not_stormed_with_connections(redis_server, monkeypatch):
    monkeypatch.setattr(redis_link, "_RECONNECT_INTERVAL_S", 1000)
    with Proxy(redis_server.port) as address:
        tier = tier_at(address.url)
        tier.put({"before": ENTRY})
        redis_server.client.replicaof("127.0.0.1", free_port())
        for _ in range(10):
            tier.put({"after": ENTRY})
        assert (list(tier.get(["before"])), tier.faults["refused"], address.connections) == (["before"], 10, 2)


def test_a_value_that_takes_longer_than_the_timeout_is_no_silence(redis_server, monkeypatch):
    monkeypatch.setattr(redis_link, "_TIMEOUT_S", 0.7)
    with Proxy(redis_server.port, bytes_a_second=12.5e6) as link:
        tier = tier_at(link.url)
        tier.put({"large": Entry(np.zeros(20_000_000, np.uint8))})
        assert (tier.up, tier.errors) == (True, 0)
    assert list(tier_at(redis_server.url).get(["large"])) == ["large"]


def test_a_sentinels_port_is_refused(tmp_path):
    sentinel = RedisServer()
    (config := tmp_path / "sentinel.conf").write_text(f"bind 127.0.0.1\nport {sentinel.port}\n")
    sentinel._command = ["redis-server", config, "--sentinel"]
    with sentinel, pytest.raises(SetupError, match="Sentinel"):
        check_url(SecretStr(sentinel.url))


def test_the_documented_rules_are_enough_and_each_is_checked(redis_server, tiny_model):
    rules = f"{RULES} {KV_RULES}".split()
    for missing in rules:
        url = user_with(redis_server, " ".join(rule for rule in rules if rule != missing))
        with pytest.raises(SetupError, match=f"(?i)ACL.*{missing.strip('+~*')}") as refusal:
            start_up(url)
        assert "hush" not in str(refusal.value)
    url = user_with(redis_server, " ".join(rules))
    assert start_up(url) and not redis_server.client.keys()
    redis_server.client.acl_log_reset()
    with Pool(model=str(tiny_model), precision="f32", redis=url, in_process=True) as pool:
        pool.answer(chat(image(1)))
    refused = {entry["object"] for entry in redis_server.client.acl_log()}
    assert all(os.fsdecode(name).startswith(("info", "cluster", "client")) for name in refused)
    assert redis_server.client.keys("*:kv:*") and redis_server.client.keys("*:tile:*")


def test_a_user_needs_no_right_that_it_will_not_use(redis_server):
    start_up(user_with(redis_server, RULES), redis_kv_bytes=0)
    start_up(user_with(redis_server, RULES), prefix_cache=False)
    [(_, tier)] = named_tiers(Settings(redis=user_with(redis_server, "~* +ping +@read")))
    assert holdings(tier) == []


def test_a_redis_that_is_full_a_replica_or_down_is_accepted(redis_server):
    redis_server.client.config_set("maxmemory", 1, "maxmemory-policy", "noeviction")
    assert start_up(redis_server.url)
    redis_server.client.replicaof("127.0.0.1", free_port())
    assert start_up(redis_server.url)
    redis_server.client.config_set("replica-serve-stale-data", "no")
    assert start_up(redis_server.url)
    redis_server.stop()
    assert start_up(redis_server.url)
