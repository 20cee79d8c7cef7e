import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from prefill_pool.asking.folder import find_media
from prefill_pool.asking.items import Item
from prefill_pool.asking.questions import Answer, Reading
from prefill_pool.asking.records import Records
from prefill_pool.asking.sources import Sources
from prefill_pool.asking.survey import Finding
from prefill_pool.asking.table import Table
from prefill_pool.configs.errors import SetupError
from tests.support.browser import open_page
from tests.support.clips import clip_bytes, footage
from tests.support.samples import drawing, read_rows, read_table

RECORDS = Records(Sources(), [], wide=False, scores=False)


def write(path, *answers):
    Table(path, RECORDS).write(Finding(Item(answer.file, "", ""), {0: answer}) for answer in answers)
    return path


@given(st.text("=+-@\t\r\n ,;\"'1.aé猫", min_size=1))
def test_any_text_survives_and_none_becomes_a_formula(tmp_path_factory, text):
    folder, answer = tmp_path_factory.mktemp("table"), Answer(text, text, text, 0.25, text)
    [row] = read_table(write(folder / "a.csv", answer))
    assert row.pop("probability") == "0.2500"
    for cell in row.values():
        assert cell in (text, f"'{text}")
        assert not cell.lstrip().startswith(tuple("=+-@")) or re.fullmatch(r"[+-][1.]+", cell)
    assert Answer(**read_rows(write(folder / "a.jsonl", answer))[0]) == answer


def test_a_csv_is_as_a_spreadsheet_wants_it(tmp_path):
    path = write(tmp_path / "a.csv", Answer("=1+1.png", "Café?", "-5"), Answer("b.png", "Q", error="bad, sad"))
    rows = ["\ufefffile,question,answer,probability,error", "'=1+1.png,Café?,-5,,", 'b.png,Q,,,"bad, sad"', ""]
    assert path.read_bytes().decode() == "\r\n".join(rows)


def test_a_table_replaces_only_what_it_wrote(tmp_path):
    path = write(tmp_path / "a.csv", Answer("a", "Q", "one"))
    assert read_table(write(path, Answer("a", "Q", "two")))[0]["answer"] == "two"
    table = Table(path, RECORDS)
    path.write_text("my notes")
    for attempt in (lambda: Table(path, RECORDS), lambda: table.write([])):
        with pytest.raises(SetupError, match="was edited"):
            attempt()
    assert path.read_text() == "my notes"
    with pytest.raises(SetupError, match="must end in"):
        Table(tmp_path / "a.xlsx", RECORDS)


@pytest.mark.chromium
def test_the_gallery_pages_sorts_filters_and_keeps_text_as_text(tmp_path):
    markup = "</script><b>bold</b><!--"
    for index in range(130):
        drawing(index, (900, 450)).save(tmp_path / f"{index}.jpg")
    (tmp_path / "broken.png").write_text("no picture")
    (tmp_path / "clip.mp4").write_bytes(clip_bytes(footage(2)))
    *pictures, broken, clip = find_media(tmp_path)
    cut = Answer.read_as(Reading(cut=True), clip.name, markup, markup)
    findings = [(broken, Answer(broken.name, "Q", error="unreadable")), (clip, cut)]
    for file in pictures:
        number = int(file.path.stem)
        findings.append((file, Answer(file.name, "Q", "odd" if number % 2 else "even", number / 200)))
    Table(path := tmp_path / "a.html", RECORDS).write(Finding(Item.of(file), {0: it}) for file, it in findings)
    with open_page(path.as_uri()) as page:
        files, count = page.locator(".file"), page.locator("#count")
        expect(count).to_have_text("1 to 120 of 132")
        expect(page.locator("img").first).to_have_js_property("naturalWidth", 200)
        page.get_by_text("Next").click()
        expect(page.locator(".answer").last).to_have_text(markup)
        expect(page.locator("img").last).to_have_js_property("naturalWidth", 64)
        expect(page.locator(".error")).to_have_text("unreadable")
        page.get_by_label("Question").select_option("Q")
        page.get_by_label("Answer").select_option("odd")
        page.get_by_label("Probability from").fill("0.62")
        page.get_by_label("Sort by").select_option("most probable")
        expect(files).to_have_text(["129.jpg", "127.jpg", "125.jpg"])
        page.get_by_label("Search").fill("127")
        expect(files).to_have_text(["127.jpg"])
        page.reload()
        page.get_by_label("Search").fill("cut at")
        expect(page.locator(".cut")).to_have_text(["cut at the token limit"])
