from itertools import count

from hypothesis import given
from hypothesis import strategies as st

from prefill_pool.engine.tasks import Generate, Prompt, Span, Task
from prefill_pool.models.layout import Layout, Tiling
from prefill_pool.workers.routed_task import RoutedTask
from prefill_pool.workers.router import Router

_ids = count()


def task(*photos, max_tokens=1, client="client", urgent=False):
    spans = tuple(Span(str(photo), "", Tiling(True, 2048), Layout("", 13, 8, 8), tuple(range(13))) for photo in photos)
    return RoutedTask(
        Task(str(next(_ids)), Prompt([0] * (832 * len(photos) + 48), spans), Generate(max_tokens), urgent), {}, client
    )


def routed(tasks, workers="ab", max_running=64):
    router = Router(max_running)
    for name in workers:
        router.add_worker(name)
    for each in tasks:
        router.enqueue(each)
        router.assign()
    return router


def test_questions_about_a_photo_stay_together_and_other_photos_wait_for_whoever_is_free():
    photos = [[task(photo) for _ in range(8)] for photo in range(6)]
    router = routed(each for photo in photos for each in photo)
    assert [{each.worker for each in photo} for photo in photos] == [{"a"}, {"b"}, {"a"}, {"b"}, {None}, {None}]
    router.prefilled(photos[1][0], tiles_encoded=13, tokens_computed=880)
    assert router.assign() == {"b": photos[4]}


def test_long_answers_about_one_photo_spread_to_idle_workers():
    tasks = [task(1, max_tokens=256) for _ in range(6)]
    routed(tasks)
    assert sorted(each.worker for each in tasks) == list("aaabbb")


def test_a_worker_takes_more_at_once_while_redis_has_the_work_done():
    tasks = [task(photo) for photo in range(100)]
    router = routed(tasks, workers="a")
    for each in tasks[:10]:
        router.prefilled(each, tiles_encoded=0, tokens_computed=16)
        router.assign()
    assert router.queued < 50
    router.prefilled(tasks[10], tiles_encoded=13, tokens_computed=880)
    assert not router.assign()


def test_only_workers_without_prefill_are_asked_to_help_and_only_once():
    tasks = [task(1), task(2)]
    router = routed(tasks, workers="abc")
    router.found_cold(tasks[0], 64, 12)
    assert router.assign_help() == [("c", tasks[0], 64)] and not router.assign_help()


@given(st.lists(st.lists(st.integers(0, 4), max_size=2), max_size=30), st.integers(1, 4), st.randoms())
def test_no_worker_idles_while_work_waits_and_every_task_runs_once(batch, max_running, random):
    tasks = [task(*photos) for photos in batch]
    router = routed(tasks, "abc", max_running)
    while tasks:
        router.assign()
        running = [each for each in tasks if each.worker]
        assert len(tasks) - len(running) == router.queued
        assert not router.queued or {each.worker for each in running} == set("abc")
        assert all(sum(each.worker == name for each in running) <= max_running for name in "abc")
        tasks.remove(done := random.choice(running))
        router.remove(done)


def test_a_client_that_comes_late_gets_an_equal_share():
    tasks = [task(photo, client="early") for photo in range(40)] + [
        task(photo, client="late") for photo in range(40, 80)
    ]
    router, served = routed(tasks), []
    for _ in range(20):
        tasks.remove(done := next(each for each in tasks if each.worker))
        router.remove(done)
        served += [each.client for given in router.assign().values() for each in given]
    assert served.count("late") == served.count("early") == 10


def test_an_urgent_task_passes_a_full_queue_and_full_workers():
    urgent = task(99, urgent=True)
    routed([*(task(photo % 4) for photo in range(50)), urgent], max_running=2)
    assert urgent.worker


def test_a_draining_worker_gets_nothing_more_even_of_what_it_holds():
    first, second = task(1), task(1)
    router = routed([first])
    assert not router.drain("a")
    router.enqueue(second)
    assert router.assign() == {"b": [second]}
    router.remove(first)
    assert router.drain("a")


def test_a_task_whose_worker_died_runs_alone_and_without_helpers():
    router = routed([task(photo) for photo in range(8)])
    suspects = router.remove_worker("a")
    for each in suspects:
        each.deaths = 1
        router.enqueue(each)
    others = list(router._workers["b"].tasks)
    for each in others:
        assert not router.assign()  # the last worker is kept for them
        router.remove(each)
    for each in suspects:
        assert router.assign() == {"b": [each]} and not router.assign()
        router.found_cold(each, 0, 13)
        assert not router.assign_help()
        router.remove(each)
    assert len(router.assign()["b"]) == 2
