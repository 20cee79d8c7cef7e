import re

import pytest
from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st

from prefill_pool.configs.errors import SetupError
from prefill_pool.data.answers import Answer, AnsweredRow
from prefill_pool.data.rows import Row
from prefill_pool.data.sinks.table_file import TableFile
from prefill_pool.data.sinks.table_layout import TableLayout
from tests.support.samples import read_rows, read_table

LAYOUT = TableLayout(None, [], wide=False, scores=False)


def write(path, *answers):
    TableFile(path).write(LAYOUT, (AnsweredRow(Row(answer.file, "", ""), {0: answer}) for answer in answers))
    return path


@given(st.text("=+-@\t\r\n ,;\"'1.aé猫", min_size=1))
def test_any_text_survives_and_none_becomes_a_formula(tmp_path_factory, text):
    folder, answer = tmp_path_factory.mktemp("table"), Answer(text, text, text, 0.25, text)
    [row] = read_table(write(folder / "a.csv", answer))
    assert row.pop("probability") == "0.2500" and row.pop("cut") == ""
    for cell in row.values():
        assert cell in (text, f"'{text}")
        assert not cell.lstrip().startswith(tuple("=+-@")) or re.fullmatch(r"[+-][1.]+", cell)
    assert read_rows(write(folder / "a.jsonl", answer)) == [
        dict(zip(LAYOUT.columns, [text, text, text, 0.25, text, None], strict=True))
    ]


def test_a_csv_is_as_a_spreadsheet_wants_it(tmp_path):
    path = write(tmp_path / "a.csv", Answer("=1+1.png", "Café?", "-5"), Answer("b.png", "Q", error="bad, sad"))
    rows = [
        "\ufefffile,question,answer,probability,error,cut",
        "'=1+1.png,Café?,-5,,,false",
        'b.png,Q,,,"bad, sad",',
        "",
    ]
    assert path.read_bytes().decode() == "\r\n".join(rows)


def test_a_table_replaces_only_what_it_wrote(tmp_path):
    path = write(tmp_path / "a.csv", Answer("a", "Q", "one"))
    assert read_table(write(path, Answer("a", "Q", "two")))[0]["answer"] == "two"
    table = TableFile(path)
    path.write_text("my notes")
    for attempt in (lambda: TableFile(path), lambda: table.write(LAYOUT, [])):
        with pytest.raises(SetupError, match="was edited"):
            attempt()
    assert path.read_text() == "my notes"
    with pytest.raises(SetupError, match="must end in"):
        TableFile(tmp_path / "a.xlsx")


def test_an_earlier_releases_gallery_is_known_by_its_digest_and_replaced(tmp_path):
    (path := tmp_path / "a.html").write_text("<!doctype html><title>Answers</title>")
    (state := tmp_path / ".a.html.ask").mkdir()
    (state / "tables").write_text(f"{blake3(path.read_bytes()).hexdigest()}\n")
    assert "a new answer" in write(path, Answer("a", "Q", "a new answer")).read_text()
