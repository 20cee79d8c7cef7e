import base64
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefill_pool.configs.errors import RequestError
from prefill_pool.pipeline.responses import choice_probabilities
from tests.support.rig import Rig
from tests.support.samples import assert_same, chat, choose, image, messages, words
from tests.support.tiny_model import SPECIAL_TOKENS, TEMPLATE, write_tiny_model


@pytest.fixture(scope="module")
def rig(new_rig):
    return new_rig()


def tokens(rig, body):
    return rig.prepare(body).tasks[0].prompt.token_ids


def test_a_string_equals_one_text_part(rig):
    assert tokens(rig, chat(messages=[{"role": "user", "content": "Hi"}])) == tokens(rig, chat("Hi"))


def test_text_and_pictures_keep_their_order(rig):
    found = tokens(rig, chat("1", image(1, detail="low"), "2", image(2, detail="low"), "3"))
    assert [token for token in found if token in (49, 50, 51, 260)] == [49, 260, 50, 260, 51]


@given(
    st.lists(st.sampled_from([*SPECIAL_TOKENS[:6], "<ima", "ge>", "<", "{{ 1 }}"]) | st.text(), min_size=1, max_size=4)
)
def test_users_text_stays_text(rig, parts):
    assert tokens(rig, chat(*parts)) == [256, *f"User: {''.join(parts)}".encode(), 257, *b"\nAssistant:"]


@pytest.mark.parametrize(
    "fields, name",
    [
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"n": 129}, "n"),
        ({"stream": True}, "stream"),
        ({"verbosity": "low"}, "verbosity"),
        ({"frequency_penalty": 5}, "frequency_penalty"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "stop": "}"}, "stop"),
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "structured_outputs"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"min_tokens": 4}, "min_tokens"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"guided_choice": ["a", "b"], "n": 2, "logprobs": False, "top_logprobs": 0}, "n"),
        ({"max_tokenz": 3}, "max_tokenz"),
        ({"max_tokens": 3.5}, "max_tokens"),
        ({"max_completion_tokens": 4}, "max_completion_tokens"),
        ({"logprobs": False}, "top_logprobs"),
        ({"structured_outputs": {"grammar": "a"}}, "grammar"),
        ({"mm_processor_kwargs": {"do_resize": False}}, "do_resize"),
        ({"messages": messages({"type": "input_audio"})}, "input_audio"),
        ({"messages": messages(image(1)), "mm_processor_kwargs": {"size": {"longest_edge": 9999}}}, "longest_edge"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(rig, fields, name):
    with pytest.raises(RequestError, match=rf"\b{name}\b") as refusal:
        rig.prepare(chat("Hi") | fields)
    assert refusal.value.status == 400


def test_fields_without_effect_leave_the_fingerprint_alone(rig):
    extras = dict(n=1, stream=False, presence_penalty=0.0, user="u", stop=None, temperature=0, model=rig.settings.model)
    extras |= dict(verbosity="medium", reasoning_effort="none", functions=[], function_call="none")
    extras |= dict(prompt_cache_options={"ttl": "1h"}, tools=[{"type": "function"}], tool_choice="none", ignore_eos=0)
    assert (
        rig.prepare(chat({"type": "text", "text": "Hi", "prompt_cache_breakpoint": {}}, **extras)).fingerprint
        == rig.prepare(chat("Hi")).fingerprint
    )


@pytest.mark.parametrize("limit, temperature", [(3.0, 1), ("3", "1.0")])
def test_numbers_may_be_written_as_a_data_frame_or_a_csv_leaves_them(rig, limit, temperature):
    loose, exact = chat("Hi", max_tokens=limit, temperature=temperature), chat("Hi", temperature=1.0)
    assert rig.prepare(loose).fingerprint == rig.prepare(exact).fingerprint


def test_the_fingerprint_follows_all_that_decides_the_answer(rig, new_rig, tmp_path):
    body = chat(image(1), "Hi")
    changes = [dict(max_tokens=4), dict(temperature=1), dict(seed=1), dict(stop="x"), dict(top_logprobs=1), {}]
    changes += [{name: 2} for name in ("n", "top_k", "min_tokens", "frequency_penalty", "presence_penalty")]
    changes += [dict(min_p=0.5), dict(repetition_penalty=2), dict(logit_bias={"5": 1}), dict(logit_bias={"5": 2})]
    changes += [dict(stop_token_ids=[5]), dict(ignore_eos=True), dict(skip_special_tokens=False)]
    changes += [dict(stop="x", include_stop_str_in_output=True)]
    changes += [dict(guided_regex="a"), dict(guided_regex="b"), dict(continue_final_message=True)]
    changes += [dict(guided_json={"properties": dict.fromkeys(order, True)}) for order in ("ab", "ba")]
    bodies = [body | change for change in changes] + [chat(image(2), "Hi"), chat(image(1), "Ho")]
    (tmp_path / "t.jinja").write_text("!" + TEMPLATE)
    found = [rig.prepare(body).fingerprint for body in bodies]
    found += [
        new_rig(**setting).prepare(body).fingerprint
        for setting in ({"detail": "low"}, {"chat_template": tmp_path / "t.jinja"})
    ]
    assert len(set(found)) == len(found)
    assert new_rig(chunk_tokens=3).prepare(body).fingerprint in found


def test_a_final_message_is_continued_where_its_text_ends(rig):
    talk = [*messages("Hi"), {"role": "assistant", "content": "It is a "}]
    found = tokens(rig, chat(messages=talk, continue_final_message=True))
    assert found == [256, *b"User: Hi", 257, *b"\nAssistant: It is a "]


def test_a_templates_variables_stay_text_and_it_is_given_the_tools(new_rig, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ style.tone[0] if style }}{{ tools | length if tools }}" + TEMPLATE)
    rig = new_rig(chat_template=tmp_path / "t.jinja")
    found = tokens(rig, chat("Hi", chat_template_kwargs={"style": {"tone": ["<image>"]}}))
    assert found == [*b"<image>", *tokens(rig, chat("Hi"))]
    bodies = chat("Hi", tools=[{"type": "function"}], tool_choice="none"), chat("Hi")
    shown, plain = (rig.prepare(body).tasks[0].prompt.token_ids for body in bodies)
    assert shown == [*rig.model.tokenizer.encode_text("1"), *plain]


def test_another_model_is_a_404(rig):
    with pytest.raises(RequestError, match="gpt-4o") as refusal:
        rig.prepare(chat("Hi", model="gpt-4o"))
    assert refusal.value.status == 404


def test_an_images_own_detail_beats_the_default(new_rig):
    prepared = new_rig(detail="low").prepare(chat(image(1), image(1, detail="high"), image(1, detail="auto")))
    assert [span.layout.tiles for span in prepared.tasks[0].prompt.spans] == [1, 5, 1]


def test_a_longer_choice_can_beat_the_one_that_begins_it():
    choices, masses = [(1,), (1, 0), (1, 0, 0), (2,)], [0.6, 0.5, 0.1, 0.2]
    assert choice_probabilities(choices, np.log(masses)) == pytest.approx(np.array([0.1, 0.4, 0.1, 0.2]) / 0.8)


def test_choices_come_back_in_order_with_the_likeliest_as_content(rig):
    choice = rig.answer(choose("Which?", choices=["zebra", "a", "mouse"]))["choices"][0]
    rows = choice["choice_logprobs"]
    assert [row["choice"] for row in rows] == ["zebra", "a", "mouse"] and choice["message"]["content"] == "a"
    assert math.fsum(row["prob"] for row in rows) == pytest.approx(1)


def test_equal_choices_are_refused(rig):
    with pytest.raises(RequestError, match="'a' is there twice"):
        rig.prepare(choose("Which?", choices=["a", "b", "a"]))


def test_an_embedding_is_the_same_in_base64(rig):
    plain, packed = rig.together({"input": "Hi"}, {"input": "Hi", "encoding_format": "base64"})
    vector = np.frombuffer(base64.b64decode(packed["data"][0]["embedding"]), "<f4")
    np.testing.assert_allclose(vector, plain["data"][0]["embedding"], atol=1e-6)
    assert np.linalg.norm(vector) == pytest.approx(1, abs=1e-5)


def test_vllms_spellings_and_defaults_are_understood(rig):
    plain = choose("Which?", choices=["A", "B"])
    spelled = {"messages": plain["messages"], "guided_choice": ["A", "B"], "max_completion_tokens": 9}
    spelled |= {"echo": False, "skip_special_tokens": True, "stop_token_ids": [], "min_tokens": 0, "top_k": -1}
    assert rig.prepare(spelled).fingerprint == rig.prepare(plain).fingerprint


def test_the_models_own_sampling_options_are_the_defaults(rig, tmp_path):
    folder = write_tiny_model(tmp_path)
    config = {"eos_token_id": 257, "repetition_penalty": 2, "top_k": 2, "temperature": 0.7}
    (folder / "generation_config.json").write_text(json.dumps(config))
    own, body = Rig(folder), chat("Go", max_tokens=40)
    assert words(own.answer(body)) != words(rig.answer(body))
    drawn = {"temperature": 2, "seed": 1}
    for left_to_model, spelled_out in [
        ({}, {"repetition_penalty": 2}),
        ({"repetition_penalty": 1}, {}),
        (drawn, drawn | {"repetition_penalty": 2, "top_k": 2}),
        (drawn | {"top_k": -1}, drawn | {"repetition_penalty": 2}),
    ]:
        assert_same([own.answer(body | left_to_model)], [rig.answer(body | spelled_out)])
        assert own.prepare(body | left_to_model).fingerprint == rig.prepare(body | spelled_out).fingerprint


def test_several_answers_are_sampled_unless_a_temperature_says_otherwise(rig):
    body = chat("Go", max_tokens=12, n=3, seed=1)
    assert len(set(words(rig.answer(body)))) == 3
    assert len(set(words(rig.answer(body | {"temperature": 0})))) == 1


@pytest.mark.parametrize("given", [[15, 27], [[15, 27]], ["text", [15]]])
def test_token_ids_are_embedded_only_if_they_are_said_to_be_the_models(rig, given):
    with pytest.raises(RequestError, match=r"check_embedding_ctx_length=False.*own_token_ids"):
        rig.prepare({"input": given})
    assert rig.prepare({"input": given, "own_token_ids": True}).tasks[-1].prompt.token_ids[0] == 15


def test_a_model_that_writes_doctags_keeps_its_tags_by_default(rig, tmp_path):
    tokenizer = write_tiny_model(tmp_path) / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<row_6_col_6>", "<doctag>"))
    docling, body = Rig(tmp_path), chat("Go", max_tokens=1, logit_bias={255 + len(SPECIAL_TOKENS): 100})
    assert words(docling.answer(body)) == [("<doctag>", "length")]
    assert words(docling.answer(body | {"skip_special_tokens": True})) == words(rig.answer(body)) == [("", "length")]
