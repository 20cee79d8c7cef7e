import gc
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefill_pool.configs.errors import RequestError
from prefill_pool.engine.task_state import TaskState
from tests.support.samples import assert_same, chat, choose, drawing, encoded, file_bytes, image, messages, numbers

BLOCK_BYTES = 2 * 2 * 32 * 32 * 4  # of the tiny model in f32
MIXED = [
    chat("Before ", image(1), " between ", image(2), " after", max_tokens=6),
    chat("Only text, but enough of it to fill more than one block of the cache."),
    choose(image(1), "Which?", choices=["cat", "a rather longer choice that runs into the next block", "x"]),
    {"messages": messages(image(3), "Embed.")},
]


@pytest.mark.parametrize("chunk_tokens", [1, 7, 64, 65])
def test_chunked_equals_whole(new_rig, alone, chunk_tokens):
    responses = new_rig(chunk_tokens=chunk_tokens).together(*MIXED)
    assert_same(responses, alone(*MIXED))
    assert responses[0]["prefill_pool"]["chunks"] >= math.ceil(responses[0]["usage"]["prompt_tokens"] / chunk_tokens)


def test_only_the_tiles_that_a_chunk_touches_are_encoded(new_rig):
    rig = new_rig(chunk_tokens=20)
    rig.start(chat(image(1)))
    rig.step_until(lambda: rig.engine._running and rig.engine._running[0].trunk.computed >= 20)
    assert rig.engine.tiles.encoded == 1


def test_a_full_kv_cache_makes_requests_wait(new_rig, alone):
    bodies = MIXED * 3
    assert_same(new_rig(kv_cache_bytes=8 * BLOCK_BYTES).together(*bodies), alone(*bodies))


def test_choices_need_no_room_beyond_one_sequence(new_rig, alone):
    body = choose("Which?", choices=[f"choice number {number}" for number in range(40)])
    assert_same([new_rig(kv_cache_bytes=2 * BLOCK_BYTES).answer(body)], alone(body))


def test_a_request_that_can_never_fit_is_refused_with_both_numbers(new_rig):
    rig = new_rig(kv_cache_bytes=2 * BLOCK_BYTES)
    with pytest.raises(RequestError, match=r"119 tokens.* 64"):
        rig.answer(chat("x" * 100, max_tokens=1))
    with pytest.raises(RequestError, match=r"1019 tokens.* 9.* 1024"):
        rig.answer(chat("x" * 1000, max_tokens=9))


def test_a_repeated_prompt_of_whole_blocks_still_computes_its_last_token(rig):
    body = chat("x" * 45)
    first, second = rig.answer(body), rig.answer(body)
    assert first["usage"]["prompt_tokens"] == 64
    assert_same([second], [first])


@pytest.mark.parametrize("size, tiles", [((1, 1), 5), ((1, 3000), 3), ((513, 511), 5), ((3000, 1), 3)])
def test_placeholders_and_embeddings_agree_in_count(rig, size, tiles):
    response = rig.answer(chat(image(drawing(1, size)), return_token_ids=True))
    assert response["prefill_pool"]["items"][0]["tiles"] == tiles
    assert response["prompt_token_ids"].count(258) == 16 * tiles


def live_tasks():
    gc.collect()
    return sum(type(thing) is TaskState for thing in gc.get_objects())


def test_nothing_leaks_from_answered_failed_and_cancelled_requests(new_rig):
    rig = new_rig(memory_cache_bytes=100_000, kv_cache_bytes=40 * BLOCK_BYTES)
    before = live_tasks()
    for seed in range(0, 210, 5):
        cut = file_bytes(drawing(seed))[:-60]
        futures = rig.start(
            *(chat(image(seed + offset, detail="low")) for offset in range(3)), chat(image(cut)), MIXED[2]
        )
        for _ in range(seed % 7):
            rig.step()
        futures[seed % 3].cancel()
        rig.step_until(lambda futures=futures: all(future.done() for future in futures))
        assert isinstance(futures[3].exception(), RequestError)
    assert live_tasks() <= before
    assert rig.engine.kv.blocks.available == 40
    assert rig.engine.tiles.store._memory._entries.currsize <= 100_000


parts = st.lists(st.sampled_from(["", "Hi", "x" * 40]) | st.integers(1, 3).map(image), min_size=1, max_size=3)
bodies = st.one_of(
    parts.map(lambda given: chat(*given)),
    parts.map(lambda given: choose(*given, choices=["a", "bcd", "bcdef" * 8])),
    parts.map(lambda given: chat(*given, max_tokens=20, n=3, seed=1, ignore_eos=True)),
    parts.map(lambda given: {"messages": messages(*given)}),
)


@settings(max_examples=25)
@given(st.lists(bodies, min_size=1, max_size=6), st.integers(3, 200), st.integers(12, 40), st.integers(0, 30))
def test_batched_equals_alone_whatever_is_cancelled(new_rig, alone, batch, chunk_tokens, blocks, cancel_after):
    rig = new_rig(chunk_tokens=chunk_tokens, kv_cache_bytes=blocks * BLOCK_BYTES)
    doomed, *futures = rig.start(batch[0], *batch)
    for _ in range(cancel_after):
        rig.step()
    doomed.cancel()
    assert_same(rig.finish(futures), alone(*batch))


def test_prefill_only_fills_the_cache_and_writes_nothing(rig):
    response = rig.answer(chat(image(1), max_tokens=0))
    assert (response["choices"][0]["message"]["content"], response["usage"]["completion_tokens"]) == ("", 0)
    assert encoded(response) == 5 and encoded(rig.answer(chat(image(1), "Now?"))) == 0


def test_a_stop_string_ends_the_text_before_it(rig):
    text = rig.answer(chat("Go", max_tokens=60))["choices"][0]["message"]["content"]
    stop = next(character for character in text[3:] if character.isascii() and character not in text[:3])
    choice = rig.answer(chat("Go", max_tokens=60, stop=stop))["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == (text[: text.index(stop)], "stop")


def test_a_seed_fixes_the_sample_whatever_runs_beside_it(rig):
    one, other = (chat("Go", max_tokens=8, temperature=1.5, seed=seed) for seed in (1, -2))
    first, second, _ = rig.together(one, other, MIXED[0])
    assert_same([rig.answer(one)], [first])
    assert first["choices"][0]["message"] != second["choices"][0]["message"]


def test_samples_follow_the_probabilities_within_top_p(rig):
    ranked = rig.answer(chat("Go", max_tokens=1))["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    first, second = np.exp([rival["logprob"] for rival in ranked[:2]])
    draws = rig.together(
        *(chat("Go", max_tokens=1, temperature=1, top_p=first + second / 2, seed=n) for n in range(400))
    )
    drawn = [draw["choices"][0]["logprobs"]["content"][0]["bytes"] for draw in draws]
    assert drawn.count(ranked[0]["bytes"]) + drawn.count(ranked[1]["bytes"]) == 400
    assert drawn.count(ranked[0]["bytes"]) / 400 == pytest.approx(first / (first + second), abs=0.08)


def test_a_list_of_inputs_equals_each_alone(rig):
    inputs = ["one", [5, 6, 7], "three"]
    assert numbers(rig.answer({"input": inputs, "own_token_ids": True})) == pytest.approx(
        [value for given in inputs for value in numbers(rig.answer({"input": given, "own_token_ids": True}))], abs=1e-5
    )


def test_an_urgent_request_is_answered_before_a_batch_gets_another_tile(new_rig, alone):
    rig, body = new_rig(max_running=4), chat(image(99, detail="low"), max_tokens=5)
    batch = rig.start(*(chat(image(seed)) for seed in range(8)))
    rig.step_until(lambda: rig.engine.tiles.encoded == 2)
    prepared = rig.prepare(chat("Hi", max_tokens=9))
    [response] = rig.finish([rig.pipeline.submit(replace(prepared, tasks=(replace(prepared.tasks[0], urgent=True),)))])
    assert rig.engine.tiles.encoded == 2 and not any(future.done() for future in batch)
    assert_same([response, rig.answer(body)], alone(chat("Hi", max_tokens=9), body))


def test_an_urgent_request_that_rests_on_a_batchs_prefix_does_not_starve_it(rig, alone):
    rig.start(chat(image(1), "Batch"))
    rig.step()
    prepared = rig.prepare(chat(image(1), "Urgent"))
    responses = rig.finish([rig.pipeline.submit(replace(prepared, tasks=(replace(prepared.tasks[0], urgent=True),)))])
    assert_same(responses, alone(chat(image(1), "Urgent")))
