"""Whatever a file holds, the result is an answer or a refusal."""

import contextlib
import io
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefill_pool.configs.errors import RequestError, SetupError
from prefill_pool.media.pictures import FORMATS, Picture
from prefill_pool.pipeline.batch_file import BatchFile, parse_line, raw_lines
from prefill_pool.pipeline.journal import Journal
from prefill_pool.pipeline.replies import answered_reply
from prefill_pool.pipeline.requests import shared_prefix, with_media
from tests.support.samples import batch_line, chat, choose, drawing, file_bytes, image, read_rows, write_batch

LINES = [
    batch_line("a", chat(image(drawing(1, (2, 2))), "Hi", stop=["x"], seed=1, temperature=0.5, top_p=0.5)),
    batch_line("b", choose("Hi", choices=["A", "B"]) | {"mm_processor_kwargs": {"size": {"longest_edge": 32}}}),
    batch_line("c", {"input": [[1, 2], "text"], "cache_salt": "salt"}),
]
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "url", "text"]), inner),
    max_leaves=4,
)


@st.composite
def with_a_value_replaced(draw, line):
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else []:
            yield node, key
            yield from places(node[key])

    record = json.loads(line)
    node, key = draw(st.sampled_from(list(places(record))))
    node[key] = draw(ANY_JSON)
    return json.dumps(record).encode()


@st.composite
def with_bytes_replaced(draw, data):
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=4)) + data[start + draw(st.sampled_from([0, 1, 4, len(data)])) :]


@pytest.fixture(scope="module")
def shared_rig(new_rig):
    return new_rig()


@settings(max_examples=600)
@given(st.sampled_from(LINES).flatmap(lambda line: with_a_value_replaced(line) | with_bytes_replaced(line.encode())))
def test_any_line_is_answered_or_is_its_senders_fault(shared_rig, raw):
    line = parse_line(raw)
    shared_prefix(line.body), with_media(line.body, lambda _: {})
    try:
        if line.fault:
            raise line.fault
        prepared = shared_rig.pipeline.prepare(line.route, line.body, shared_rig.reader)
        json.dumps(shared_rig.finish([shared_rig.pipeline.submit(prepared)]), allow_nan=False)
    except RequestError as error:
        assert 400 <= error.status < 500 and error.message


@given(st.lists(st.sampled_from([b"\n", b"\r\n", b" ", b"x", b"\xe2\x80\xa8", b"\x0b", b"\0"])).map(b"".join))
def test_lines_keep_their_numbers_and_offsets(content):
    wanted = [(number, line) for number, line in enumerate(content.split(b"\n"), 1) if line.strip(b" \r")]
    found = list(raw_lines(io.BytesIO(content)))
    assert [(number, raw.removesuffix(b"\n")) for number, _, raw in found] == wanted
    assert all(content[offset:].startswith(raw) for _, offset, raw in found)


ROWS = [json.dumps(answered_reply(line + 1, f"id-{line % 3}", {"n": line})) for line in (2, 0, 1, 3)]
JOURNAL = "".join(f"{row}\n" for row in ROWS).encode()


@settings(max_examples=200)
@given(with_bytes_replaced(JOURNAL) | with_a_value_replaced(ROWS[0]).map(lambda row: row + b"\n" + JOURNAL))
def test_any_output_is_resumed_with_every_whole_answer_or_left_alone(tmp_path_factory, content):
    folder = tmp_path_factory.mktemp("resume")
    (output := folder / "out").write_bytes(content)
    try:
        with Journal(output, is_output=True) as journal:
            journal.finish()
    except SetupError:
        assert output.read_bytes() == content
        return
    kept = {row["id"] for path in folder.glob("out*") for row in read_rows(path) if isinstance(row.get("id"), str)}
    assert kept >= {json.loads(row)["id"] for row in ROWS if row.encode() in content.split(b"\n")}


def test_an_output_cut_anywhere_is_resumed_with_its_whole_rows(tmp_path):
    output = tmp_path / "out"
    for length in range(len(ROWS[0]) + 30):
        output.write_bytes(JOURNAL[:length])
        with Journal(output) as journal:
            assert len(journal.answers_to("id-2")) == (length >= len(ROWS[0]))


def test_openais_own_output_is_not_taken_for_a_torn_row(tmp_path):
    (tmp_path / "out").write_text(theirs := '{"id": "batch_req_1", "custom_id": "a", "response": {"status_code": 200}}')
    with pytest.raises(SetupError, match="left alone"):
        Journal(tmp_path / "out")
    assert (tmp_path / "out").read_text() == theirs


def test_an_input_that_changes_during_the_run_stops_it(tmp_path):
    with contextlib.closing(BatchFile(write_batch(tmp_path / "in", [chat("Hi")]))) as batch:
        write_batch(tmp_path / "in", [chat("Ho")])
        with pytest.raises(SetupError, match="changed during the run"):
            batch[1]


@settings(max_examples=300)
@given(st.sampled_from([file_bytes(drawing(1, (16, 8)), format) for format in FORMATS]).flatmap(with_bytes_replaced))
def test_any_picture_is_rgb_or_refused(data):
    with contextlib.suppress(RequestError):
        if max(Picture(data, "x").size) < 2000:
            assert next(Picture(data, "x").frames()).mode == "RGB"


PAST_THE_LIMITS = """
import resource, sys, psutil
from prefill_pool.configs.errors import RequestError
from prefill_pool.pipeline.batch_file import BatchFile
from tests.support.rig import Rig
from pathlib import Path

rig, folder = Rig(sys.argv[1]), Path(sys.argv[2])
process = psutil.Process()
resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + (700 << 20), -1))
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(process.cpu_times()[:2])) + 60, -1))
for line in BatchFile(folder / "in"):
    try:
        print(line.fault or rig.pipeline.prepare(line.route, line.body, rig.reader) and "accepted")
    except RequestError as error:
        print(error)
"""


def test_input_past_a_limit_is_refused_under_a_cap_on_memory_and_time(tiny_model, tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(10 << 30)
    drawing(1).save(tmp_path / "photo.png")
    cases = [
        ("128 MiB", lambda: batch_line("long", chat("x" * (130 << 20)))),
        ("commas", lambda: '{"body": [' + "[]," * 30_000_000 + "[]]}"),
        ("recursion", lambda: "[" * 1_000_000),
        ("context", lambda: batch_line("text", chat("word " * 20_000_000))),
        ("context", lambda: batch_line("parts", chat(*["<" * 20_000] * 4000))),
        ("context", lambda: batch_line("inputs", {"input": ["word " * 10_000] * 2000})),
        ("context", lambda: batch_line("long choices", choose("?", choices=[f"{n}" * 20_000 for n in range(1000)]))),
        ("context", lambda: batch_line("pictures", chat(*[image(tmp_path / "photo.png")] * 4000))),
        ("4096", lambda: batch_line("many parts", chat(*["a"] * 300_000))),
        ("1000", lambda: batch_line("choices", choose("?", choices=[*map(str, range(500_000))]))),
        ("200 fields", lambda: batch_line("fields", chat("?") | dict.fromkeys(map(str, range(500_000)), 1))),
        ("1024 MiB", lambda: batch_line("file", chat(image(tmp_path / "huge.png")))),
    ]
    with (tmp_path / "in").open("w") as file:
        file.writelines(f"{line()}\n" for _, line in cases)
    result = subprocess.run(
        [sys.executable, "-c", PAST_THE_LIMITS, tiny_model, tmp_path], capture_output=True, text=True
    )
    (tmp_path / "in").unlink()
    assert result.returncode == 0, result.stderr
    for (cause, _), message in zip(cases, result.stdout.splitlines(), strict=True):
        assert cause in message
