"""From a manifest to typed records, with the engine in this process."""

import datetime
import io
import json
from decimal import Decimal
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefill_pool.configs.errors import SetupError
from prefill_pool.data.questions import Question
from prefill_pool.data.sinks.text_tables import print_rows
from tests.support.jobs import answer_of, pictured
from tests.support.jobs import ask_here as ask
from tests.support.processes import cli
from tests.support.samples import image, read_rows, read_table, write_pictures
from tests.support.site import serving

KIND = Question(name="kind", text="{title}?", choices=["cat", "dog"])
WORDS = Question(text="Say", max_tokens=2)
FIELDS = {"ok": {"type": "boolean"}, "size": {"$ref": "#/$defs/size"}, "tags": {"$ref": "#/$defs/tags"}}
DEFINED = {"size": {"enum": [1, 2]}, "tags": {"type": "array", "items": {"enum": ["x"]}, "maxItems": 2}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": [*FIELDS], "additionalProperties": False}
FACTS = Question(name="facts", text="Facts", schema=SCHEMA | {"$defs": DEFINED}, system="Be brief.")


@pytest.fixture(autouse=True)
def in_a_place_of_its_own(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(write_pictures(tmp_path, "shop/a.png", "shop/b.png"))
    monkeypatch.setenv("PREFILL_POOL_MODEL", str(tiny_model))
    monkeypatch.setenv("PREFILL_POOL_PRECISION", "f32")
    monkeypatch.setenv("PREFILL_POOL_DETAIL", "low")


def manifest(*rows):
    (path := Path("shop/m.csv")).write_text("\n".join(["sku,title,photo", *rows]))
    return path


def test_a_wide_parquet_has_the_answers_of_requests_alone_with_their_types(alone, tmp_path):
    source = manifest("007,<image>,a.png", "008,=1+1,b.png", "009,Lost,")
    progress = ask(source, [KIND, WORDS, FACTS], "out.parquet", wide=True, scores=True)
    table = pq.read_table("out.parquet")
    assert " ".join(table.column_names) == (
        "sku title photo kind kind_probability kind_p_cat kind_p_dog q2 q2_cut "
        "facts_ok facts_size facts_tags facts_cut error"
    )
    assert table.schema.types[9:12] == [pa.bool_(), pa.int64(), pa.list_(pa.string())]
    *rows, lost = table.to_pylist()
    for row in rows:
        questions = [KIND.model_copy(update={"text": f"{row['title']}?"}), WORDS, FACTS]
        responses = alone(
            *(question.body(pictured(str(tmp_path / "shop" / row["photo"])), "low") for question in questions)
        )
        kind, words, facts = map(answer_of, questions, responses)
        assert (row["kind"], row["kind_p_dog"]) == (kind.answer, pytest.approx(kind.scores["dog"], abs=1e-3))
        assert (row["q2"], row["q2_cut"], row["error"]) == (words.answer, True, None)
        assert {field: row[f"facts_{field}"] for field in FIELDS} == facts.value
    assert (lost["sku"], lost["kind"], lost["error"]) == ("009", None, "its photo is empty")
    assert (progress.cut, progress.first_cut) == (2, "a.png: Say")
    assert progress.first_error == "m.csv, line 4: its photo is empty"


def test_only_new_rows_and_questions_are_asked_and_a_limit_shows_only_what_is_answered():
    rows = ["1,=x,a.png", "2,y,b.png", "3,z,a.png"]
    ask(manifest(*rows), [KIND], "out.csv", limit=2)  # Lines about one picture run together.
    assert [(row["sku"], row["title"], row["question"]) for row in read_table(Path("out.csv"))] == [
        ("1", "'=x", "'=x?"),
        ("3", "z", "z?"),
    ]
    progress = ask(manifest("0,w,b.png", *rows), [WORDS, KIND], "out.csv")
    assert (progress.answered, progress.kept) == (6, 2)
    assert " ".join(read_table(Path("out.csv"))[0]) == "sku title photo file question answer probability error cut"


def test_a_parquets_columns_come_through_unchanged_and_its_bytes_are_asked_about():
    pictures = [{"bytes": Path(f"shop/{name}").read_bytes(), "path": None} for name in ("a.png", "b.png")]
    given = {
        "title": pa.array(["x", "y"]).dictionary_encode(),
        "seen": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "Europe/Paris")),
        "price": [Decimal("1.10"), None],
        "day": [datetime.date(2024, 1, 2), None],
        "weight": pa.array([0.123456, -1e-9]),
        "answer": pa.array([1, 2], pa.int8()),
        "id": pa.array([b"0" * 16, b"1" * 16], pa.uuid()),
        "extra": pa.array([[("a", [1.5])], None], pa.map_(pa.string(), pa.list_(pa.float32()))),
        "nothing": [None, None],
        "picture": pictures,
    }
    pq.write_table(pa.table(given), source := Path("m.parquet"))
    ask(source, [KIND], "out.parquet")
    table = pq.read_table("out.parquet")
    assert table.select([*given]).equals(pq.read_table(source))
    assert table.column_names[len(given) :] == ["file", "question", "ask_answer", "probability", "error", "cut"]
    ask(manifest("1,x,a.png", "2,y,b.png"), [KIND], "paths.jsonl")
    wanted = [row["probability"] for row in read_rows(Path("paths.jsonl"))]
    assert table["probability"].to_pylist() == pytest.approx(wanted, abs=1e-3)
    ask(source, [KIND], "out.csv", wide=True)
    first, second = read_table(Path("out.csv"))
    assert (first["price"], first["day"], first["weight"], second["weight"]) == (
        "1.10",
        "2024-01-02",
        "0.123456",
        "-1e-09",
    )
    assert "picture" not in first and first["file"] == "m.parquet, row 1"


def test_json_lines_keep_their_types_in_parquet():
    rows = [{"id": 2**60, "n": 1, "mixed": 1, "photo": "shop/a.png"}, {"id": 1, "n": 0.5, "mixed": "a", "late": True}]
    (source := Path("m.jsonl")).write_text("\n".join(map(json.dumps, rows)))
    ask(source, [WORDS], "out.parquet", wide=True)
    got = pq.read_table("out.parquet", columns=["id", "n", "mixed", "late"]).to_pydict()
    assert got == {"id": [2**60, 1], "n": [1.0, 0.5], "mixed": ["1", "a"], "late": [None, True]}


def test_urls_get_the_answers_of_their_files_and_no_signature_is_saved(tmp_path):
    with serving(tmp_path / "shop") as site:
        inline = image(Path("shop/a.png").read_bytes())["image_url"]["url"]
        ask(manifest("1,x,a.png", f"2,x,{site}/a.png?key=secret", f'3,x,"{inline}"'), [KIND], "out.jsonl")
    first, *others = rows = read_rows(Path("out.jsonl"))
    assert [row["file"] for row in rows] == ["a.png", f"{site}/a.png", "m.csv, line 4"]
    assert [row["probability"] for row in others] == pytest.approx([first["probability"]] * 2, abs=1e-3)
    assert "secret" not in Path(".out.jsonl.ask/rows.jsonl").read_text()


def test_an_output_is_never_its_own_manifest():
    ask(manifest("1,x,a.png"), [KIND], "shop/out.csv", wide=True)
    with pytest.raises(SetupError, match="is a source too"):
        ask(Path("shop/out.csv"), [WORDS], "shop/out.csv")


def test_a_question_cannot_take_a_columns_name():
    with pytest.raises(SetupError, match="two columns would be named 'title'"):
        ask(manifest("1,x,a.png"), [Question(name="title", text="Q")], "out.csv", wide=True)


def test_printed_answers_come_in_order_and_before_the_run_ends():
    source, stream, seen = manifest("1,x,a.png", "2,y,b.png", "3,z,a.png"), io.StringIO(), []
    ask(source, [KIND], None, None, lambda _: seen.append(stream.getvalue()), partial(print_rows, stream, True))
    ask(source, [KIND], "out.jsonl")
    printed = map(json.loads, stream.getvalue().splitlines())
    assert seen[-1] and list(printed) == [pytest.approx(row, abs=1e-3) for row in read_rows(Path("out.jsonl"))]


def test_several_files_and_no_output_print_an_answer_each():
    result = cli("ask", "shop/a.png", "shop/b.png", "What?", "--max-tokens", 2, "--system", "Be brief.")
    assert [line.partition(": ")[0] for line in result.stdout.splitlines() if line.endswith("[cut]")] == [
        "shop/a.png",
        "shop/b.png",
    ]
    assert result.returncode == 0 and "--max-tokens" in result.stderr and "first: shop/a.png" in result.stderr
    assert [path.name for path in Path().iterdir()] == ["shop"]
