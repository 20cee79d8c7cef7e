"""The connector's own client, against each kind of server that a pool can fill."""

import pytest
from pydantic import SecretStr

from prefill_pool.cache.redis_link import Link
from prefill_pool.cache.redis_tier import RedisTier
from prefill_pool.cache.schema.entry import Entry
from prefill_pool.cache.schema.keys import NAMESPACE
from prefill_pool_vllm import embeddings
from prefill_pool_vllm.redis_reader import RedisReader
from tests.cache.test_redis_kinds import redis_cluster
from tests.connector.stand_ins import Engine
from tests.support.processes import KvrocksServer, wait_for
from tests.support.samples import chat, image

pytestmark = pytest.mark.redis_server


def assert_reads_what_a_pool_wrote(url):
    tier = RedisTier(Link(SecretStr(url)))
    tier.put({key: Entry.of_text(key) for key in "abcdef"})
    tier.send([("SET", f"{NAMESPACE}damaged", "?"), ("ZADD", f"{NAMESPACE}no string", 0, "?")])
    (reader := RedisReader(url)).check()
    found = reader.get([*"abcdef", "absent", "damaged", "no string"])
    assert {key: entry.text for key, entry in found.items()} == {key: key for key in "abcdef"}
    assert reader.get([]) == {}


def test_a_cluster_is_read(tmp_path):
    with redis_cluster(tmp_path, "redis-server") as servers:
        assert_reads_what_a_pool_wrote(servers[0].url)


@pytest.mark.kvrocks
def test_kvrocks_is_read(tmp_path):
    with KvrocksServer(tmp_path, "--resp3-enabled", "no") as server:
        with pytest.raises(ValueError, match="protocol=2"):
            RedisReader(server.url).check()
        assert_reads_what_a_pool_wrote(f"{server.url}?protocol=2")


def test_a_url_that_can_never_work_is_refused_without_its_password(redis_server):
    for user, rules in {"reader": ["+get"], "blind": []}.items():
        redis_server.client.execute_command("ACL", "SETUSER", user, "on", ">hush", f"~{NAMESPACE}*", "+ping", *rules)
    RedisReader(redis_server.url.replace("//", "//reader:hush@")).check()
    for start, named in [
        ("redis://reader:hush!@", "password"),
        ("redis://blind:hush@", "get"),
        (":hush@", "malformed"),
    ]:
        with pytest.raises(ValueError, match=named) as refusal:
            RedisReader(redis_server.url.replace("redis://", start)).check()
        assert "hush" not in str(refusal.value)


def test_a_redis_that_is_down_at_the_start_or_later_is_used_once_it_is_back(
    redis_server, new_rig, tiny_model, monkeypatch
):
    monkeypatch.setattr(embeddings, "PROBE_INTERVAL_S", 0)
    monkeypatch.setattr(embeddings, "SEARCH_INTERVAL_S", 0)
    monkeypatch.setattr(embeddings, "PATIENCE_S", 60)
    redis_server.stop()
    engine = Engine(tiny_model, redis_server.url)
    for _ in range(2):
        assert engine.load(engine.uuid(1)) is None
        new_rig(redis_server.start().client).answer(chat(image(1)))
        wait_for(lambda: engine.load(engine.uuid(1)) is not None)
        redis_server.stop()
