"""What only a pool of Ray actors does: pinning, sharing between workers, scaling, and replacing the dead."""

import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from prefill_pool.api import Pool, SetupError, run
from tests.support.processes import alive, wait_for
from tests.support.samples import (
    REAL_MODEL,
    assert_same,
    chat,
    drawing,
    encoded,
    image,
    read_bodies,
    read_rows,
    write_batch,
)

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("shared_ray")]


class TestTwoWorkers:
    @pytest.fixture(scope="class")
    @staticmethod
    def pool(tiny_model):
        with Pool(model=str(tiny_model), precision="f32", workers=2) as pool:
            yield pool

    def test_a_batch_gives_the_rows_and_stats_that_it_gives_in_process(self, pool, tiny_model, tmp_path):
        batch = write_batch(tmp_path / "in.jsonl", [chat(image(seed % 3), f"Question {seed}") for seed in range(9)])
        on_ray = pool.run(batch, tmp_path / "ray").stats
        here = run(batch, tmp_path / "here", model=str(tiny_model), precision="f32", in_process=True).stats
        assert_same(read_bodies(tmp_path / "ray"), read_bodies(tmp_path / "here"))
        assert pool.run(batch, tmp_path / "here").progress.kept == 9
        assert on_ray.keys() == here.keys() and on_ray["workers"][0].keys() == here["workers"][0].keys()
        assert on_ray["requests"] == here["requests"] and on_ray["tiles"]["total"] == here["tiles"]["total"]
        assert on_ray["tiles"]["encoded"] == sum(worker["tiles_encoded"] for worker in on_ray["workers"]) == 15
        assert on_ray["misses"] == here["misses"] and on_ray["misses"]["new"] == 15 and not on_ray["advice"]
        assert on_ray["saved"]["encoding_s"] > 0

    def test_workers_are_pinned_to_cores_of_their_own(self, pool):
        workers = pool.stats()["workers"]
        assert sorted(cpu for worker in workers for cpu in worker["cpus"]) == sorted(os.sched_getaffinity(0))
        for worker in workers:
            for thread in os.listdir(f"/proc/{worker['pid']}/task"):  # noqa: PTH208
                assert os.sched_getaffinity(int(thread)) == set(worker["cpus"])

    def test_a_killed_worker_is_replaced_and_its_lines_run_again(self, pool, tmp_path, alone, caplog, capfd):
        bodies = [chat(image(100 + seed), max_tokens=40) for seed in range(60)]
        files, victim = (write_batch(tmp_path / "in.jsonl", bodies), tmp_path / "out.jsonl"), pool.stats()["workers"][0]
        pool.run(*files, on_progress=lambda progress: progress.answered == 5 and os.kill(victim["pid"], signal.SIGKILL))
        assert_same(read_bodies(files[1]), alone(*bodies))
        wait_for(lambda: all(w["state"] == "ready" and w["pid"] != victim["pid"] for w in pool.stats()["workers"]))
        assert wait_for(lambda: caplog.text.count("died or hung. Its requests")) == 1 and capfd.readouterr().out == ""

    def test_scaling_during_a_batch_loses_nothing(self, pool, tmp_path, alone):
        bodies = [chat(image(200 + seed), max_tokens=30) for seed in range(40)]
        files, stop = (write_batch(tmp_path / "in.jsonl", bodies), tmp_path / "out.jsonl"), threading.Event()

        def keep_running():
            workers = set()
            while not stop.is_set():
                files[1].unlink(missing_ok=True)
                pool.run(*files)
                assert_same(read_bodies(files[1]), wanted)
                workers |= {body["prefill_pool"]["worker"] for body in read_bodies(files[1])}
            return workers

        wanted = alone(*bodies)
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(keep_running)
            try:
                for count in (1, 2):
                    pool.scale(count)
                    cpus = [worker["cpus"] for worker in pool.stats()["workers"]]
                    assert len(cpus) == count and sorted(chain(*cpus)) == sorted(os.sched_getaffinity(0))
            finally:
                stop.set()
            assert len(running.result()) >= 3

    def test_a_killed_pool_actor_is_started_again_with_its_counts_and_requests(self, pool, tmp_path, alone):
        bodies = [chat(image(300 + seed), max_tokens=20) for seed in range(40)]
        files, before = (write_batch(tmp_path / "in.jsonl", bodies), tmp_path / "out.jsonl"), pool.stats()
        [actor] = [child for child in psutil.Process().children(True) if child.name().startswith("ray::PoolActor")]
        pool.run(*files, on_progress=lambda progress: progress.answered == 5 and actor.kill())
        assert_same(read_bodies(files[1]), alone(*bodies))
        after = wait_for(lambda: (stats := pool.stats())["workers"] and stats)
        assert after["requests"]["completed"] == before["requests"]["completed"] + 40
        assert [worker["cpus"] for worker in after["workers"]] == [worker["cpus"] for worker in before["workers"]]
        wait_for(lambda: not any(psutil.pid_exists(worker["pid"]) for worker in before["workers"]))

    @pytest.mark.redis_server
    def test_a_private_redis_that_dies_is_started_again(self, pool):
        [server] = [child for child in alive(psutil.Process().children(True)) if child.name() == "redis-server"]
        server.kill()
        wait_for(lambda: not alive([server]))
        wait_for(lambda: pool.stats()["redis"]["up"])

    def test_a_second_pool_runs_unpinned_and_replaces_a_hung_worker(self, pool, tiny_model, alone, caplog):
        with Pool(model=str(tiny_model), precision="f32", max_workers=1, step_timeout_s=4) as second:
            [worker] = second.stats()["workers"]
            wait_for(lambda: "unpinned" in caplog.text)
            assert worker["cpus"] == []
            os.kill(worker["pid"], signal.SIGSTOP)
            assert_same([second.answer(chat(image(1)))], alone(chat(image(1))))
            wait_for(lambda: not psutil.pid_exists(worker["pid"]))


@pytest.mark.thorough
def test_a_pool_follows_its_queue(tiny_model, tmp_path):
    files = write_batch(tmp_path / "in.jsonl", [chat(image(seed)) for seed in range(300)]), tmp_path / "out.jsonl"
    with Pool(model=str(tiny_model), max_workers=2, scale_down_after_s=2) as pool, ThreadPoolExecutor(1) as thread:
        [first] = pool.stats()["workers"]
        os.kill(first["pid"], signal.SIGSTOP)  # so that the queue stays until the pool has grown
        running = thread.submit(pool.run, *files)
        try:
            wait_for(lambda: sum(worker["state"] == "ready" for worker in pool.stats()["workers"]) == 2)
        finally:
            os.kill(first["pid"], signal.SIGCONT)
        assert running.result().progress.answered == 300
        wait_for(lambda: len(pool.stats()["workers"]) == 1)


def test_a_batch_in_question_order_and_many_times_the_cache_encodes_each_tile_once(
    tiny_model, tmp_path, redis_server, monkeypatch
):
    monkeypatch.setattr("prefill_pool.pipeline.backends.pool._REQUESTS_A_WORKER", 24)  # A pass exceeds the window.
    photos, redis_bytes = 250, 700_000  # Their tiles take 5 MB, and Redis needs some of its own for buffers.
    for seed in range(photos):
        drawing(seed).save(tmp_path / f"{seed}.png")
    # The text comes first, so that nothing but embeddings can be reused.
    bodies = [
        chat(f"{question}?", image(f"{seed}.png"), max_tokens=1) for question in range(3) for seed in range(photos)
    ]
    files = write_batch(tmp_path / "in.jsonl", bodies), tmp_path / "out.jsonl"
    empty_bytes = redis_server.client.info()["used_memory"]
    redis_server.client.config_set("maxmemory", empty_bytes + redis_bytes, "maxmemory-policy", "allkeys-lru")
    sizes = {"memory_cache_bytes": 200_000, "prefix_cache": False, "max_running": 8}
    stats = run(*files, model=str(tiny_model), precision="f32", workers=2, redis=redis_server.url, **sizes).stats
    assert stats["redis"]["evictions"] > photos * 4
    assert stats["tiles"]["total"] == photos * 15
    # So small a Redis now and then evicts a helper's tile before its request has fetched it.
    assert photos * 5 <= sum(worker["tiles_encoded"] for worker in stats["workers"]) <= photos * 5 * 1.05
    assert [row["line"] for row in read_rows(files[1])] == list(range(1, len(bodies) + 1))


def test_more_workers_than_cores_are_refused(tiny_model):
    with pytest.raises(SetupError, match=r"^9999 workers need a core each"):
        Pool(model=str(tiny_model), workers=9999)


@pytest.mark.real_model
def test_two_workers_share_one_cold_picture():
    with Pool(model=REAL_MODEL, workers=2) as pool:
        response = pool.answer(chat(image(drawing(1, (800, 600))), "What?"))
        wait_for(lambda: sum(worker["tiles_encoded"] for worker in pool.stats()["workers"]) == 13)
        assert encoded(response) == 13 and all(worker["tiles_encoded"] for worker in pool.stats()["workers"])


@pytest.mark.thorough
def test_a_request_that_kills_workers_fails_alone(tiny_model, tmp_path, alone, caplog, capfd):
    weights = load_file(shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors")
    weights["model.text_model.embed_tokens.weight"][ord("~")] = np.nan
    save_file(weights, tmp_path / "model" / "model.safetensors")
    bodies = [chat(image(line % 2), "~" if line == 10 else f"{line}", max_tokens=1) for line in range(20)]
    with Pool(model=str(tmp_path / "model"), precision="f32", workers=2) as pool:
        pool.run(write_batch(tmp_path / "in.jsonl", bodies), tmp_path / "out.jsonl")
    rows = read_rows(tmp_path / "out.jsonl")
    assert rows.pop(10)["error"]["code"] == "worker_died"
    assert caplog.text.count("died or hung. Its requests") == 1 and capfd.readouterr().out == ""
    assert_same([row["response"]["body"] for row in rows], alone(*bodies[:10], *bodies[11:]))
