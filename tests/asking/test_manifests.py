"""Manifests as people save them, and the requests that they become."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefill_pool.asking.questions import Question
from prefill_pool.asking.sources import Sources, split_arguments
from prefill_pool.asking.survey import Survey
from prefill_pool.configs.errors import SetupError
from tests.support.samples import read_rows, write_pictures

CLEAN = 'sku,title,photo\n007,"Café, 2,5 l",a.png\n008,"say ""hi""\nnow",sub/b.png\n'


@pytest.fixture(autouse=True)
def in_a_place_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(write_pictures(tmp_path, "a.png", "sub/b.png"))


def sources(tmp_path, saved, name="m.csv", media_column=None):
    (path := tmp_path / name).write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    return Sources.find([path], media_column)


def requests(tmp_path, found, text):
    Survey(found, [Question(text=text)]).write_requests(tmp_path / "requests")
    return read_rows(tmp_path / "requests")


def texts(lines):
    return [line["body"]["messages"][0]["content"][1]["text"] for line in lines]


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        'sku;title;photo\r\n007;Café, 2,5 l;a.png\r\n008;"say ""hi""\nnow";sub/b.png',
        'sep=;\nsku;title;photo\n007;Café, 2,5 l;a.png\n;;\n008;"say ""hi""\nnow";sub/b.png\n;;\n',
        'sku\ttitle\tphoto\n007\tCafé, 2,5 l\ta.png\n008\t"say ""hi""\nnow"\tsub/b.png\n',
        'sku, title, photo\n007, "Café, 2,5 l", a.png\n008, "say ""hi""\nnow", sub/b.png\n',
        "Products,,\nExported:,today,\n\n" + CLEAN,
        CLEAN.replace("photo\n", "photo,,\n").replace("png\n", "png,,\n"),
        CLEAN.replace("008", "sku,title,photo\n008"),
    ],
)
def test_a_spreadsheets_file_reads_like_a_clean_one(tmp_path, saved):
    clean = list(sources(tmp_path, CLEAN))
    assert list(sources(tmp_path, saved)) == clean
    assert [item.cells["sku"] for item in clean] == ["007", "008"]


def test_letter_case_and_backslashes_ask_the_same(tmp_path):
    clean = requests(tmp_path, sources(tmp_path, CLEAN), "{title}?")
    other = CLEAN.replace("sku,title,photo", "SKU,Title,Photo").replace("sub/", "sub\\")
    lines = requests(tmp_path, sources(tmp_path, other, "M.CSV", "photo"), "{title}?")
    assert [line["body"] for line in lines] == [line["body"] for line in clean]


def test_a_single_column_may_have_a_title(tmp_path):
    assert [item.cells for item in sources(tmp_path, "My photos\n\nphoto\na.png\n")] == [{"photo": "a.png"}]


@pytest.mark.parametrize(
    ("name", "saved", "cause"),
    [
        ("m.csv", "", "is empty"),
        ("m.csv", "sku,photo\n", "has no rows"),
        ("m.csv", "007,a.png\n", "has no header"),
        ("m.csv", CLEAN.encode("cp1252"), "not in UTF-8"),
        ("m.csv", CLEAN.encode("utf-16"), "not in UTF-8"),
        ("m.csv", "sku,photo\n1,a.png\n2,5,a.png\n", "line 3: it has 3 cells"),
        ("m.csv", 'sku,photo\n1,a.png\n"2,a.png\n3,a.png\n', "line 3: unexpected end"),
        ("m.csv", "sku,sku,photo\n1,2,a.png\n", "two columns are named 'sku'"),
        ("m.csv", "front,back\na.png,b.png\n", "'front', 'back' could each be.*--media-column"),
        ("m.csv", "sku,title\n1,Mug\n", "none of 'sku', 'title'"),
        ("m.jsonl", '{"photo": "a.png"}\n[1]\n', "line 2: each line"),
        ("m.jsonl", '{"photo": \n', "line 1: not one JSON object"),
        ("m.parquet", "photo\na.png\n", "as Parquet"),
        ("m.xlsx", "PK", "is a workbook"),
    ],
)
def test_a_bad_manifest_is_refused_by_cause(tmp_path, name, saved, cause):
    with pytest.raises(SetupError, match=cause):
        sources(tmp_path, saved, name)


def test_a_cell_is_only_text_and_only_a_manifest_fills_a_question(tmp_path):
    found = sources(tmp_path, "sku,title,photo\n007,{sku} \\1,a.png\n")
    assert texts(requests(tmp_path, found, '{title}: {sku} {{sku}} {"a": {"b": 1}}')) == [
        '{sku} \\1: 007 {sku} {"a": {"b": 1}}'
    ]
    assert texts(requests(tmp_path, Sources.find([tmp_path / "a.png"]), "{title} {{sku}}")) == ["{title} {{sku}}"]
    with pytest.raises(SetupError, match=r"has \{titel\}, but the columns .* 'title'"):
        requests(tmp_path, found, "{titel}?")


def test_ids_are_distinct_and_outlast_new_rows(tmp_path):
    def ids(*rows):
        return [line["custom_id"] for line in requests(tmp_path, sources(tmp_path, "\n".join(rows)), "{title}?")]

    before = ids("title,photo", "x,a.png", "x,a.png", "y,a.png")
    assert len(set(before)) == 3 and ids("title,photo", "z,a.png", "x,a.png", "x,a.png", "y,a.png")[1:] == before


def test_every_format_gives_the_same_requests(tmp_path):
    rows = [item.cells for item in sources(tmp_path, CLEAN)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "m.parquet")
    others = [Sources.find([tmp_path / "m.parquet"]), sources(tmp_path, "\n".join(map(json.dumps, rows)), "m.jsonl")]
    for found in others:
        assert requests(tmp_path, found, "{title}?") == requests(tmp_path, sources(tmp_path, CLEAN), "{title}?")


@pytest.mark.parametrize(("rows", "is_small"), [(49, True), (50, False)])
def test_a_small_job_counts_the_pictures_of_all_sources(tmp_path, rows, is_small):
    (manifest := tmp_path / "m.csv").write_text("photo\n" + "a.png\n" * rows)
    assert Sources.find([tmp_path / "sub", manifest]).is_small_job(["image"]) == is_small


def test_leading_arguments_that_exist_are_sources(tmp_path):
    paths, questions = split_arguments(tmp_path, ["a.png", "sub", "What? " * 99, "sub", "Is it a .png"])
    assert (len(paths), len(questions)) == (3, 3)
    for others, cause in [(["absent.png", "What?"], "no folder or file"), (["What?", "a.png"], "before the first")]:
        with pytest.raises(SetupError, match=cause):
            split_arguments(tmp_path, others)
