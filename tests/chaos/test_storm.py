import pytest

from tests.chaos.faults import FAULTS, FAULTS_WITHOUT_RAY
from tests.chaos.storm import compare, storm
from tests.support.samples import assert_same


@pytest.mark.redis_server
def test_one_fault_of_each_kind_in_redis_and_the_driver_does_no_harm(tmp_path):
    landed, harm = storm(tmp_path, faults=len(FAULTS_WITHOUT_RAY), requests=240, seed=1, on_ray=False)
    assert harm == {"lost": 0, "doubled": 0, "wrong": 0}
    assert landed.keys() >= {fault.__name__ for fault in FAULTS_WITHOUT_RAY}


@pytest.mark.thorough
@pytest.mark.ray
@pytest.mark.redis_server
@pytest.mark.timeout(500)
def test_one_fault_of_each_kind_does_no_harm_on_ray(tmp_path):
    landed, harm = storm(tmp_path, faults=len(FAULTS), requests=600, seed=1)
    assert harm == {"lost": 0, "doubled": 0, "wrong": 0}
    assert landed.keys() >= {fault.__name__ for fault in FAULTS}


def test_the_comparison_sees_each_kind_of_harm():
    def row(custom_id, value=0.0):
        return {"custom_id": custom_id, "error": None, "response": {"body": {"data": [{"embedding": [value]}]}}}

    rows, row_ids = [row("a"), row("a"), row("b", 0.01), row("c")], {"c": {"first", "second"}}
    assert compare(rows, [*map(row, "abcd")], row_ids) == {"lost": 1, "doubled": 2, "wrong": 1}


@pytest.mark.parametrize("change", [{"content": "No"}, {"finish_reason": "length"}, {"logprob": -0.51}, {"tokens": 2}])
def test_an_answer_that_differs_in_one_respect_is_not_the_same(change):
    def answer(content="Yes", finish_reason="stop", logprob=-0.5, tokens=1):
        logprobs = {"content": [{"top_logprobs": [{"logprob": logprob}]}] * tokens}
        return {"choices": [{"message": {"content": content}, "finish_reason": finish_reason, "logprobs": logprobs}]}

    def rows(body):
        return [{"custom_id": "a", "error": None, "response": {"body": body}}]

    assert_same([answer()], [answer()])
    with pytest.raises(AssertionError):
        assert_same([answer(**change)], [answer()])
    assert [compare(rows(body), rows(answer()), {})["wrong"] for body in (answer(), answer(**change))] == [0, 1]
