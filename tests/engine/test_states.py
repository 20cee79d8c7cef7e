"""A decoder with recurrent layers gives the answers that it gives alone, whatever state it goes on from."""

import os
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefill_pool.engine.devices import Device
from tests.support.random_qwen3_5 import write_qwen3_5
from tests.support.rig import Rig
from tests.support.samples import assert_same, cached_tokens, chat, choose, classify, image, messages, numbers, words

SMALL = {"mm_processor_kwargs": {"min_pixels": 40_000, "max_pixels": 60_000}}
SYSTEM = {"role": "system", "content": "You describe pictures for a catalogue. " * 3}
PRECISIONS = ["f32", pytest.param("int16", marks=pytest.mark.kernels)]


@pytest.fixture(scope="module")
def new_rig(tmp_path_factory):
    return partial(Rig, write_qwen3_5(tmp_path_factory.mktemp("qwen3.5")), kv_cache_bytes="32MB")


@pytest.fixture(scope="module")
def alone(new_rig):
    rig = new_rig(prefix_cache=False)
    return lambda *bodies: [rig.answer(body) for body in bodies]


def questions(seed, count=4):
    return [chat(image(seed), f"Question {number}?", **SMALL) for number in range(count)]


def picture_end(rig, body):
    return rig.prepare(body).tasks[0].prompt.spans[-1].end


def test_questions_that_come_together_prefill_their_picture_once(new_rig, alone):
    rig, bodies = new_rig(), [*questions(1), *questions(2)]
    responses, end = rig.together(*bodies), picture_end(rig, bodies[0])
    assert end % 32 and list(map(cached_tokens, responses)) == [0, end, end, end] * 2
    assert_same(responses, alone(*bodies))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_fresh_worker_goes_on_from_the_state_that_another_stored(new_rig, precision):
    first, bodies = new_rig(precision=precision), questions(1)
    first.answer(chat(image(1), "Something else?", **SMALL))
    fresh = new_rig(first.redis, precision=precision)
    responses = fresh.together(*bodies)
    assert {*map(cached_tokens, responses)} == {picture_end(fresh, bodies[0])} and not fresh.media_reads
    assert fresh.counts["tiles.prefix_hits"] == 4 and fresh.counts["prompt_tokens.redis_hits"]
    cold = [first.answer(body | {"cache_salt": str(at)}) for at, body in enumerate(bodies)]
    assert not any(map(cached_tokens, cold))
    assert_same(responses, cold, tolerance=0 if precision == "int16" else 1e-3)


def test_any_value_may_be_missing_or_damaged(new_rig, alone):
    first, [body] = new_rig(), questions(1, 1)
    first.answer(body)
    stored = {key: first.redis.get(key) for key in first.redis.keys("prefill-pool:kv:*")}
    fresh, hits = new_rig(first.redis), []
    for key, value in stored.items():
        first.redis.mset(stored | {key: value[:-1] + bytes([value[-1] ^ 1])})
        fresh.engine.kv._checkpoints.clear()
        fresh.engine.kv.blocks = type(fresh.engine.kv.blocks)(fresh.engine.kv.capacity_tokens // 32)
        assert_same([response := fresh.answer(body)], alone(body))
        hits.append(cached_tokens(response))
    assert hits.count(0) >= 3  # a block, the state and its tail


def test_a_shared_beginning_gets_a_state_once_two_prompts_have_parted_there(new_rig, alone):
    bodies = [chat(messages=[SYSTEM, *messages(image(seed), "What?")], **SMALL) for seed in range(4)]
    responses = new_rig().together(*bodies)
    assert list(map(cached_tokens, responses)) == [0, 0, 128, 128]
    assert_same(responses, alone(*bodies))


def test_those_who_wait_for_a_state_go_on_when_its_task_is_cancelled(new_rig, alone):
    rig, bodies = new_rig(chunk_tokens=16), questions(1)
    first, *others = rig.start(*bodies)
    rig.step_until(lambda: any(state.trunk.computed for state in rig.engine._running[:1]))
    first.cancel()
    assert_same(rig.finish(others), alone(*bodies[1:]))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_draft_that_fails_leaves_no_trace_in_the_state(new_rig, precision):
    rig, letters = new_rig(precision=precision), {str(token): 100 for token in range(97, 123)}
    body = chat(image(1), "Go on.", max_tokens=60, logit_bias=letters, frequency_penalty=0.3, **SMALL)
    [(text, _)] = words(plain := rig.answer(body))
    wrong = "".join("_" if place % 9 == 8 else letter for place, letter in enumerate(text))
    drafted = rig.answer(body | {"prediction": {"type": "content", "content": wrong}})
    assert min(drafted["usage"]["completion_tokens_details"].values()) > 5
    assert_same([drafted], [plain], tolerance=0 if precision == "int16" else 1e-3)


def test_long_answers_outlive_their_preemption(new_rig, alone, monkeypatch):
    rig, preempted = new_rig(kv_cache_bytes="8MB"), []
    rig.engine.kv.blocks = type(rig.engine.kv.blocks)(9)
    monkeypatch.setattr(rig.engine, "_preempt", lambda it, real=rig.engine._preempt: preempted.append(it) or real(it))
    bodies = [body | {"max_tokens": 70, "ignore_eos": True} for body in questions(1, 3)]
    assert_same(rig.together(*bodies), alone(*bodies))
    assert preempted


def test_without_our_kernels_the_rule_runs_in_numpy(new_rig, alone, monkeypatch):
    wanted = alone(*(bodies := questions(1, 2)))
    monkeypatch.setattr(Device, "any_kernels", lambda _: None)
    assert_same(new_rig().together(*bodies), wanted)


BODIES = [
    *questions(1, 2),
    chat(image(1), "Twice?", n=3, seed=1, **SMALL),
    choose(image(1), "Which?", choices=["red", "reddish", "dark blue", "1", "10"]) | SMALL,
    classify(image(2), "What is it?", choices=["cat", "dog"]) | SMALL,
    chat(image(2), "As JSON.", max_tokens=12, structured_outputs={"regex": r'\{"n": [0-9]\}'}, **SMALL),
    chat(messages=[SYSTEM, *messages(image(1), image(2), "Compare.")], **SMALL),
    chat(messages=[SYSTEM, *messages("No picture.")]),
    {"messages": messages(image(1), "In one word:"), **SMALL},
]


@pytest.fixture(scope="module")
def crowded(new_rig, alone):
    """Two workers with one Redis, and room for few states."""
    first = new_rig(kv_cache_bytes="5MB", chunk_tokens=23)
    return [first, new_rig(first.redis, kv_cache_bytes="8MB", chunk_tokens=200)], alone(*BODIES)


@settings(max_examples=10)
@given(st.lists(st.lists(st.integers(0, len(BODIES) - 1), min_size=1, max_size=5), min_size=2, max_size=3))
def test_any_mix_of_goals_gets_the_answers_of_each_alone(crowded, rounds):
    (rigs, wanted), salt = crowded, os.urandom(4).hex()
    for turn, chosen in enumerate(rounds):
        responses = rigs[turn % 2].together(*(BODIES[at] | {"cache_salt": salt} for at in chosen))
        for response, at in zip(responses, chosen, strict=True):
            assert words(response) == words(wanted[at])
            np.testing.assert_allclose(numbers(response), numbers(wanted[at]), atol=2e-3, rtol=0)
    assert not any(rig.engine.kv._runs for rig in rigs)
