import contextlib

import pytest
from pydantic import SecretStr

from prefill_pool.cache.redis_link import Link, check_url
from prefill_pool.configs.errors import SetupError
from tests.support.processes import RedisServer, free_port, wait_for
from tests.support.samples import assert_same, cached_tokens, chat, encoded, image

pytestmark = pytest.mark.redis_server


@contextlib.contextmanager
def redis_cluster(folder, program):
    with contextlib.ExitStack() as stack:
        servers = []
        for index, slots in enumerate([(0, 5000), (5001, 11000), (11001, 16383)]):
            options = ["--cluster-enabled", "yes", "--cluster-config-file", folder / f"{index}.conf"]
            servers.append(
                stack.enter_context(RedisServer(*options, "--cluster-port", bus := free_port(), program=program))
            )
            servers[-1].client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            servers[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", servers[-1].port, bus)
        wait_for(lambda: all(server.client.cluster("INFO")["cluster_state"] == "ok" for server in servers))
        yield servers


@pytest.fixture
def servers(is_cluster, program, tmp_path):
    with contextlib.ExitStack() as stack:
        if is_cluster:
            yield stack.enter_context(redis_cluster(tmp_path, program))
        else:
            yield [stack.enter_context(RedisServer(program=program))]


@pytest.mark.parametrize(
    ("program", "is_cluster"),
    [
        ("redis-server", True),
        pytest.param("valkey-server", False, marks=pytest.mark.valkey_server),
        pytest.param("redis-server", False, marks=pytest.mark.thorough),
        pytest.param("valkey-server", True, marks=[pytest.mark.valkey_server, pytest.mark.thorough]),
    ],
)
def test_workers_share_through_it_and_outlive_the_death_of_a_server(servers, new_rig, alone):
    url = SecretStr(servers[0].url)
    check_url(url)
    first, second = (new_rig(transport=Link(url).send) for _ in range(2))
    first.together(*(chat(image(seed), "What?") for seed in range(4)))
    bodies = [chat(image(0), "Why?"), chat("Look: ", image(1))]
    responses = second.together(*bodies)
    assert_same(responses, alone(*bodies))
    assert encoded(*responses) == 0 and cached_tokens(responses[0]) >= 64
    assert first.redis_tier.errors == second.redis_tier.errors == 0
    assert all(server.client.dbsize() for server in servers)
    assert Link(url).memory()["used_memory"] > 0.8 * sum(server.client.info()["used_memory"] for server in servers)

    servers[-1].stop()
    assert_same([second.answer(chat(image(2), image(3)))], alone(chat(image(2), image(3))))
    wait_for(lambda: second.answer(chat(image(second.media_reads + 10))) and not second.redis_tier.up)
    servers[-1].start()
    wait_for(lambda: second.redis_tier.get(["any"]) == {} and second.redis_tier.up)


def test_a_clusters_user_needs_the_documented_rules_and_is_told_which_is_missing(tmp_path):
    def check(*rules):
        common = ["~prefill-pool:*", "+ping", "+exists", "+get", "+set", "+del", "+pexpire"]
        for server in servers:
            server.client.execute_command("ACL", "SETUSER", "pool", "reset", "on", ">hush", *common, *rules)
        check_url(url)

    with redis_cluster(tmp_path, "redis-server") as servers:
        url = SecretStr(servers[0].url.replace("//", "//pool:hush@"))
        for too_few in [(), ("+cluster|info",), ("+cluster|info", "+cluster|slots")]:
            with pytest.raises(SetupError, match="ACL"):
                check(*too_few)
        check("+cluster|info", "+cluster|slots", "+command")
        assert Link(url).send([("SET", f"prefill-pool:{key}", "") for key in "abcdef"]) == [True] * 6
