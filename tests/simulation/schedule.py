"""Seeded schedules of faults against the real control plane: `python -m tests.simulation.schedule COUNT`."""

import asyncio
import logging
import random
import sys
from collections import Counter

from prefill_pool.configs.errors import RequestError, SetupError
from tests.simulation.clock import simulate
from tests.simulation.cluster import FakeCluster
from tests.simulation.driver import Driver, question

_STEPS = 25
_HEALING_S = 400  # Longer than any timeout and back-off together.


class Schedule:
    def __init__(self, seed):
        dice = self._dice = random.Random(seed)
        self._cluster = FakeCluster(dice.randint(1, 3), cores=dice.choice([2, 4]), seed=seed, speed=20)
        self._sizing = dice.choice([{}, {"workers": 1}, {"workers": 2}, {"max_workers": 4, "scale_down_after_s": 3}])
        limits = {"start_timeout_s": 12, "step_timeout_s": 4, "max_running": dice.choice([1, 4, 64])}
        self._driver = Driver(self._cluster, **self._sizing, **limits)
        self._submitted, self._cancelled, self.taken = [], set(), Counter()

    async def run(self):
        driver, cluster = await self._driver.start(), self._cluster
        steps = [self.submit] * 4 + [self.harm_a_worker, self.break_a_call, self.scale] * 2
        steps += [self.cancel, self.mend_calls, self.add_a_node, self.remove_a_node, self.restart]
        for step in self._dice.choices(steps, k=_STEPS):
            await step()
            await asyncio.sleep(self._dice.choice([0, 0.01, 0.3, 1, 4]))
        await self.mend_calls()
        if not cluster.offers:
            await self.add_a_node()
        await self._await_wholeness()
        for node in list(cluster.offers):  # Only a pool that is still supervised can move to a new node.
            cluster.remove_node(node)
        cluster.add_node(2)
        await self._await_wholeness()
        await driver.submit(question("last", "last"))
        assert await driver.until(lambda: not driver.waiting, 10), f"no result for {list(driver.waiting)}"
        assert driver.results["last"] == ["last"]
        self._check_results()
        assert (await driver.pool.snapshot()).counts["requests.completed"] == driver.counts["requests.completed"]
        assert not cluster.misdeeds, cluster.misdeeds

    async def submit(self):
        dice, first = self._dice, len(self._submitted)
        self._submitted += [str(first + number) for number in range(dice.randint(1, 8))]
        photos = [dice.randrange(first + 3) for _ in range(3)]
        await self._driver.submit(
            *(question(n, dice.choice(photos), dice.random() < 0.2) for n in self._submitted[first:])
        )

    async def cancel(self):
        for task_id in [task_id for task_id in self._driver.waiting if self._dice.random() < 0.5]:
            self._cancelled.add(task_id)
            self.taken["cancel"] += 1
            await self._driver.cancel(task_id)

    async def harm_a_worker(self):
        if self._cluster.workers:
            worker, harm = self._dice.choice(list(self._cluster.workers)), self._dice.choice(["die", "freeze", "stick"])
            self.taken[f"worker: {harm}"] += 1
            if harm == "die":
                worker.die()
            elif harm == "freeze":
                worker.is_frozen = True
            else:
                worker.stuck_since_s = asyncio.get_running_loop().time()

    async def break_a_call(self):
        dice, cluster = self._dice, self._cluster
        kind = dice.choice(["start"] * 4 + ["list", "look", "flush", "redis", "autoscaler"])
        how = dice.choice(["fail", "refuse", "hang", "slow"])
        self.taken[f"{kind}: {how}"] += 1
        if kind in ("start", "look"):
            nodes = [f"node-{number}" for number in range(1, cluster.calls["add_node"] + 3)]
            cluster.faults |= {(kind, node): how for node in dice.choice([nodes, [dice.choice(nodes)]])}
        else:
            cluster.faults[kind,] = how

    async def mend_calls(self):
        """A call that hangs already goes on hanging."""
        self._cluster.faults.clear()

    async def add_a_node(self):
        self.taken["add a node"] += 1
        self._cluster.add_node(self._dice.choice([1, 2, 4]))

    async def remove_a_node(self):
        if self._cluster.offers:
            self.taken["remove a node"] += 1
            self._cluster.remove_node(self._dice.choice(list(self._cluster.offers)))

    async def scale(self):
        self.taken["scale"] += 1
        self._driver.in_background(self._driver.pool.scale(self._dice.randint(1, 5), wait=self._dice.random() < 0.5))

    async def restart(self):
        if self._dice.random() < 0.7:
            self.taken["kill the pool"] += 1
            await self._driver.kill_pool()
        else:
            self.taken["restart workers"] += 1
            self._cluster.may_kill_sound_workers = True
            self._driver.in_background(self._driver.pool.restart_workers())

    async def _await_wholeness(self):
        for _ in range(_HEALING_S // 2):
            if not self._driver.waiting and await self._is_whole():
                return
            await asyncio.sleep(2)
        raise AssertionError(f"the pool is not whole again, or {list(self._driver.waiting)} have no result")

    async def _is_whole(self):
        snapshot, cluster = await self._driver.pool.snapshot(), self._cluster
        cores = {offer.id: offer.cores for offer in cluster.offers.values()}
        wanted = self._driver.ledger.scaled_to or self._sizing.get("workers") or (self._sizing.get("max_workers") and 1)
        count = min(wanted, sum(cores.values())) if wanted else sum(min(2, each) for each in cores.values())
        used = [(worker.placement.node_id, cpu) for worker in cluster.workers for cpu in worker.placement.cpus]
        return (
            [worker["state"] for worker in snapshot.workers] == ["ready"] * count
            and [worker.is_sound for worker in cluster.workers] == [True] * count
            and len(used) == len(set(used)) == sum(cores[node] for node in {node for node, _ in used})
            and not snapshot.notices
        )

    def _check_results(self):
        for task_id in self._submitted:
            results = self._driver.results[task_id]
            assert len(results) == 1 or (not results and task_id in self._cancelled), f"{task_id} got {results}"
            for result in results:
                self.taken["answered" if result == task_id else f"failed with a {type(result).__name__}"] += 1
                assert result == task_id or isinstance(result, SetupError) or result.code == "worker_died", result
                assert not isinstance(result, RequestError) or self._cluster.deaths_seen[task_id] >= 3


def run_schedules(seeds):
    """Returns how often each thing happened."""
    taken = Counter()
    logging.disable(logging.ERROR)
    try:
        for seed in seeds:
            simulate((schedule := Schedule(seed)).run())
            taken += schedule.taken
    except Exception as error:
        error.add_note(f"in the schedule with seed {seed}")
        raise
    finally:
        logging.disable(logging.NOTSET)
    return taken


if __name__ == "__main__":
    for what, times in sorted(run_schedules(range(int(sys.argv[1]))).items()):
        print(f"{times:8} {what}")
