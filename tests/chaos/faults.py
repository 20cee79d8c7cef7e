"""What can be done to a run. Each fault returns whether it found something to hit."""

import contextlib
import random
import signal
import time

import psutil

from tests.support.processes import alive


def ready_workers(run):
    workers = []
    for child in run.children():
        with contextlib.suppress(psutil.Error):
            if child.cmdline()[:1] == ["ray::Worker.report"] and child.status() != psutil.STATUS_STOPPED:
                workers.append(child)
    return workers


def send(processes, signal_number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)
    return bool(processes)


def kill_a_worker(run, dice: random.Random):
    workers = ready_workers(run)
    return bool(workers) and send([dice.choice(workers)], signal.SIGKILL)


def hang_a_worker(run, dice):
    workers = ready_workers(run)
    return bool(workers) and send([dice.choice(workers)], signal.SIGSTOP)


def kill_a_claims_holder(run, dice):
    """A claim lasts a millisecond, so Redis lets writes through a few at a time until one is caught in the open."""
    run.mend_redis()
    client, workers = run.redis.client, ready_workers(run)
    old_claims = set(client.keys("prefill-pool:claim:*"))
    try:
        for _ in range(100):
            client.client_unpause()
            client.client_pause(1000, all=False)
            time.sleep(0.02)
            if set(client.keys("prefill-pool:claim:*")) - old_claims:
                return send(workers, signal.SIGKILL)
        return False
    finally:
        client.client_unpause()


def kill_redis(run, dice):
    run.mend_redis()
    run.redis.stop()
    run.break_redis(mend=run.redis.start, for_s=dice.uniform(0.2, 6))
    return True


def freeze_redis(run, dice):
    run.mend_redis()
    run.redis.process.send_signal(signal.SIGSTOP)
    run.break_redis(mend=lambda: run.redis.process.send_signal(signal.SIGCONT), for_s=dice.uniform(0.2, 6))
    return True


def fill_redis(run, dice):
    run.mend_redis()
    run.redis.client.config_set("maxmemory", 1, "maxmemory-policy", "noeviction")
    run.break_redis(mend=lambda: run.redis.client.config_set("maxmemory", 0), for_s=dice.uniform(0.2, 3))
    return True


def flush_redis(run, dice):
    run.mend_redis()
    return run.redis.client.flushall()


def damage_redis(run, dice):
    """The driver stands still meanwhile, so that its run does not end before the next fault."""
    run.mend_redis()
    client = run.redis.client
    keys = client.keys()
    send([run.process], signal.SIGSTOP)
    for key in dice.sample(keys, min(len(keys), 1000)):
        value, other = client.mget(key, dice.choice(keys))
        value, place = value or b"?", dice.randrange(len(value or b"?"))
        flipped = value[:place] + bytes([value[place] ^ 1]) + value[place + 1 :]
        if damaged := dice.choice([flipped, value[:place], other, None]):
            client.set(key, damaged)
        else:
            client.pipeline().delete(key).rpush(key, "another type").execute()
    send([run.process], signal.SIGCONT)
    return bool(keys)


def kill_the_driver(run, dice):
    run.kill()
    run.start()
    return True


def kill_the_driver_twice(run, dice):
    """The second time, at some point of its start."""
    kill_the_driver(run, dice)
    time.sleep(dice.uniform(0.5, 8))
    return bool(alive([run.process])) and kill_the_driver(run, dice)


FAULTS_WITHOUT_RAY = [kill_redis, freeze_redis, fill_redis, flush_redis, damage_redis, kill_the_driver]
FAULTS = [kill_a_worker, hang_a_worker, kill_a_claims_holder, *FAULTS_WITHOUT_RAY, kill_the_driver_twice]
