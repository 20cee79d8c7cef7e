"""The options that shape a generated answer."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefill_pool.engine.logits import penalised, pick, truncated
from prefill_pool.engine.tasks import SamplingParams
from tests.parity.logits_cases import ANSWER, CASES, PROMPT, logits_of
from tests.support.samples import assert_same, chat, image, words

END = 257
WITH_STOP = {"skip_special_tokens": False, "include_stop_str_in_output": True}


def ids(response):
    return [token["bytes"] for token in response["choices"][0]["logprobs"]["content"]]


def test_the_options_agree_with_transformers_logits_processors():
    expected = json.loads((Path(__file__).parents[1] / "parity" / "logits-processors.json").read_text())
    for seed, (options, wanted) in enumerate(zip(CASES, expected, strict=True)):
        sampling = SamplingParams(**{"temperature": 1.0} | options)
        scores = truncated(penalised(logits_of(seed), sampling, PROMPT, ANSWER), sampling)
        np.testing.assert_allclose(scores, [-np.inf if s is None else s for s in wanted], atol=1e-4, err_msg=options)


@given(st.integers(0, 2**32), st.integers(1, 3000), st.floats(0.01, 2), st.floats(0, 0.9999) | st.just(1.0))
def test_a_seed_draws_what_numpys_gumbel_noise_draws_from_the_fully_sorted_tokens(seed, count, temperature, top_p):
    ours, numpys = np.random.default_rng(seed), np.random.default_rng(seed)
    sampling = SamplingParams(temperature, top_p)
    for logits in np.random.default_rng(seed + 1).normal(0, 3, (3, count)).astype(np.float32):
        scaled = logits.astype(np.float64) / temperature
        if top_p < 1:
            order = np.argsort(-scaled)
            mass = np.cumsum(np.exp(scaled[order] - scaled.max()))
            scaled[order[np.searchsorted(mass, top_p * mass[-1]) + 1 :]] = -np.inf
        np.testing.assert_array_equal(np.sort(truncated(logits, sampling)), np.sort(scaled))
        assert pick(logits, sampling, ours) == (scaled + numpys.gumbel(size=count)).argmax()


@pytest.mark.parametrize("top_p, kept", [(0, 1), (0.25, 3), (0.5, 5), (0.99, 10)])
def test_top_p_keeps_only_as_many_equally_likely_tokens_as_it_needs(top_p, kept):
    assert np.isfinite(truncated(np.full(10, 0.1, np.float32), SamplingParams(0.7, top_p))).sum() == kept


def test_frequency_and_presence_follow_openais_formula_and_spare_the_prompt():
    scores = penalised(
        np.zeros(4, np.float32), SamplingParams(frequency_penalty=0.5, presence_penalty=2), [0], [1, 2, 2]
    )
    assert scores.tolist() == [0, -2.5, -3, 0]


@pytest.mark.parametrize("option", [{"top_k": 1}, {"min_p": 1}, {"top_p": 0}])
def test_sampling_from_one_token_is_greedy(rig, option):
    greedy = chat("Hi", max_tokens=12)
    assert_same([rig.answer(greedy | {"temperature": 2} | option)], [rig.answer(greedy)])


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_a_penalty_breaks_up_a_loop(rig, penalty):
    looping = chat("Hi", max_tokens=60, ignore_eos=True)
    plain, penalty = rig.together(looping, looping | {penalty: 2})
    assert len({*map(bytes, ids(penalty))}) > len({*map(bytes, ids(plain))})


@pytest.mark.parametrize("settings", [{}, {"attention": "plain"}, {"kv_cache_bytes": 6 * 32 * 512, "chunk_tokens": 7}])
def test_several_answers_take_one_prefill_whether_or_not_there_is_room_for_lanes(new_rig, alone, settings):
    body = chat(image(1), "Hi", max_tokens=12, temperature=1, seed=5)
    [one], [several] = alone(body), alone(body | {"n": 4})
    rig = new_rig(**settings)
    got = rig.answer(body | {"n": 4})
    assert words(got) == words(several) and len(set(words(got))) == 4 and words(got)[:1] == words(one)
    assert_same(*([{"choices": [choice]} for choice in each["choices"]] for each in (got, several)))
    assert rig.counts["prompt_tokens.computed"] == got["usage"]["prompt_tokens"] == one["usage"]["prompt_tokens"]
    assert got["usage"]["completion_tokens"] == sum(len(choice["logprobs"]["content"]) for choice in got["choices"])
    assert [choice["index"] for choice in got["choices"]] == [0, 1, 2, 3]


def test_a_limit_of_the_whole_context_is_as_many_tokens_as_fit(rig):
    [task] = rig.prepare(chat("Hi", max_tokens=rig.model.context_tokens)).tasks
    assert len(task.prompt.token_ids) + task.goal.max_tokens == rig.model.context_tokens


@pytest.mark.parametrize(
    "fields, text, reason, tokens",
    [
        ({}, "", "stop", 1),
        ({"skip_special_tokens": False}, "", "stop", 1),
        ({"min_tokens": 2}, "aa", "stop", 3),
        ({"ignore_eos": True}, "", "length", 4),
        ({"ignore_eos": True, "skip_special_tokens": False}, "<end_of_utterance>" * 4, "length", 4),
        ({"ignore_eos": True, "skip_special_tokens": False, "stop": "of_"}, "<end_", "stop", 1),
        ({"logit_bias": {"97": 100}, "stop_token_ids": [97]}, "", "stop", 1),
        ({"logit_bias": {"97": 100}, "stop": "a", "min_tokens": 2}, "aa", "stop", 3),
        (WITH_STOP | {"stop": ["</doctag>", "<end_of_utterance>"]}, "", "stop", 1),
        (WITH_STOP | {"ignore_eos": True, "stop": ["ance", "of_"]}, "<end_of_", "stop", 1),
        (WITH_STOP | {"logit_bias": {"258": 100}, "stop": "<image><image>"}, "<image><image>", "stop", 2),
        (WITH_STOP | {"logit_bias": {"258": 100}, "stop_token_ids": [258]}, "<image>", "stop", 1),
        (WITH_STOP | {"logit_bias": {"258": 100}, "spaces_between_special_tokens": False}, "<image>" * 4, "length", 4),
    ],
)
def test_where_an_answer_ends(rig, fields, text, reason, tokens):
    response = rig.answer(chat("Hi", max_tokens=4, logit_bias={str(END): 100, "97": 50}) | fields)
    assert (words(response), response["usage"]["completion_tokens"]) == ([(text, reason)], tokens)
