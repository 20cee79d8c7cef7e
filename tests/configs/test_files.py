"""Who may read what the writers leave."""

import json
import os
import stat

import numpy as np
import pytest

from prefill_pool.configs.files import private_folder, replacing
from prefill_pool.data.sinks.tensors import Shards, TensorFile
from prefill_pool.jobs.batch import opened_batch
from prefill_pool.jobs.journals import hidden_journal
from prefill_pool.pipeline.journal import Journal
from prefill_pool.pipeline.replies import answered_reply
from tests.data.test_tables import write as write_table
from tests.support.samples import chat, write_batch


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def write_tensors(path):
    writer = TensorFile(path, {}) if path.suffix else Shards(path, {}, 1000)
    writer.add({"a": np.zeros(1, np.float32)})
    writer.finish()
    writer.close()


@pytest.mark.parametrize("wanted", [0o600, 0o664, 0o400])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet", "a.safetensors", "shards"])
def test_a_replaced_output_keeps_its_mode(tmp_path, name, wanted):
    def files():
        (write_table if name.endswith(("csv", "jsonl", "parquet")) else write_tensors)(tmp_path / name)
        return list((tmp_path / name).iterdir()) if name == "shards" else [tmp_path / name]

    for path in files():
        assert mode(path) == 0o644
        path.chmod(wanted)
    assert {mode(path) for path in files()} == {wanted}


def test_a_draft_is_private_and_a_failed_write_leaves_the_old_file_alone(tmp_path):
    (path := tmp_path / "a").write_text("old")
    with pytest.raises(ZeroDivisionError), replacing(path) as draft:
        assert mode(draft) == 0o600
        draft.write_text(str(1 / 0))
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner_and_group_but_not_its_time(tmp_path):
    (path := tmp_path / "a").touch(0o640)
    os.chown(path, 1234, 5678)
    os.utime(path, (0, 0))
    with replacing(path):
        pass
    assert (path.stat().st_uid, path.stat().st_gid, mode(path)) == (1234, 5678, 0o640) and path.stat().st_mtime


def test_removed_answers_are_never_more_open_than_their_output(tmp_path):
    output = tmp_path / "out"
    for given, wanted in [(0o640, 0o640), (0o600, 0o600), (0o644, 0o600)]:
        output.write_text(json.dumps(answered_reply(1, "gone", {})) + "\n")
        output.chmod(given)
        with (
            opened_batch(write_batch(tmp_path / "in", [chat("Hi")]), output) as batch,
            Journal(output, is_output=True) as journal,
        ):
            journal.plan(batch)
            journal.finish()
        assert (mode(output), mode(tmp_path / "out.removed")) == (given, wanted)


def test_a_tables_hidden_folder_is_private_even_if_it_was_not(tmp_path):
    (tmp_path / ".b.csv.ask").mkdir()
    for name in (".a.csv.ask", ".b.csv.ask"):
        with hidden_journal(tmp_path / name):
            assert mode(tmp_path / name) == 0o700


def test_a_folder_for_everyone_is_not_closed(tmp_path):
    tmp_path.chmod(0o1777)
    private_folder(tmp_path)
    assert mode(tmp_path) == 0o1777
