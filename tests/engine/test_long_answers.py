"""Answers without a limit, whose KV grows as they do."""

import pytest

from prefill_pool.configs.errors import RequestError
from tests.support.random_qwen import write_qwen3_vl
from tests.support.rig import Rig
from tests.support.samples import assert_same, cached_tokens, chat, encoded, image, words
from tests.support.tiny_model import CONTEXT

BLOCK_BYTES = 2 * 2 * 32 * 32 * 4  # of the tiny model in f32
END_TOKEN = 257


def unlimited(*parts, **fields):
    return chat(*parts, max_tokens=None, **fields)


def count_preemptions(rig, monkeypatch):
    """The answers that lose their KV halfway."""
    preempted, preempt = [], rig.engine._preempt

    def counting(request):
        preempted.extend([request] * (request.prefilled and not request.done))
        preempt(request)

    monkeypatch.setattr(rig.engine, "_preempt", counting)
    return preempted


@pytest.fixture(scope="module")
def sixteen(alone):
    bodies = [
        unlimited(image(seed % 5, detail="low"), f"{seed}?", temperature=1, seed=seed, logit_bias={END_TOKEN: 4.5})
        for seed in range(16)
    ]
    return bodies, alone(*bodies)


@pytest.mark.parametrize("settings", [{}, {"attention": "plain", "prefix_cache": False, "memory_cache_bytes": 0}])
def test_sixteen_answers_in_a_pool_too_small_for_them_equal_those_given_alone(new_rig, sixteen, monkeypatch, settings):
    bodies, wanted = sixteen
    lengths = [response["usage"]["total_tokens"] for response in wanted]
    blocks = max(lengths) // 32 + 1
    assert sum(lengths) > 3 * 32 * blocks
    rig = new_rig(kv_cache_bytes=blocks * BLOCK_BYTES, **settings)
    preempted, responses = count_preemptions(rig, monkeypatch), rig.together(*bodies)
    assert_same(responses, wanted)
    assert preempted and rig.engine.kv.blocks.available == blocks
    assert encoded(*responses) == 5 and min(map(cached_tokens, responses)) >= 0


def test_a_preempted_answer_keeps_its_positions_after_a_picture(tmp_path, monkeypatch):
    model = write_qwen3_vl(tmp_path)
    bodies = [chat(image(seed), "Go", max_tokens=70, n=2, seed=seed, ignore_eos=True) for seed in range(3)]
    roomy = Rig(model)
    wanted = [roomy.answer(body) for body in bodies]
    block_bytes = roomy.engine.language_model.backend.kv[:, 0].nbytes
    rig = Rig(model, kv_cache_bytes=(wanted[0]["usage"]["prompt_tokens"] // 16 + 5) * block_bytes)
    preempted = count_preemptions(rig, monkeypatch)
    assert_same(rig.together(*bodies), wanted)
    assert preempted


def test_an_answer_without_a_limit_goes_on_to_the_end_of_the_context(rig):
    response = rig.answer(unlimited("Go", temperature=2, seed=0, logit_bias={END_TOKEN: -100}))
    assert (response["usage"]["total_tokens"], words(response)[0][1]) == (CONTEXT, "length")


def test_an_answer_that_outgrows_the_whole_pool_fails_by_name_and_frees_it(new_rig):
    rig = new_rig(kv_cache_bytes=3 * BLOCK_BYTES)
    with pytest.raises(RequestError, match=r"97 tokens, but kv_cache_bytes .* 96"):
        rig.answer(unlimited("Go", ignore_eos=True))
    assert rig.engine.kv.blocks.available == 3


@pytest.mark.parametrize("fields", [{}, {"guided_regex": "a+b"}])
def test_a_loop_is_cut_where_it_begins_unless_the_request_has_a_limit(rig, fields):
    body = unlimited("Go", logit_bias={ord("a"): 100}, logprobs=False, top_logprobs=0, **fields)
    response = rig.answer(body)
    [(text, reason)] = words(response)
    assert text == "a" and reason == "length" and response["choices"][0]["repeats_from"] == len(text)
    assert response["usage"]["completion_tokens"] < 300
    assert words(rig.answer(body | {"max_tokens": 400}))[0][0].count("a") >= 399
