"""The real pool, supervisor, fleet and router, with fake actors and a fake clock."""

import asyncio
from collections import Counter
from functools import wraps

import pytest

from prefill_pool.configs.errors import SetupError
from prefill_pool.workers.protocol import ClientMessage, NotJoined
from tests.simulation.clock import simulate
from tests.simulation.cluster import FakeCluster
from tests.simulation.driver import Driver, question
from tests.simulation.schedule import run_schedules


def simulated(test):
    return wraps(test)(lambda **arguments: simulate(test(**arguments)))


def nodes_of(cluster):
    return sorted(worker.placement.node_id for worker in cluster.serving)


def test_under_any_faults_each_request_gets_one_result_and_the_pool_is_whole_again():
    taken = run_schedules(range(200))
    assert taken["answered"] > 3000 and taken["start: hang"] and taken["kill the pool"] and taken["cancel"]


def test_a_schedule_repeats_exactly():
    assert run_schedules(range(5)) == run_schedules(range(5))


@pytest.mark.parametrize("how", ["fail", "refuse", "hang"])
@simulated
async def test_new_workers_that_cannot_start_leave_the_old_ones_serving_and_are_tried_again(how):
    driver = await Driver(cluster := FakeCluster(1, cores=4), workers=2, start_timeout_s=20).start()
    old, cluster.faults["start", "node-1"] = cluster.serving, how
    with pytest.raises(SetupError, match="cannot start on node node-1"):
        await driver.pool.scale(4, wait=True)
    await driver.submit(question("meanwhile", 1))
    await asyncio.sleep(600)
    assert cluster.serving == old and driver.results["meanwhile"] == ["meanwhile"]
    assert await driver.pool.has_ready_worker() and "Trying again" in (await driver.pool.snapshot()).notices[0]
    assert cluster.calls["start"] < 4 * 20
    cluster.faults.clear()
    assert await driver.until(lambda: len(cluster.workers) == 4 and not {*old} & {*cluster.workers}, 100)


@simulated
async def test_a_nodes_old_worker_stays_while_its_new_ones_fail_though_another_nodes_start():
    driver = await Driver(cluster := FakeCluster(2, cores=4), workers=2).start()
    cluster.faults["start", "node-2"] = "fail"
    await driver.pool.scale(4, wait=False)
    await asyncio.sleep(100)
    cores = sorted((worker.placement.node_id, len(worker.placement.cpus)) for worker in cluster.serving)
    assert cores == [("node-1", 2), ("node-1", 2), ("node-2", 4)]


@simulated
async def test_without_any_worker_requests_fail_and_health_says_so_until_one_starts():
    driver = await Driver(cluster := FakeCluster(1, cores=2), workers=1).start()
    cluster.faults["start", "node-1"] = "fail"
    cluster.serving[0].die()
    await driver.submit(question("during", 1))
    assert await driver.until(lambda: driver.results["during"], 20) and not await driver.pool.has_ready_worker()
    assert "cannot start" in str(*driver.results["during"])
    cluster.faults.clear()
    assert await driver.until(lambda: cluster.serving, 70) and await driver.pool.has_ready_worker()
    await driver.submit(question("after", 1))
    assert await driver.until(lambda: driver.results["after"] == ["after"], 30)


@simulated
async def test_a_request_that_kills_workers_fails_alone():
    driver = await Driver(cluster := FakeCluster(1, cores=2), workers=2).start()
    cluster.poisoned.add("10")
    await driver.submit(*(question(number, number % 2) for number in range(20)))
    assert await driver.until(lambda: not driver.waiting, 200)
    assert [error.code for error in driver.results.pop("10")] == ["worker_died"]
    assert driver.results == {str(number): [str(number)] for number in range(20) if number != 10}


@simulated
async def test_a_pool_grows_with_its_queue_and_shrinks_once_it_is_idle():
    driver = await Driver(cluster := FakeCluster(1, cores=2), max_workers=2, scale_down_after_s=5).start()
    assert len(cluster.serving) == 1
    await driver.submit(*(question(number, number) for number in range(20)))
    assert await driver.until(lambda: [len(worker.placement.cpus) for worker in cluster.serving] == [1, 1], 100)
    assert await driver.until(lambda: not driver.waiting and len(cluster.workers) == 1, 400)


@simulated
async def test_a_broken_nodes_share_goes_to_the_others_and_comes_back():
    cluster = FakeCluster(2, cores=4)
    cluster.faults["start", "node-2"] = "refuse"
    driver = await Driver(cluster, workers=2).start()
    starts, serving = cluster.calls["start"], cluster.serving
    await asyncio.sleep(600)
    assert nodes_of(cluster) == ["node-1"] * 2 and cluster.serving == serving and cluster.calls["start"] - starts < 20
    cluster.faults.clear()
    assert await driver.until(lambda: nodes_of(cluster) == ["node-1", "node-2"], 100)


@pytest.mark.parametrize("call", [("start", "node-1"), ("look", "node-1"), ("list",)])
@simulated
async def test_a_pool_that_can_have_no_worker_does_not_start_and_says_why(call):
    cluster = FakeCluster(1, cores=2)
    cluster.faults[call] = "fail"
    with pytest.raises(SetupError, match=f"{call[0]}.* fails"):
        await Driver(cluster).start()


@simulated
async def test_a_start_that_hangs_does_not_block_scaling():
    driver = await Driver(cluster := FakeCluster(2, cores=4), workers=1).start()
    cluster.faults["start", "node-2"] = "hang"
    await driver.pool.scale(2, wait=False)
    await asyncio.sleep(5)
    cluster.faults.clear()
    async with asyncio.timeout(20):
        await driver.pool.scale(4, wait=True)
    assert len(cluster.workers) == len(cluster.serving) == 4


@simulated
async def test_a_start_that_hangs_does_not_keep_the_pool_from_following_its_queue():
    driver = await Driver(cluster := FakeCluster(4, cores=1), max_workers=4).start()
    cluster.faults["start", "node-2"] = "hang"
    await driver.submit(*(question(number, number) for number in range(100)))
    assert await driver.until(lambda: len(cluster.serving) == 3, 200)


@simulated
async def test_a_pool_that_is_started_again_keeps_its_size_its_counts_and_its_requests():
    driver = await Driver(cluster := FakeCluster(1, cores=4), workers=1).start()
    await driver.pool.scale(3, wait=True)
    await driver.submit(*(question(number, number) for number in range(9)))
    await asyncio.sleep(30)
    before = await driver.pool.snapshot()
    await asyncio.sleep(2)
    await driver.kill_pool()
    assert 0 < len(driver.waiting) < 9 and await driver.until(lambda: not driver.waiting, 100)
    after = await driver.pool.snapshot()
    assert len(cluster.serving) == 3 and not {w["id"] for w in before.workers} & {w["id"] for w in after.workers}
    assert after.counts["requests.completed"] == 9 and after.startup_s == before.startup_s
    assert 9 * 13 - 6 <= after.counts["tiles_encoded"] <= 9 * 13  # Workers' counts of the last two seconds may be lost.


@simulated
async def test_requests_wait_for_a_node_that_is_still_being_looked_at():
    driver = await Driver(cluster := FakeCluster(2, cores=1)).start()
    await driver.submit(question("waits", 1))
    cluster.faults |= {("look", "node-1"): "fail", ("look", "node-2"): "slow"}
    await driver.kill_pool()
    assert await driver.until(lambda: driver.results["waits"] == ["waits"], 60)


@simulated
async def test_a_silent_client_loses_its_tasks_but_not_its_counts_and_may_join_again():
    driver = await Driver(FakeCluster(1, cores=1), workers=1).start()
    message = ClientMessage(
        [(question(number, number), None) for number in range(9)], counts=Counter({"items.total": 5})
    )
    await driver.pool.join("job")
    await driver.pool.post("job", message)
    await asyncio.sleep(65)
    with pytest.raises(NotJoined):
        await driver.pool.collect("job")
    assert (await driver.pool.snapshot()).queued == 0
    await driver.pool.join("job")
    for _ in range(2):
        await driver.pool.post("job", message)
    assert (await driver.pool.snapshot()).queued == 9
    await driver.pool.leave("job")
    assert (await driver.pool.snapshot()).counts["items.total"] == 5


@simulated
async def test_idle_workers_help_but_no_more_than_there_are_missing_tiles():
    driver = await Driver(cluster := FakeCluster(50, cores=4), workers=200).start()
    await driver.submit(*(question(number, number) for number in range(10)))
    assert await driver.until(lambda: not driver.waiting, 6)  # One worker alone takes 17 s for a photo.
    assert 0 < cluster.calls["help"] <= 10 * 12
