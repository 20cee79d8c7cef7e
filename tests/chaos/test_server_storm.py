import pytest

from tests.chaos.server_storm import FAULTS, storm


@pytest.mark.thorough
@pytest.mark.ray
@pytest.mark.namespaces
@pytest.mark.timeout(600)
def test_one_fault_of_each_kind_harms_no_batch_and_floods_no_log(tmp_path):
    landed, harm, log = storm(tmp_path, rounds=1, requests=480, seed=1)
    assert harm == dict.fromkeys(["batches failed", "lost", "doubled", "wrong", "files left"], 0)
    assert landed.keys() == {fault.__name__ for fault in FAULTS}
    assert log.count("\n") < 30 and "Traceback" not in log, log
