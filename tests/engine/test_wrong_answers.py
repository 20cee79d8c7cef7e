"""Ways in which caches like this one have given wrong answers."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from prefill_pool.cache.schema.keys import Producer, digest
from prefill_pool.configs.errors import RequestError
from prefill_pool.engine.devices import native_precisions
from prefill_pool.engine.encoder import Encoder
from prefill_pool.engine.engine import Engine
from tests.support.rig import Rig
from tests.support.samples import assert_same, cached_tokens, chat, differ, drawing, encoded, file_bytes, image
from tests.support.tiny_model import write_tiny_model

A, B = image(1), image(2)
TILES = 5  # of each
GROUPINGS = [chat(*items, "What?") for items in ([A], [B], [A, B], [B, A], [A, B, A])]


def check_groupings(rig, wanted):
    together = rig.together(*GROUPINGS)
    afterwards = [rig.answer(body) for body in GROUPINGS]
    assert_same(together, wanted)
    assert_same(afterwards, wanted)
    assert rig.engine.tiles.encoded == encoded(*together) == 2 * TILES


def test_requests_in_one_step_answer_as_they_do_alone_and_encode_each_picture_once(rig, alone):
    check_groupings(rig, alone(*GROUPINGS))


def test_that_check_fails_if_keys_come_from_the_whole_batch(rig, alone, monkeypatch):
    wanted, real = alone(*GROUPINGS), Producer.item_key

    def key_of_the_batch(producer, salt, _own_digest):
        batch = sorted(span.digest for request in rig.engine._running for span in request.task.prompt.spans)
        return real(producer, salt, digest(*batch))

    monkeypatch.setattr(Producer, "item_key", key_of_the_batch)
    with pytest.raises(AssertionError):
        check_groupings(rig, wanted)


def test_that_check_fails_if_two_pictures_are_swapped(rig, alone, monkeypatch):
    wanted, real = alone(*GROUPINGS), Engine.add

    def add_swapped(engine, task, read_media):
        spans = task.prompt.spans
        swapped = tuple(replace(span, digest=other.digest) for span, other in zip(spans, spans[::-1], strict=True))
        real(engine, replace(task, prompt=replace(task.prompt, spans=swapped)), read_media)

    monkeypatch.setattr(Engine, "add", add_swapped)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_groupings(rig, wanted)


def paletted(palette_seed):
    picture = Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8))
    picture.putpalette(np.random.default_rng(palette_seed).bytes(192))
    return picture


def one_pixel_changed():
    picture = drawing(1)
    picture.putpixel((5, 5), tuple(255 - value for value in picture.getpixel((5, 5))))
    return picture


@pytest.mark.parametrize(
    "first, second",
    [
        (drawing(1), Image.frombytes("RGB", (48, 64), drawing(1).tobytes())),
        (paletted(1), paletted(2)),
        (drawing(1), one_pixel_changed()),
    ],
    ids=["another shape", "another palette", "one pixel"],
)
def test_pictures_that_nearly_agree_get_their_own_answers(rig, alone, first, second):
    rig.answer(chat(image(first), "What?"))
    response = rig.answer(chat(image(second), "What?"))
    assert encoded(response) > 0
    assert_same([response], alone(chat(image(second), "What?")), tolerance=1e-4)


def test_a_uuid_is_not_trusted(rig, alone):
    bodies = [chat(part | {"uuid": "same"}, "What?") for part in (A, B)]
    responses = [rig.answer(body) for body in bodies]
    assert differ(*responses)
    assert_same(responses, alone(*GROUPINGS[:2]))


def test_a_file_is_known_by_the_bytes_that_were_hashed(rig, alone, tmp_path):
    path, body = tmp_path / "photo.png", chat(image(tmp_path / "photo.png"), "What?")
    drawing(1).save(path)
    started = rig.start(body)
    drawing(2).save(path)
    assert_same([*rig.finish(started), rig.answer(body)], alone(*GROUPINGS[:2]))
    assert encoded(rig.answer(GROUPINGS[0])) == 0


def test_the_same_text_around_two_pictures_shares_nothing_past_their_start(rig, alone):
    bodies = [chat("x" * 70, part, "y" * 70) for part in (A, B)]
    responses = [rig.answer(body) for body in bodies]
    assert_same(responses, alone(*bodies))
    assert cached_tokens(responses[1]) <= len("<User: ") + 70


def test_another_tiling_is_no_hit(rig, alone):
    rig.answer(GROUPINGS[0])
    body = GROUPINGS[0] | {"mm_processor_kwargs": {"size": {"longest_edge": 96}}}
    response = rig.answer(body)
    assert encoded(response) == 10
    assert_same([response], alone(body))


def test_another_precision_is_no_hit(rig, new_rig):
    f32, bf16 = (Producer.of("v", "l", precision, precision) for precision in ("f32", "bf16"))
    assert f32.encoder != bf16.encoder and f32.language_model != bf16.language_model
    rig.answer(GROUPINGS[0])
    best = native_precisions()["CPU"][0]
    assert encoded(new_rig(rig.redis, precision=best).answer(GROUPINGS[0])) == (0 if best == "f32" else TILES)


def test_other_weights_under_the_same_name_are_no_hit(tmp_path):
    first = Rig(write_tiny_model(tmp_path, seed=1))
    first.answer(GROUPINGS[0])
    response = Rig(write_tiny_model(tmp_path, seed=2), first.redis).answer(GROUPINGS[0])
    assert (encoded(response), cached_tokens(response)) == (TILES, 0)


def test_the_same_weights_elsewhere_hit_with_the_same_bits_and_decode_nothing(rig, tiny_model, tmp_path):
    cold = rig.answer(GROUPINGS[0])
    other = Rig(shutil.copytree(tiny_model, tmp_path / "copy"), rig.redis, prefix_cache=False)
    assert_same([other.answer(GROUPINGS[0])], [cold], tolerance=0)
    assert (other.engine.tiles.encoded, other.media_reads, other.counts["tiles.redis_hits"]) == (0, 0, TILES)


def test_equal_pixels_in_another_file_are_a_hit(rig):
    rig.answer(GROUPINGS[0])
    assert encoded(rig.answer(chat(image(file_bytes(drawing(1), "BMP")), "What?"))) == 0


def test_tenants_share_nothing(rig, new_rig):
    rig.answer(GROUPINGS[0])
    for salt, worker in [("one", rig), ("two", rig), ("three", new_rig(rig.redis))]:
        response = worker.answer(chat(A, "What?", cache_salt=salt))
        assert (encoded(response), cached_tokens(response)) == (TILES, 0)


def test_a_sick_encoder_gives_an_error_and_stores_nothing(rig, alone, monkeypatch):
    with monkeypatch.context() as sick:
        sick.setattr(Encoder, "_infer", lambda *_: np.full((16, 64), np.nan, np.float32))
        with pytest.raises(RequestError, match="not finite"):
            rig.answer(GROUPINGS[0])
    assert not rig.redis.keys("prefill-pool:tile:*")
    assert_same([rig.answer(GROUPINGS[0])], alone(GROUPINGS[0]))


@pytest.mark.parametrize(
    "damage",
    [
        lambda value, _: value[:-4],
        lambda value, _: value[:-1] + bytes([value[-1] ^ 1]),
        lambda _, neighbour: neighbour,
        lambda *_: b"",
    ],
    ids=["cut", "flipped bit", "another key's", "empty"],
)
def test_a_damaged_value_is_a_counted_miss(rig, new_rig, damage):
    cold = rig.answer(GROUPINGS[0])
    keys = [key for key in sorted(rig.redis.keys()) if rig.redis.type(key) == b"string"]
    values = rig.redis.mget(keys)
    for key, value, neighbour in zip(keys, values, values[1:] + values[:1], strict=True):
        rig.redis.set(key, damage(value, neighbour))
    fresh = new_rig(rig.redis)
    assert_same([fresh.answer(GROUPINGS[0])], [cold])
    assert fresh.engine.tiles.encoded == TILES
    assert fresh.redis_tier.errors > TILES


@pytest.mark.parametrize("flush_every", [1, 2, 5])
def test_eviction_between_lookup_and_use_does_no_harm(new_rig, alone, flush_every):
    warm = new_rig()
    warm.together(*GROUPINGS[:2])
    rig = new_rig(warm.redis, memory_cache_bytes=5000, chunk_tokens=7)
    futures, steps = rig.start(*GROUPINGS), iter(range(1, 100_000))

    def flush_and_check():
        if next(steps) % flush_every == 0:
            rig.redis.flushall()
        return all(future.done() for future in futures)

    rig.step_until(flush_and_check)
    assert_same(rig.finish(futures), alone(*GROUPINGS))


def test_a_worker_that_finds_another_grid_fails_the_line(rig):
    prepared = rig.prepare(GROUPINGS[0])
    task = prepared.tasks[0]
    span = replace(task.prompt.spans[0], layout=replace(task.prompt.spans[0].layout, rows=4, columns=1))
    with pytest.raises(RequestError, match="header"):
        rig.finish([rig.pool.submit(replace(task, prompt=replace(task.prompt, spans=(span,))), prepared.media)])
