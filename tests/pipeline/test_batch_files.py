import contextlib
import gzip
import json

import pytest

from prefill_pool.configs.errors import SetupError
from prefill_pool.pipeline.batch_file import BatchFile
from prefill_pool.server.batch_folder import BatchFolder
from tests.support.samples import batch_line, chat

LINES = [batch_line(name, chat("Hi")).strip() for name in "abc"]
TEXT = "\n".join(LINES) + "\n"
RECORDS = [json.loads(line) for line in LINES]
NO_BATCH_FILES = {
    **{encoding: TEXT.encode(encoding) for encoding in ["utf-16", "utf-16-le", "utf-16-be", "utf-32"]},
    "array": json.dumps(RECORDS).encode(),
    "indented array": json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
    "array of lines": ("[" + ",\n".join(LINES) + "]\n").encode(),
    "indented request": json.dumps(RECORDS[0], indent=2).encode(),
}


def lines_of(path, content):
    path.write_bytes(content)
    with contextlib.closing(BatchFile(path)) as batch:
        return [request._replace(reader=None) for request in batch]


@pytest.mark.parametrize("kind", NO_BATCH_FILES)
def test_what_is_no_batch_file_is_refused_whole_here_and_on_a_server(tmp_path, kind):
    folder = BatchFolder(tmp_path)
    with pytest.raises(SetupError, match="must be JSON lines in UTF-8") as refusal:
        lines_of(folder.input, NO_BATCH_FILES[kind])
    assert str(refusal.value).endswith(folder.input_fault())


@pytest.mark.parametrize("bad", ["[1, 2]", "{", "\0\0"])
def test_bad_first_and_last_lines_fail_alone(tmp_path, bad):
    lines = lines_of(tmp_path / "in", f"{bad}\n{TEXT}{bad}\n".encode())
    assert [line.id for line in lines] == [None, "a", "b", "c", None]


def test_a_gzip_file_gives_the_lines_of_the_plain_one_unless_it_is_cut(tmp_path):
    packed = gzip.compress(TEXT.encode())
    assert lines_of(tmp_path / "in.jsonl.gz", packed) == lines_of(tmp_path / "in.jsonl", TEXT.encode())
    with pytest.raises(SetupError, match="not a whole gzip file"):
        lines_of(tmp_path / "in.jsonl.gz", packed[:-9])


def test_a_server_unpacks_no_upload(tmp_path):
    (folder := BatchFolder(tmp_path)).input.write_bytes(gzip.compress(TEXT.encode()))
    assert "gzip" in folder.input_fault()
