"""Damaged manifests and odd arguments either give a table or are refused in words."""

import contextlib
import json
import random
import signal
import tarfile
import zipfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefill_pool.configs.errors import SetupError
from prefill_pool.data.answers import Answer
from prefill_pool.data.questions import Question
from prefill_pool.data.row_requests import RowRequests
from prefill_pool.data.sources.find import split_arguments
from prefill_pool.data.templates import Template
from tests.support.jobs import find, write_table
from tests.support.samples import drawing, write_pictures

ROWS = [
    {"sku": f"00{number}", "title": 'A "cup", é\nnew', "price": number / 2, "tags": ["x"] * number, "photo": photo}
    for number, photo in enumerate(["a.png", "sub\\b.png", "x.tar#member=a.png", "fax.tif#page=2", "a.png"])
]
SPLINTERS = [b"\0", b'"', b",", b"\t", b"\n", b"\r", b"\xff", b"{", b"]", b"\\ud800", b"\\u0000", b"#page=", b"9" * 30]
SPLINTERS += [b"#member=", b"../", b"x" * 5000, b"[" * 2000, b"\xef\xbb\xbf", b"data:", b"http://[", b"NaN", b"1e999"]
WORDS = ["a.png", "sub", "x.tar", "x.zip", "fax.tif", "m.csv", "#page=", "#member=", "0", "2", "9" * 30, "/", "./", "#"]
WORDS += ["%", " ", "\udce9", "*", "x" * 300, ".pdf", ".tar", ".toml", "\n", "file:", "\u0662", "-"]
LENGTHS = [150, pytest.param(6000, marks=pytest.mark.thorough)]
QUESTION = Question(text="What?")


@pytest.fixture(autouse=True)
def among_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(write_pictures(tmp_path / "in", "a.png", "sub/b.png"))
    drawing(1).save("fax.tif", save_all=True, append_images=[drawing(2)])
    with tarfile.open("x.tar", "w") as tar, zipfile.ZipFile("x.zip", "w") as zipped:
        for name in ("a.png", "fax.tif"):
            tar.add(name)
            zipped.write(name)
    Path("m.csv").write_text("photo\na.png\n")


@contextlib.contextmanager
def case(description):
    """Names the case that crashed, and ends one that spins."""

    def give_up(*_):
        pytest.fail(f"it hangs: {description}")

    before = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, 60)
    try:
        yield
    except Exception as error:
        error.add_note(description)
        raise
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def outcome(names, output):
    """Takes every pass over the sources that `ask` does."""
    try:
        sources = find(names)
        requests = RowRequests(sources.rows, [Template(QUESTION, {})], "low", ["image"], "live")
        assert [id_ for _, id_, _ in requests.index()] == [request.id for request in requests]
        write_table(Path(f"../out.{output}"), sources, [QUESTION], lambda row: {0: Answer(row.name, "What?", "y")})
    except SetupError:
        return "refused"
    return "read"


def clean_manifest(ending):
    if ending == "parquet":
        pq.write_table(pa.Table.from_pylist(ROWS), "clean", compression="none")
        return Path("clean").read_bytes()
    if ending == "jsonl":
        return "\n".join(map(json.dumps, ROWS)).encode()
    cells = [ROWS[0], *(row.values() for row in ROWS)]
    quoted = (['"' + str(cell).replace('"', '""') + '"' for cell in row] for row in cells)
    return "\r\n".join(map(("," if ending == "csv" else "\t").join, quoted)).encode()


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data) + 1)
        match chance.randrange(6):
            case 0:
                data[at:at] = chance.choice(SPLINTERS)
            case 1:
                data[at : at + len(splinter)] = (splinter := chance.choice(SPLINTERS))
            case 2:
                del data[at : at + chance.choice([1, 8, 10_000])]
            case 3:
                data[at:at] = data[chance.randrange(at + 1) : at]
            case _:
                data[at : at + 1] = chance.randbytes(1)
    return data


@pytest.mark.parametrize("cases", LENGTHS)
@pytest.mark.parametrize("ending", ["csv", "tsv", "jsonl", "parquet"])
def test_a_damaged_manifest_is_read_or_refused(ending, cases):
    clean, path, outcomes = clean_manifest(ending), Path(f"damaged.{ending}"), Counter()
    for seed in range(cases):
        path.write_bytes(mutated(clean, chance := random.Random(seed)))
        with case(f"seed {seed}"):
            outcomes[outcome([path], chance.choice(["csv", "jsonl", "parquet"]))] += 1
    assert outcomes["read"] and outcomes["refused"]


@pytest.mark.parametrize("cases", LENGTHS)
def test_any_arguments_are_read_or_refused(cases):
    outcomes = Counter()
    for chance in map(random.Random, range(cases)):
        # Each begins with a name in this folder, so none leads out of it.
        first, *others = (
            chance.choice(WORDS[:6]) + "".join(chance.choices(WORDS, k=chance.choice([0, 0, 1, 2, 2, 4])))
            for _ in range(chance.randint(1, 3))
        )
        with case(ascii([first, *others])), contextlib.suppress(SetupError):
            names, questions = split_arguments(first, others)
            assert [*names, *questions] == [first, *others]
            outcomes[outcome(names, "csv")] += 1
    assert outcomes["read"] and outcomes["refused"]
