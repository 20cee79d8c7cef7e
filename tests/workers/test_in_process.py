"""What is particular to one engine in the caller's process. `tests/api` runs batches through it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefill_pool.api import Pool, SetupError
from prefill_pool.engine.engine import Engine
from prefill_pool.workers import in_flight, local
from tests.support.processes import wait_for
from tests.support.samples import assert_same, chat, drawing, encoded, file_bytes, image, read_rows, write_batch


@pytest.fixture
def pool(tiny_model):
    with Pool(model=str(tiny_model), precision="f32", in_process=True) as pool:
        yield pool


def test_without_a_redis_nothing_is_said_or_counted_against_it(pool, caplog):
    assert [encoded(pool.answer(chat(f"{n}", image(1)))) for n in range(2)] == [5, 0]
    stats = pool.stats()
    assert (stats["redis"]["up"], stats["redis"]["errors"], stats["notices"], caplog.text) == (False, 0, [], "")


def test_it_refuses_to_scale(pool):
    pool.scale(1)
    with pytest.raises(SetupError, match="cannot scale to 2"):
        pool.scale(2)


def test_a_restart_forgets_its_memory_and_loses_no_request(pool, alone, monkeypatch):
    pool.answer(chat(image(1)))
    old = pool._workers.session.client.loop.engine
    monkeypatch.setattr(old, "step", lambda: False)  # so that only the new engine can answer
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(pool.answer, chat(image(1)))
        wait_for(lambda: old.queued)
        pool.restart_workers()
        assert_same([waiting.result()], alone(chat(image(1))))
    assert pool.stats()["workers"][0]["tiles_encoded"] == 10


def test_a_crash_ends_the_run_and_keeps_its_rows(pool, tmp_path, monkeypatch):
    files = write_batch(tmp_path / "in", [chat(f"{line}") for line in range(4)]), tmp_path / "out"
    pool.run(*files, limit=2)
    monkeypatch.setattr(Engine, "_run", lambda *_: 1 / 0)
    with pytest.raises(SetupError, match="the engine failed: ZeroDivisionError"):
        pool.run(*files)
    assert [row["error"] for row in read_rows(files[1])] == [None, None]


def test_closing_ends_its_thread_and_refuses_more(pool):
    engines = sum(thread.name == "engine" for thread in threading.enumerate())
    pool.close()
    assert sum(thread.name == "engine" for thread in threading.enumerate()) == engines - 1
    with pytest.raises(SetupError, match="closed"):
        pool.answer(chat("Hi"))


def test_media_past_the_window_waits_for_room_but_a_held_item_does_not(new_rig, monkeypatch):
    monkeypatch.setattr(in_flight, "_BASE_MEDIA_BYTES", len(file_bytes(drawing(1))))
    rig = new_rig()
    held = rig.start(chat(image(1)), chat(image(1), "Again?"))
    with ThreadPoolExecutor(1) as thread:
        blocked = thread.submit(rig.start, chat(image(2)))
        with pytest.raises(TimeoutError):
            blocked.result(0.2)
        rig.finish(held)
        assert encoded(*rig.finish(blocked.result())) == 5


@pytest.mark.parametrize(("quota", "cores"), [("150000 100000", 2), ("max 100000", 8)])
def test_it_takes_no_more_cores_than_a_containers_quota(tmp_path, monkeypatch, quota, cores):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(local, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(local, "usable_cpus", lambda: [*range(8)])
    assert len(local.this_machine().cpus) == cores
