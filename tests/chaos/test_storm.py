import pytest

from tests.chaos.faults import FAULTS
from tests.chaos.storm import compare, storm


@pytest.mark.ray
@pytest.mark.redis_server
@pytest.mark.timeout(500)
def test_one_fault_of_each_kind_does_no_harm(tmp_path):
    landed, harm = storm(tmp_path, faults=len(FAULTS), requests=900, seed=1)
    assert harm == {"lost": 0, "doubled": 0, "wrong": 0}
    assert landed.keys() >= {fault.__name__ for fault in FAULTS}


def test_the_comparison_sees_each_kind_of_harm():
    def row(custom_id, value=0.0):
        return {"custom_id": custom_id, "error": None, "response": {"body": {"data": [{"embedding": [value]}]}}}

    rows, row_ids = [row("a"), row("a"), row("b", 0.01), row("c")], {"c": {"first", "second"}}
    assert compare(rows, [*map(row, "abcd")], row_ids) == {"lost": 1, "doubled": 2, "wrong": 1}
