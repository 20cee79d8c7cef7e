"""Questions as requests, and responses as answers."""

import copy
import dataclasses
import json
import pickle

import pytest

from prefill_pool.cache.schema.keys import canonical
from prefill_pool.configs.errors import SetupError
from prefill_pool.data.answers import Answer
from prefill_pool.data.questions import Question, gather_questions, read_questions
from tests.support.jobs import answer_of, pictured

SCHEMA = {"type": "object", "properties": {"z": {"type": "integer", "maximum": 9}, "a": {"type": "boolean"}}}
TOML = """system = "Be brief."
[[question]]
name = "facts"
text = "What?"
schema = {type = "object", properties = {z = {type = "integer", maximum = 9}, a = {type = "boolean"}}}
"""


def response(content, finish_reason="stop", **more):
    return {"choices": [{"message": {"content": content}, "finish_reason": finish_reason, **more}]}


def test_a_file_and_arguments_give_one_request_with_its_fields_in_order(tmp_path):
    (path := tmp_path / "q.toml").write_text(TOML)
    [read], [given] = read_questions(path), gather_questions(["What?"], "Be brief.", schema=SCHEMA)
    body = read.body(pictured("a.png"), "low")
    assert read.name == "facts" and body == given.body(pictured("a.png"), "low") and len({read, given, given}) == 2
    assert body["messages"][0] == {"role": "system", "content": "Be brief."}
    assert json.dumps(body["response_format"]["json_schema"]["schema"]) == json.dumps(SCHEMA)
    with pytest.raises(SetupError, match="either choices or a schema"):
        gather_questions(["What?"], choices=["a", "b"], schema=SCHEMA)


def test_an_identity_holds_what_changes_the_answer_and_no_more():
    turned = SCHEMA | {"properties": dict(reversed(SCHEMA["properties"].items()))}
    forms = [{}, {"system": "S"}, {"schema": SCHEMA}, {"schema": turned}]
    assert len({canonical(Question(text="Q", **form).identity) for form in forms}) == len(forms)
    assert Question(text="Q", name="n", max_tokens=3).identity == ["Q", None, 3]


def test_an_answer_has_its_value_its_scores_and_whether_it_was_cut():
    scores = [{"choice": "a", "prob": 0.75}, {"choice": "b", "prob": 0.25}]
    chosen = answer_of(Question(text="Q", choices=["a", "b"]), response("a", choice_logprobs=scores))
    typed = answer_of(Question(text="Q", schema=SCHEMA), response('{"z": 1}'))
    cut = answer_of(Question(text="Q", schema=SCHEMA), response('{"z', "length"))
    wanted = [("a", {"a": 0.75, "b": 0.25}, False), ({"z": 1}, None, False), (None, None, True), (None, None, False)]
    for answer, reading in zip([chosen, typed, cut, Answer("f", "Q", error="bad")], wanted, strict=True):
        for twin in (answer, pickle.loads(pickle.dumps(answer)), copy.deepcopy(answer)):
            assert (twin.value, twin.scores, twin.cut) == reading
            assert twin == Answer(*dataclasses.astuple(answer)) and vars(twin) == dataclasses.asdict(answer)
