"""Requests that only encode."""

import gc
import random
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import numpy as np
import pytest
from redis import ResponseError

from prefill_pool.cache.redis_tier import pipelined
from prefill_pool.cache.schema.keys import NAMESPACE
from prefill_pool.configs.errors import RequestError
from prefill_pool.engine.tasks import TilesMissing
from prefill_pool.pipeline import responses
from prefill_pool.workers import in_flight
from prefill_pool.workers.routed_task import RoutedTask
from prefill_pool.workers.router import Router
from tests.support.clips import clip_bytes, footage, video
from tests.support.random_qwen import write_qwen2_5_vl, write_qwen3_vl
from tests.support.rig import Rig
from tests.support.samples import (
    assert_same,
    chat,
    drawing,
    encode,
    encoded,
    file_bytes,
    image,
    read_bodies,
    tensor_of,
    write_batch,
)


def cached_tiles(rig, item_hash):
    store = rig.engine.tiles.store
    keys = store.get_tile_keys(rig.engine.tiles.producer.item_key("", item_hash))
    hits = store.get(keys)
    return np.concatenate([hits[key].entry.tensor for key in keys])


def test_the_tensors_are_the_tiles_that_a_chat_caches(new_rig):
    chatting, parts = new_rig(), [image(1), image(drawing(2, (40, 90))), image(1, detail="low"), image(1)]
    chatted = chatting.answer(chat(*parts, "What?"))["prefill_pool"]["items"]
    response = new_rig().answer(encode(*parts))
    assert [item["index"] for item in response["data"]] == [0, 1, 2, 3]
    for item, report, wanted in zip(response["data"], response["prefill_pool"]["items"], chatted, strict=True):
        assert (item["hash"], item["size"], report["tiles"]) == (wanted["hash"], wanted["size"], wanted["tiles"])
        np.testing.assert_array_equal(tensor_of(item), cached_tiles(chatting, item["hash"]), strict=True)


def test_a_chat_after_an_encode_encodes_nothing_and_gives_the_uncached_answer(rig, new_rig, alone):
    response, body = rig.answer(encode(image(1), return_embeddings=False)), chat("Look:", image(1))
    assert encoded(response) > 1 and "embedding" not in response["data"][0]
    fresh = new_rig(redis=rig.redis)
    answer = fresh.answer(body)
    assert encoded(answer) == fresh.media_reads == 0
    assert_same([answer], alone(body))
    assert not fresh.counts["prompt_tokens.text_before_picture"]


def test_it_needs_no_language_model_no_kv_and_no_context(rig):
    rig.engine.language_model = rig.engine.kv.admit = None
    rig.pipeline.prompts._context_tokens = 1
    [future] = rig.start(encode(image(1)))
    rig.step_until(future.done)
    assert len(tensor_of(future.result()["data"][0])) > 1


def test_it_is_counted_as_a_chat_is(new_rig):
    def counts(make_body):
        first = new_rig()
        first.answer(make_body())
        (second := new_rig(redis=first.redis)).answer(make_body())
        kinds = ("tiles.", "items.", "misses.", "requests.", "saved.encoding")
        return [+Counter({k: v for k, v in rig.counts.items() if k.startswith(kinds)}) for rig in (first, second)]

    cold, warm = counts(lambda: encode(image(1)))
    assert [cold, warm] == counts(lambda: chat(random.randbytes(4).hex(), image(1)))
    assert cold["tiles.encoded"] == warm["tiles.redis_hits"] > 0 and warm["saved.encoding_tokens"]


def test_filling_writes_what_only_the_worker_still_holds(new_rig, tmp_path):
    rig, body = new_rig(cache_dir=tmp_path), encode(image(1), return_embeddings=False)
    rig.answer(body)
    rig.redis.flushall()
    disk = rig.engine.tiles._disk
    disk.delete(key for key, _ in disk.sizes())
    assert encoded(rig.answer(body)) == 0
    for fresh in (new_rig(redis=rig.redis), new_rig(cache_dir=tmp_path)):
        assert encoded(fresh.answer(body)) == fresh.media_reads == 0


def test_filling_fails_where_redis_keeps_nothing(rig, new_rig):
    def full(commands):
        return [ResponseError("OOM") if c[0] == "SET" and "claim" not in c[1] else send([c])[0] for c in commands]

    send = partial(pipelined, rig.redis)
    refused = new_rig(transport=full)
    with pytest.raises(RequestError, match="Redis did not keep") as caught:
        refused.answer(encode(image(1), return_embeddings=False))
    assert caught.value.status == 503
    assert refused.answer(encode(image(1)))["data"][0]["embedding"]


def test_many_at_once_among_chats_run_a_few_at_a_time_and_can_be_cancelled(rig, new_rig, alone):
    chance = random.Random(0)
    seeds = [chance.randrange(12) for _ in range(30)]
    futures = [rig.pipeline.submit(rig.prepare(encode(image(seed))), as_arrays=True) for seed in seeds]
    chats = rig.start(*(bodies := [chat(image(seed), "What?") for seed in seeds[:3]]))
    rig.step()
    assert rig.engine.queued == 26
    for index in (0, 7, 29):
        futures[index].cancel()
    kept = {future: seed for future, seed in zip(futures, seeds, strict=True) if not future.cancelled()}
    rig.finish([*kept, *chats])
    assert_same(rig.finish(chats), alone(*bodies))
    other = new_rig()
    for future, seed in kept.items():
        wanted = tensor_of(other.answer(encode(image(seed)))["data"][0])
        np.testing.assert_array_equal(future.result()["data"][0]["embedding"], wanted)
    assert rig.engine.tiles.encoded == other.engine.tiles.encoded
    assert not rig.pool._on_engine and not rig.redis.keys(f"{NAMESPACE}*claim*")


def test_a_client_awaits_only_so_many_embeddings(new_rig, monkeypatch):
    monkeypatch.setattr(in_flight, "_BASE_RETURNED_TOKENS", 1)
    rig = new_rig()
    first = rig.start(encode(image(1)), encode(image(2), return_embeddings=False))
    with ThreadPoolExecutor(1) as thread:
        second = thread.submit(rig.start, encode(image(3)))
        was_held_back = not wait([second], 0.1).done
        rig.finish(first)
        rig.finish(second.result(30))
    assert was_held_back


def test_a_result_is_freed_with_its_future_and_waits_for_no_garbage_collector(rig, monkeypatch):
    def noting(event):
        shipped.append(weakref.ref(event.result.output.embedding))
        deliver(event)

    shipped, deliver = [], rig.pool._in_flight.deliver
    monkeypatch.setattr(rig.pool._in_flight, "deliver", noting)
    gc.disable()
    try:
        [encoding] = rig.finish([rig.pipeline.submit(rig.prepare(encode(image(1))), as_arrays=True)])
        shipped.append(weakref.ref(encoding["data"][0]["embedding"]))
        del encoding
        assert [array() is None for array in shipped] == [True, True]
    finally:
        gc.enable()


def test_an_idle_worker_helps_and_the_task_is_credited(rig, new_rig):
    helper, prepared = new_rig(redis=rig.redis), rig.prepare(encode(image(1)))
    [task] = prepared.tasks
    rig.engine.add(task, prepared.media.__getitem__)
    rig.engine._encodes.step(urgent=False, may_encode=False)
    tiles = task.prompt.spans[0].layout.tiles
    assert rig.engine.take_events() == [TilesMissing(task.id, 0, tiles)]
    helper.engine.help_with(task, prepared.media.__getitem__, 0)
    helper.step_until(lambda: helper.engine.tiles.encoded == tiles)
    rig.engine.step()
    assert rig.engine.take_events()[-1].result.tiles == (("encoded",) * tiles,)
    assert rig.engine.tiles.encoded == 0


def test_the_router_spreads_a_request_by_its_tiles(rig):
    router = Router(max_running=64)
    for name in "ab":
        router.add_worker(name)
    for task in rig.prepare(encode(image(0), *(image(seed, detail="low") for seed in (1, 2, 3)))).tasks:
        router.enqueue(RoutedTask(task, None, "client"))
    assert sorted(map(len, router.assign().values())) == [1, 3]


@pytest.mark.parametrize(
    ("write", "width", "times"),
    [(write_qwen2_5_vl, 512, {"second_per_grid_ts": 1.0}), (write_qwen3_vl, 4 * 512, {"timestamps": [0.25, 1.25]})],
)
def test_qwen_gets_its_grids(tmp_path, write, width, times):
    rig, clip = Rig(write(tmp_path)), video(clip_bytes(footage(4), rate=2))
    picture, film = rig.answer(encode(image(1), clip, mm_processor_kwargs={"max_pixels": 12000}))["data"]
    for item, grid, tiles in ((picture, picture["image_grid_thw"], 1), (film, film["video_grid_thw"], 2)):
        assert grid[0] == tiles and grid[2] * item["size"][1] == grid[1] * item["size"][0]
        assert tensor_of(item).shape == (np.prod(grid) // 4, width)
    assert times.items() <= film.items()


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"input": []}, "input"),
        ({"input": "a cat"}, "input"),
        (encode({"type": "text", "text": "a cat"}), "input.0"),
        (encode(image(1), max_tokens=3), "max_tokens"),
        (encode(image(1), return_token_ids=True), "return_token_ids"),
        (encode(image(1), image("missing.png")), "missing.png"),
        (encode(image(1), model="other"), "other"),
    ],
)
def test_a_bad_body_is_refused_by_name(rig, body, named):
    with pytest.raises(RequestError, match=named):
        rig.pipeline.prepare("/v1/encode", body, rig.reader)


def test_a_file_that_breaks_in_the_worker_fails_alone(rig):
    cut = file_bytes(drawing(1, (400, 300)))[:-200]
    bad, good = rig.start(encode(image(cut)), encode(image(2)))
    rig.finish([good])
    assert bad.exception(0).code == "media_error"


def test_a_response_past_the_limit_is_refused_before_the_rest_is_read(rig, monkeypatch):
    monkeypatch.setattr(responses, "MAX_RESPONSE_BYTES", len(rig.answer(encode(image(1)))["data"][0]["embedding"]) // 2)
    for body in (encode(image(2)), encode(image(2), image("missing.png"))):
        with pytest.raises(RequestError, match="limit") as caught:
            rig.start(body)
        assert caught.value.status == 413
    rig.answer(encode(image(2), image(3), return_embeddings=False))
    rig.finish([rig.pipeline.submit(rig.prepare(encode(image(2))), as_arrays=True)])


def test_a_pool_answers_and_runs_batches_that_resume(new_pool, tiny_model, rig, tmp_path):
    drawing(1).save(tmp_path / "a.png")
    wanted = rig.answer(body := encode(image(tmp_path / "a.png"), image(2)))["data"]
    batch, output = write_batch(tmp_path / "in.jsonl", [body]), tmp_path / "out.jsonl"
    with new_pool(model=str(tiny_model), precision="f32") as pool:
        answer = pool.answer(body, url="/v1/encode")
        assert pool.run(batch, output).progress.tiles_encoded == 0
        assert pool.run(batch, output).progress.kept == 1
        (tmp_path / "a.png").unlink()
        assert pool.run(batch, output).progress.unverified == 1
        assert pool.stats()["tiles"]["encoded"] == encoded(answer) > 0
    assert read_bodies(output)[0]["data"] == answer["data"]
    for item, other in zip(answer["data"], wanted, strict=True):
        np.testing.assert_allclose(tensor_of(item), tensor_of(other), atol=1e-4)
