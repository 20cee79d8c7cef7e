"""What a user is told, and what is left, when things go wrong. `tests/chaos` mixes faults at random."""

import signal
import subprocess
from itertools import count

import pytest

from prefill_pool.api import Pool
from tests.support.processes import COMMAND, RedisServer, wait_for
from tests.support.samples import assert_same, chat, image, read_bodies, write_batch


def test_each_trouble_with_redis_is_said_once_shown_and_outlived(new_pool, tiny_model, redis_server, alone, caplog):
    seeds, client = count(), redis_server.client

    def ask(seed=None):
        body = chat(f"{next(seeds)}", image(next(seeds) if seed is None else seed))
        assert_same([pool.answer(body)], alone(body))

    def is_used():
        client.flushall()
        ask()
        return client.keys("prefill-pool:tile:*") and pool.stats()["redis"]["up"]

    def is_shown(word):
        return any(word in notice for notice in pool.stats()["notices"])

    redis_server.stop()
    with new_pool(model=str(tiny_model), precision="f32", redis=redis_server.url, memory_cache_bytes=0) as pool:
        ask()
        assert not pool.stats()["redis"]["up"] and is_shown("down")
        redis_server.start()
        wait_for(is_used)

        redis_server.process.send_signal(signal.SIGSTOP)
        ask()
        assert not pool.stats()["redis"]["up"]
        redis_server.process.send_signal(signal.SIGCONT)
        wait_for(is_used)

        client.config_set("maxmemory", 1, "maxmemory-policy", "noeviction")
        ask()
        wait_for(lambda: is_shown("refuses"))
        client.config_set("maxmemory", 0)
        wait_for(is_used)

        ask(seed=10_000)
        client.mset(dict.fromkeys(client.keys(), "damaged"))
        ask(seed=10_000)
        wait_for(lambda: is_shown("damaged"))
        wait_for(lambda: ask() or client.type("prefill-pool:kv-index") == b"zset")  # each write mends one value
        assert pool.stats()["redis"]["errors"] > 5
    assert [caplog.text.count(word) for word in ("is down", "refuses", "damaged")] == [1, 1, 1]


@pytest.mark.redis_server
@pytest.mark.parametrize("in_process", [True, False])
def test_a_wrong_password_is_reported_before_anything_starts(tiny_model, in_process):
    with RedisServer("--requirepass", "right") as server, pytest.raises(Exception, match="password") as refusal:
        Pool(model=str(tiny_model), redis=server.url.replace("//", "//:hush@"), in_process=in_process)
    assert "hush" not in str(refusal.value)


@pytest.mark.thorough
@pytest.mark.namespaces
def test_a_full_disk_stops_the_run_and_a_rerun_with_room_finishes_it(tiny_model, tmp_path, alone):
    bodies = [chat(image(line), "What?") for line in range(150)]
    write_batch(tmp_path / "in.jsonl", bodies)
    script = """mkdir small; mount -t tmpfs -o size=300k none small
        "$@"; echo $?; cp small/out.jsonl first.jsonl
        mount -o remount,size=50m small; "$@"; echo $?; cp small/out.jsonl ."""
    command = [COMMAND, "run", "in.jsonl", "-o", "small/out.jsonl", "--cache-dir", "small/cache", "--model", tiny_model]
    result = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, "sh", *command, "--precision", "f32", "--in-process"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.stdout.split() == ["2", "0"] and "out.jsonl: No space left" in result.stderr, result.stderr
    whole_rows = (tmp_path / "first.jsonl").read_bytes().split(b"\n")[:-1]
    assert set(whole_rows) <= set((tmp_path / "out.jsonl").read_bytes().splitlines())
    assert_same(read_bodies(tmp_path / "out.jsonl"), alone(*bodies))
