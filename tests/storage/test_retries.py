"""The pauses between attempts."""

import pytest

from prefill_pool.storage.retries import attempts


def test_pauses_grow_to_three_seconds_and_end_when_they_add_up(monkeypatch):
    monkeypatch.setattr("time.sleep", (pauses_s := []).append)
    assert len(list(attempts(0.1, 300))) == len(pauses_s) + 1
    assert pauses_s[:5] == sorted(pauses_s[:5]) and 0.1 <= pauses_s[0] <= 0.15 and max(pauses_s) <= 3
    assert sum(pauses_s) == pytest.approx(301.5, abs=1.5)
