"""Batches over jobs that do what a test says, on a clock that it moves."""

import errno
import itertools
import json
import os
import threading
from types import SimpleNamespace

import pytest

from prefill_pool.configs.errors import RequestError, SetupError
from prefill_pool.configs.settings import Settings
from prefill_pool.pipeline.replies import answered_reply, failed_reply
from prefill_pool.server import dispatcher
from prefill_pool.server.batch_folder import failure_reasons
from prefill_pool.server.batches import Batches
from prefill_pool.server.files import FileStore
from tests.support.samples import batch_line, chat, image


class Jobs:
    def __init__(self):
        self.states, self.started = {}, []

    def new_ray_job_id(self, batch_id):
        return None

    def start(self, record):
        self.states[record["id"]] = "running"
        self.started.append(record["id"])

    def state(self, record):
        return self.states.get(record["id"], "absent")

    def fault(self, record):
        return SetupError("no worker can start")

    def stop(self, record):
        self.states.pop(record["id"], None)


class Office:
    """A server's parts behind its routes."""

    def __init__(self, state_dir, **settings):
        self.settings, self.now_s = Settings(state_dir=state_dir, **settings), 0.0
        self.restart()

    def restart(self):
        self.files, self.jobs = FileStore(self.settings.state_dir / "files", 1000), Jobs()
        self.batches = Batches(self.settings, self.files)
        self.dispatcher = dispatcher.Dispatcher(self.settings, self.batches, self.files, self.jobs)

    def create(self, line=None):
        upload = self.files.add([(line or batch_line("a", chat("Hi"))).encode()], "in.jsonl", "batch")
        return self.batches.create(upload["id"], "/v1/chat/completions", "24h", None)["id"]

    def wait(self, seconds, killing=()):
        for _ in range(2 * seconds):
            self.now_s += 0.5
            self.dispatcher.step(self.now_s)
            self.jobs.states |= {batch: "failed" for batch in killing if batch in self.jobs.states}

    def answer(self, batch):
        rows = [answered_reply(1, "a", {}), answered_reply(2, "b", {}) | {"error": {"code": "bad"}}]
        self.batches.folder(batch).rows.write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.jobs.states[batch] = "succeeded"

    def contents(self):
        return {path for path in self.settings.state_dir.rglob("*") if path.is_file()}

    def recorded(self):
        files = {self.files.folder / (file["id"] + end) for file in self.files.all() for end in ("", ".json")}
        return files | {self.batches.folder(batch["id"]).record for batch in self.batches.all()}


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_jobs_that_keep_dying_are_retried_ever_more_slowly_said_once_and_fail_no_batch(tmp_path, caplog):
    office = Office(tmp_path)
    batches = [office.create(), office.create()]
    office.wait(600, killing=batches)
    assert 10 < office.jobs.started.count(batches[0]) < 30 and len(caplog.records) == 1
    for batch in batches:
        assert office.batches.get(batch)["status"] == "in_progress" and office.batches.folder(batch).input.exists()
        office.answer(batch)
    office.wait(31)
    assert [office.batches.get(batch)["status"] for batch in batches] == ["completed"] * 2


def test_a_dead_job_is_counted_once_however_long_the_disk_is_full(tmp_path, monkeypatch):
    office = Office(tmp_path)
    batch = office.create()
    office.wait(1)
    before = office.contents()
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", no_space)
        office.wait(20, killing=[batch])
        with pytest.raises(OSError):
            office.batches.create(office.files.all()[0]["id"], "/v1/embeddings", "24h", None)
    setback = office.batches.get(batch)["setback"]
    assert setback["dead_jobs"] == 1 and "is full" in setback["cause"] and office.contents() == before
    office.wait(31)
    assert office.jobs.started == [batch, batch]


def test_a_batch_whose_jobs_always_die_lets_others_pass_and_is_cancelled_without_a_wait(tmp_path):
    office = Office(tmp_path, max_jobs=1)
    stuck, other = office.create(), office.create()
    office.wait(10, killing=[stuck])
    assert other not in office.jobs.started
    office.wait(30, killing=[stuck])
    assert office.jobs.started[-1] == other
    office.batches.cancel(stuck)
    office.wait(1)
    assert office.batches.get(stuck)["status"] == "cancelled"


@pytest.mark.parametrize("has_input", [True, False])
def test_a_resumed_batch_counts_each_failed_line_once_and_keeps_it_when_cancelled(tmp_path, has_input):
    office = Office(tmp_path)
    batch = office.create("\n".join([*(batch_line(name, chat("Hi")).strip() for name in "abc"), "no JSON"]))
    office.wait(1)
    failing = [(4, None), (1, "a"), (2, "b"), (4, None), (2, "b")]  # The second job has come this far.
    rows = [failed_reply(line, name, RequestError(f"attempt {at}")) for at, (line, name) in enumerate(failing)]
    folder = office.batches.folder(batch)
    folder.rows.write_text("".join(json.dumps(row) + "\n" for row in [*rows, answered_reply(1, "a", {})]))
    assert failure_reasons(folder.rows)["counted"] == 2
    if not has_input:
        folder.input.unlink()
    office.batches.cancel(batch)
    office.wait(2)
    record = office.batches.get(batch)
    assert record["status"] == "cancelled" and record["request_counts"].items() >= {("completed", 1), ("failed", 2)}
    kept = map(json.loads, office.files.path(record["error_file_id"]).read_text().splitlines())
    assert sorted(row["error"]["message"] for row in kept) == ["line 2: attempt 4", "line 4: attempt 3"]


class Killed(BaseException):
    pass


def test_a_conclusion_that_is_killed_at_any_write_leaves_the_files_of_one_that_was_not(tmp_path, monkeypatch):
    def die(*_):
        patch.setattr("pathlib.Path.unlink", lambda *_, **__: None)  # The dead tidy nothing away.
        raise Killed

    for survived in range(5):  # Two files, their two records, and the batch's.
        (state_dir := tmp_path / str(survived)).mkdir()
        office, writes = Office(state_dir), itertools.count(-survived)
        office.answer(batch := office.create())
        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr("os.fsync", lambda _, writes=writes: next(writes) or die())
            office.wait(1)
        office.restart()
        office.answer(batch)
        office.wait(1)
        record = office.batches.get(batch)
        produced = [file["id"] for file in office.files.all() if file["purpose"] == "batch_output"]
        assert sorted(produced) == sorted([record["output_file_id"], record["error_file_id"]])
        assert record["request_counts"].items() >= {"completed": 1, "failed": 1}.items()
        assert office.contents() == office.recorded()


def test_a_batch_keeps_only_the_uploads_that_it_names_however_they_are_spelled(tmp_path):
    office = Office(tmp_path)
    plain, escaped, _ = (office.files.add([bytes([n])], "", "vision")["id"] for n in range(3))
    line = batch_line("a", chat(image(f"{plain}#a.png"), image(escaped), image("file-0")))
    batch = office.create(line.replace(escaped, escaped.replace("-", "\\u002d")))
    assert {path.name for path in office.batches.folder(batch).uploads.iterdir()} == {plain, escaped}


def test_stopping_does_not_hang_on_a_job_server_that_does(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatcher, "_CLOSE_TIMEOUT_S", 0.1)
    office, asked, released = Office(tmp_path), threading.Event(), threading.Event()
    office.create()
    office.jobs.stop = lambda _: asked.set() or released.wait()
    with office.dispatcher.running(SimpleNamespace(failure=None)):
        pass
    assert asked.wait(60)
    released.set()
