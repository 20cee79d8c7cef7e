"""Manifests as people save them, and the requests that they become."""

import json
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefill_pool.configs.errors import SetupError
from prefill_pool.data.questions import Question
from prefill_pool.data.row_requests import RowRequests
from prefill_pool.data.sources.find import split_arguments
from prefill_pool.data.templates import Template
from prefill_pool.storage.reader import ALLOW_ALL, MediaReader
from tests.support.jobs import find
from tests.support.samples import write_pictures
from tests.support.workbooks import xlsx_bytes

CLEAN = 'sku,title,photo\n007,"Café, 2,5 l",a.png\n008,"say ""hi""\nnow",sub/b.png\n'


@pytest.fixture(autouse=True)
def in_a_place_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(write_pictures(tmp_path, "a.png", "sub/b.png"))


def sources(tmp_path, saved, name="m.csv", media_column=None, encoding=None):
    (path := tmp_path / name).write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    return find([path], media_column, encoding=encoding)


def requests(found, text):
    """Each one's id and body."""
    template = Template(Question(text=text), {manifest.name: manifest.columns for manifest in found.manifests})
    asked = RowRequests(found.rows, [template], "low", ["image"], "live")
    assert [id_ for _, id_, _ in asked.index()] == [request.id for request in asked]
    return [{"custom_id": request.id, "body": request.body} for request in asked]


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
    assert [row.cells["sku"] for row in clean] == ["007", "008"]


def test_letter_case_and_backslashes_ask_the_same(tmp_path):
    clean = requests(sources(tmp_path, CLEAN), "{title}?")
    other = CLEAN.replace("sku,title,photo", "SKU,Title,Photo").replace("sub/", "sub\\")
    lines = requests(sources(tmp_path, other, "M.CSV", "photo"), "{title}?")
    assert [line["body"] for line in lines] == [line["body"] for line in clean]


def test_a_single_column_may_have_a_title(tmp_path):
    assert [row.cells for row in sources(tmp_path, "My photos\n\nphoto\na.png\n")] == [{"photo": "a.png"}]


@pytest.mark.parametrize(
    ("name", "saved", "cause"),
    [
        ("m.csv", "", "is empty"),
        ("m.csv", "sku,photo\n", "has no rows"),
        ("m.csv", "007,a.png\n", "has no header"),
        ("m.csv", CLEAN.encode("cp1252"), "not in UTF-8: give --encoding"),
        ("m.txt", CLEAN.encode("utf-16"), "not in UTF-8: give --encoding"),
        ("m.jsonl", '{"photo": "a.png"}'.encode("utf-16-le"), "not in UTF-8: give --encoding"),
        ("m.csv", "sku,photo\n1,a.png\n2,5,a.png\n", "line 3: it has 3 cells"),
        ("m.csv", 'sku,photo\n1,a.png\n"2,a.png\n3,a.png\n', "line 3: unexpected end"),
        ("m.csv", "sku,sku,photo\n1,2,a.png\n", "two columns are named 'sku'"),
        ("m.csv", "front,back\na.png,b.png\n", "'front', 'back' could each be.*--media-column"),
        ("m.csv", "sku,title\n1,Mug\n", "none of 'sku', 'title'"),
        ("m.jsonl", '{"photo": "a.png"}\n[1]\n', "line 2: each line"),
        ("m.jsonl", '{"photo": \n', "line 1: not one JSON object"),
        ("m.parquet", "photo\na.png\n", "as Parquet"),
        ("m.xlsx", "PK", "as a workbook"),
        ("m.xlsx", xlsx_bytes({"Sheet": []}), "is empty"),
        ("m.xlsx", xlsx_bytes({"Sheet": [[], ["sku", "sku", "photo"], [1, 2, "a.png"]]}), "row 2: two columns"),
        ("m.xlsx", xlsx_bytes(dict.fromkeys("AB", (["photo"], ["a.png"]))), "the sheets 'A', 'B' each name media"),
        ("m.xlsx", xlsx_bytes({"Sheet": {"A1": "photo", "XFD1048576": "far"}}), "more than the limit"),
        ("m.xlsx", xlsx_bytes({"Sheet": {"A1": "photo", "CA1048576": "far"}}), "more than the limit"),
        ("m.numbers", "PK", "export it"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_a_bad_manifest_is_refused_by_cause(tmp_path, name, saved, cause):
    with pytest.raises(SetupError, match=cause):
        sources(tmp_path, saved, name)


def test_a_cell_is_only_text_and_only_a_manifest_fills_a_question(tmp_path):
    found = sources(tmp_path, "sku,title,photo\n007,{sku} \\1,a.png\n")
    assert texts(requests(found, '{title}: {sku} {{sku}} {"a": {"b": 1}}')) == ['{sku} \\1: 007 {sku} {"a": {"b": 1}}']
    assert texts(requests(find([tmp_path / "a.png"]), "{title} {{sku}}")) == ["{title} {{sku}}"]
    with pytest.raises(SetupError, match=r"has \{titel\}, but the columns .* 'title'"):
        requests(found, "{titel}?")


def test_ids_follow_from_picture_and_question_and_outlast_new_rows(tmp_path):
    def ids(*rows):
        return [line["custom_id"] for line in requests(sources(tmp_path, "\n".join(rows)), "{title}?")]

    before = ids("title,photo", "x,a.png", "x,a.png", "y,a.png")
    assert len(set(before)) == 2 and ids("title,photo", "z,a.png", "x,a.png", "x,a.png", "y,a.png")[1:] == before


def test_every_format_gives_the_same_requests(tmp_path):
    rows = [row.cells for row in sources(tmp_path, CLEAN)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "m.parquet")
    others = [find([tmp_path / "m.parquet"]), sources(tmp_path, "\n".join(map(json.dumps, rows)), "m.jsonl")]
    for found in others:
        assert requests(found, "{title}?") == requests(sources(tmp_path, CLEAN), "{title}?")


@pytest.mark.parametrize(("rows", "is_small"), [(49, True), (50, False)])
def test_a_small_job_counts_the_pictures_of_all_sources(tmp_path, rows, is_small):
    (manifest := tmp_path / "m.csv").write_text("photo\n" + "a.png\n" * rows)
    assert find([tmp_path / "sub", manifest]).is_small_job(["image"]) == is_small


def test_leading_arguments_that_exist_are_sources(tmp_path):
    paths, questions = split_arguments(str(tmp_path), ["a.png", "sub", "What? " * 99, "sub", "Is it a .png"])
    assert (len(paths), len(questions)) == (3, 3)
    for others, cause in [(["absent.png", "What?"], "no folder or file"), (["What?", "a.png"], "before the first")]:
        with pytest.raises(SetupError, match=cause):
            split_arguments(tmp_path, others)


@pytest.mark.parametrize(
    ("name", "saved_in", "given"),
    [
        ("m.csv", "cp1252", "Windows-1252"),
        ("m.txt", "utf-16", "utf-16"),
        ("m.jsonl", "utf-16", "utf-16"),
        ("m.csv", "utf-8", "cp1252"),
    ],
)
def test_a_manifest_is_read_in_the_encoding_that_is_given_unless_it_is_utf8(tmp_path, name, saved_in, given):
    clean = list(sources(tmp_path, CLEAN))
    text = "\n".join(json.dumps(row.cells, ensure_ascii=False) for row in clean) if name == "m.jsonl" else CLEAN
    assert list(sources(tmp_path, text.encode(saved_in), name, encoding=given)) == clean


@pytest.mark.parametrize(("given", "cause"), [("ansi", "'ansi' is no encoding"), ("utf-8", "not in utf-8: give")])
def test_an_encoding_that_does_not_fit_is_refused(tmp_path, given, cause):
    with pytest.raises(SetupError, match=cause):
        sources(tmp_path, CLEAN.encode("cp1252"), encoding=given)


def test_a_workbook_reads_like_the_csv_of_its_sheet_that_names_media(tmp_path):
    rows = [["Products"], [], ["sku", "title", "photo"], ["007", "Caf\u00e9", "a.png"], [12, 0.1 + 0.2, "sub/b.png"]]
    sheets = {"Notes": [["Read me"]], "Old": rows[:4], "Products": [*rows, [10**15, True, "a.png"]], "Empty": []}
    saved = "sku,title,photo\n007,Caf\u00e9,a.png\n12,0.3,sub/b.png\n1000000000000000,TRUE,a.png\n"
    assert list(sources(tmp_path, xlsx_bytes(sheets, hidden=["Old"]), "m.xlsx")) == list(sources(tmp_path, saved))


def test_a_path_finds_its_file_whichever_form_their_accents_have(tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "caf\u00e9") for form in ("NFC", "NFD"))
    files = [f"{composed}/{decomposed}.png", f"{composed}.png", f"{decomposed}.png"]
    write_pictures(tmp_path, *files)
    cells = [f"{composed}/{composed}.png", f"{decomposed}\\{decomposed}.png", *files[1:]]
    read = [MediaReader(ALLOW_ALL, tmp_path).read(row.url) for row in sources(tmp_path, "\n".join(["photo", *cells]))]
    assert read == [(tmp_path / file).read_bytes() for file in [files[0], *files]]


def test_a_list_may_stand_among_single_pictures(tmp_path):
    one, several = sources(tmp_path, '{"photo": "a.png"}\n{"photo": ["a.png", "sub/b.png"]}', "m.jsonl")
    assert not one.parts and [part.name for part in several.parts] == ["a.png", "sub/b.png"]
