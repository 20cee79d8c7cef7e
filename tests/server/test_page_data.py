"""What the server works out for the page: the charts' history, reasons for failed lines, and held-up batches."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefill_pool.configs.errors import RequestError
from prefill_pool.configs.settings import load_settings
from prefill_pool.pipeline.replies import answered_reply, failed_reply
from prefill_pool.server import batch_folder
from prefill_pool.server.batches import Batches
from prefill_pool.server.files import FileStore
from prefill_pool.server.history import KEPT_S, History


def history_of(totals, running=0):
    """Of a pool that had answered so many requests, of two tiles each, at each even second."""
    history = History()
    for index, total in enumerate(totals):
        counts = Counter({"requests.completed": total, "tiles.encoded": 2 * total})
        history.observe(SimpleNamespace(counts=counts, running=running, queued=0), 2 * index)
    return history


def rate_after(totals, running=0):
    return history_of(totals, running).document(600, 2 * len(totals) - 1)["answered_a_second"]


@given(st.lists(st.integers(0, 1000), max_size=100))
def test_counts_that_go_back_and_forth_are_charted_once_and_never_below_zero(totals):
    steps = list(filter(None, history_of([0, *totals]).document(600, 300)["steps"]))
    assert all(step["answered_a_second"] >= 0 for step in steps) and rate_after([0, *totals]) >= 0
    assert sum(step["tiles"]["encoded"] for step in steps) == 2 * max([0, *totals])


def test_throughput_is_that_of_the_current_work_and_zero_without_any():
    assert rate_after([0] * 50 + [10, 20, 30]) == 5
    assert rate_after([0, 10, 20, 30, 30, 30, 30]) == 0
    assert rate_after([0, *[10] * 22, 74, 138]) == 32
    assert rate_after([index // 10 for index in range(100)], running=1) == pytest.approx(1 / 20)


def test_it_keeps_hours_and_no_more():
    history, now_s = history_of(range(KEPT_S)), 2 * KEPT_S - 1
    assert {step["answered_a_second"] for step in history.document(KEPT_S, now_s)["steps"]} == {0.5}
    assert history.document(2 * KEPT_S, now_s)["steps"][:29] == [None] * 29


def write_rows(path, messages):
    rows = [failed_reply(line, "id", RequestError(message)) for line, message in enumerate(messages, 1)]
    path.write_text("".join(json.dumps(row) + "\n" for row in [answered_reply(0, "id", {}), *rows]) + '{"error": {')
    return path


def test_lines_that_differ_only_in_their_particulars_share_a_reason(tmp_path):
    messages = [f"cannot read my photo {name}.png: No such file" for name in "abcdefg"]
    messages += [f"cannot download http://host/{n}: the server answered {404 if n else 403}" for n in range(3)]
    messages += ["cannot read a.png: it is no picture"]
    reasons = batch_folder.failure_reasons(write_rows(tmp_path / "rows", messages))["reasons"]
    assert [(it["count"], it["lines"]) for it in reasons] == [(7, [1, 2, 3, 4, 5]), (2, [9, 10]), (1, [8]), (1, [11])]
    assert reasons[0]["message"] == messages[0]


def test_reasons_are_bounded_in_number_in_length_and_in_what_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(batch_folder, "_MAX_READ_BYTES", 100_000)
    found = batch_folder.failure_reasons(write_rows(tmp_path / "rows", ["x" * n + " y" * 1000 for n in range(100)]))
    assert len(found["reasons"]) == 10 < found["counted"] < 100 and len(json.dumps(found)) < 6000


def test_a_batch_is_held_up_from_a_setback_until_its_next_row(tmp_path):
    files = FileStore(tmp_path / "files", lifetime_s=60)
    batches = Batches(load_settings(state_dir=tmp_path), files)
    batch_id = batches.create(files.add([b"{}"], "in.jsonl", "batch")["id"], "/v1/embeddings", "24h", None)["id"]
    assert not batches.is_held_up(batch_id)
    batches.note_setback(batch_id, "its job was killed", dead_jobs=1)
    assert batches.is_held_up(batch_id)
    write_rows(batches.folder(batch_id).rows, [])
    assert not batches.is_held_up(batch_id)
