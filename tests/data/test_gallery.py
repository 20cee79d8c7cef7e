import base64
import csv
import json
import re
import shutil
from datetime import date
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import expect

from prefill_pool.data.answers import Answer
from prefill_pool.data.questions import Question
from prefill_pool.data.rows import Row
from prefill_pool.data.sinks.thumbnails import link_to
from prefill_pool.data.truth import truths_of
from prefill_pool.storage.content import content_of
from prefill_pool.storage.reader import ALLOW_ALL, MediaReader
from tests.support.browser import open_page
from tests.support.clips import clip_bytes, footage
from tests.support.documents import numbered_pdf
from tests.support.jobs import find, write_table
from tests.support.packed import write_archive
from tests.support.samples import drawing, file_bytes, read_table, write_pictures
from tests.support.site import serving

pytestmark = pytest.mark.chromium

ODD = Question(text="Is it odd?", choices=("Yes", "No", "Maybe"))
SMALL = Question(text="Is {title} small?", choices=("Yes", "No"))
CAPTION = Question(text="Caption")
QUESTIONS = [ODD, SMALL, CAPTION]
MARKUP = "</script><b>bold</b><!--"
AWKWARD = ["=1+1", " @x", "-5", 'a "b",\r\nc', "猫\ud83d", MARKUP, "", "failed"]
LONG = "A long answer. " * 40 + "The end."

# The lowest contrast between any text and what lies behind it. The tint of a spread's bar counts as lying behind.
LOWEST_CONTRAST = """() => {
  const channels = colour => colour.match(/rgba?\\((.*?)\\)/)[1].split(",").map(Number);
  const linear = value => (value /= 255) <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4;
  const light = colour => [0.2126, 0.7152, 0.0722].reduce((sum, it, i) => sum + it * linear(channels(colour)[i]), 0.05);
  const behind = node => {
    const {backgroundImage, backgroundColor} = getComputedStyle(node);
    if (backgroundImage !== "none") return backgroundImage;
    return channels(backgroundColor)[3] === 0 ? behind(node.parentElement) : backgroundColor;
  };
  const hasText = node => [...node.childNodes].some(it => it.nodeType === Node.TEXT_NODE && it.data.trim());
  const texts = [...document.querySelectorAll("body *")].filter(node => node.checkVisibility() && hasText(node));
  const ratios = texts.map(node => light(getComputedStyle(node).color) / light(behind(node)));
  return Math.min(...ratios.map(ratio => Math.max(ratio, 1 / ratio)));
}"""


def made_up(row):
    number, name = int(row.cells["sku"]), row.name
    if name == "broken.png":
        return {place: Answer(name, it.text, error="unreadable") for place, it in enumerate(QUESTIONS)}
    caption = [LONG, *AWKWARD][number] if number <= len(AWKWARD) else f"Picture {number}"
    answers = [
        Answer(name, ODD.text, "Yes" if number % 2 else "No", 0.5004 + number * 0.003),
        Answer(name, f"Is {row.cells['title']} small?", "Yes" if number < 10 else "No", 0.99),
        Answer(name, CAPTION.text, caption, cut=number == 0),
    ]
    return dict(enumerate(answers))


def write(path, *names, answers=lambda row: {0: Answer(row.name, ODD.text, "Yes", 0.9)}):
    return write_table(path, find(names), QUESTIONS, answers)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A manifest of 130 pictures and a broken file, as a gallery and as a CSV."""
    folder = tmp_path_factory.mktemp("gallery")
    names = [f"{number}.png" for number in range(130)]
    write_pictures(folder, *names)
    (folder / "broken.png").write_text("no picture")
    with (folder / "items.csv").open("w", newline="") as file:
        rows = [[f"{number:03}", f"=thing {number}", name] for number, name in enumerate([*names, "broken.png"])]
        csv.writer(file).writerows([["sku", "title", "photo"], *rows])
    for output in ("a.html", "a.csv"):
        write(folder / output, folder / "items.csv", answers=made_up)
    return folder


@pytest.fixture
def url(folder):
    return (folder / "a.html").as_uri()


def files(*numbers):
    return [f"{number}.png" for number in numbers]


def field(page, label):
    return page.get_by_label(label, exact=True)


def downloaded(page, button="#download"):
    with page.expect_download() as download:
        page.locator(button).click()
    return Path(download.value.path())


def links_of(page):
    for picture in page.locator(".picture").all():
        picture.click()
        yield page.get_by_text("Open the file").evaluate("link => link.href")
        page.keyboard.press("Escape")


def test_a_card_has_all_of_an_items_answers_and_columns_and_text_stays_text(url):
    with open_page(url) as page:
        expect(page.locator("figure")).to_have_count(120)
        first, plain = page.locator("figure").first, page.locator("figure").nth(20)
        expect(plain.locator("dt")).to_have_text(
            ["sku", "title", "q1: Is it odd?", "q2: Is =thing 20 small?", "q3: Caption"]
        )
        expect(plain.locator("dd")).to_have_text(["020", "=thing 20", "No", "56.0%", "No", "99.0%", "Picture 20"])
        expect(plain.locator(".more")).to_be_hidden()
        expect(page.locator("figure").nth(6).locator(".answer").last).to_have_text(MARKUP)
        expect(first.locator(".cut")).to_have_text("cut at the token limit, or in a loop")

        hidden_pixels = "node => node.scrollHeight - node.clientHeight"
        assert first.locator(".answer").last.evaluate(hidden_pixels) > 100
        first.get_by_text("Show in full").click()
        field(page, "Search").fill("png")
        assert first.locator(".answer").last.evaluate(hidden_pixels) == 0

        page.get_by_text("Next").first.click()
        page.reload()
        expect(page.locator(".file")).to_have_text([*files(*range(120, 130)), "broken.png"])
        broken = page.locator("figure").last
        expect(broken.locator(".placeholder, .error")).to_have_text(["No picture", "unreadable"])
        expect(broken.locator("img, a")).to_have_count(0)


def test_filters_take_per_cent_and_outlast_a_reload_and_another_question(url):
    with open_page(url) as page:
        field(page, "Question").select_option(label=f"q1: {ODD.text}")
        field(page, "Up to").fill("60")
        expect(page.locator("#count")).to_have_text("34 of 131 items")
        field(page, "Answer").select_option(label="Yes (17)")
        field(page, "Probability from").press_sequentially("50.9")
        field(page, "Up to").fill("52.1")  # 7.png has 0.5214, and says 52.1%
        field(page, "Sort by").select_option(label="most probable")
        field(page, "Search").fill("THING")
        for _ in range(2):
            expect(page.locator(".file")).to_have_text(files(7, 5, 3))
            expect(page.locator(".marked .probability")).to_have_text(["52.1%", "51.5%", "50.9%"])
            expect(field(page, "Search")).to_have_value("THING")
            page.reload()
        field(page, "Question").select_option(label=f"q2: {SMALL.text}")
        expect(page.locator("#count")).to_have_text("0 of 131 items")
        field(page, "Up to").fill("")
        field(page, "Answer").select_option(label="Yes (5)")
        expect(page.locator(".file")).to_have_text(files(1, 3, 5, 7, 9))
        page.get_by_text("Clear filters").click()
        expect(page.locator("#count")).to_have_text("131 items")
        page.goto(f"{url}#question=9&order=none&least=x&page=77")
        expect(page.locator(".pages span").first).to_have_text("Page 2 of 2")


def test_the_spread_counts_each_questions_answers_and_leads_to_their_cards_by_keyboard_too(url):
    with open_page(url) as page:
        odd, small, caption = (page.locator("#spread section").nth(place) for place in range(3))
        expect(odd.locator("span")).to_have_text(
            ["Yes", "65", "50%", "No", "65", "50%", "Maybe", "0", "0%", "(failed)", "1", "1%"]
        )
        small.get_by_role("button", name="Yes").press("Enter")
        expect(page.locator(".file")).to_have_text(files(*range(10)))
        expect(page.locator("[aria-pressed=true]")).to_be_focused()
        page.keyboard.press("Tab")
        page.keyboard.press("Space")
        expect(page.locator(".file")).to_have_text(["broken.png"])
        page.keyboard.press("Space")
        caption.get_by_text("130 different answers").click()
        expect(page.locator("#download")).to_have_text("Download 130 rows as CSV")
        field(page, "Answer").select_option(label="failed (1)")
        expect(page.locator(".file")).to_have_text(files(8))


def test_filters_and_the_search_combine_over_a_cards_answers_and_back_undoes_each(url):
    with open_page(url) as page:
        for place in (0, 1):
            page.locator("#spread section").nth(place).get_by_role("button", name="Yes").click()
        expect(page.locator(".file")).to_have_text(files(1, 3, 5, 7, 9))
        field(page, "Search").press_sequentially("9 picture")
        expect(page.locator(".file")).to_have_text(files(9))
        for count in ("5 of 131 items", "65 of 131 items", "131 items"):
            page.go_back()
            expect(page.locator("#count")).to_have_text(count)
        field(page, "Search").fill("failed")
        expect(page.locator(".file")).to_have_text([*files(8), "broken.png"])


def test_a_gallery_names_itself_and_its_questions_and_says_what_it_lacks(tmp_path):
    names = ["far/" * 30 + "cafe\u0301_cup.png", *files(*range(11))]
    photos = write_pictures(tmp_path / "photos", *names)
    (photos / "m.csv").write_text("a,b,c,d,photo\n" + "".join(f"1,2,3,fourth,{name}\n" for name in names))
    alike = [Question(text="So " * 40 + "long " * 30, name=name) for name in ("first", "second")]

    def answers(row):
        kind = "common" if row.name < "8" else row.name
        return {0: Answer(row.name, alike[0].text, kind), 1: Answer(row.name, alike[1].text, "same")}

    path = write_table(tmp_path / "pets.html", find([photos / "m.csv"]), alike, answers)
    with open_page(path.as_uri()) as page:
        expect(page).to_have_title(f"m.csv | {date.today()}")
        expect(page.locator("#question option")).to_have_text(["any", re.compile("^first"), re.compile("^second")])
        page.get_by_text("3 other answers").click()
        expect(page.locator("figure")).to_have_count(3)
        field(page, "d").check()
        field(page, "Search").fill("cup caf\u00e9")
        page.reload()
        expect(page.get_by_text("fourth")).to_be_visible()
        assert page.locator(".file").evaluate("it => it.scrollHeight <= it.clientHeight && it.clientHeight < 60")
        with page.expect_download() as download:
            page.locator("#download").click()
        assert download.value.suggested_filename == "pets-filtered.csv"

        def shifted(row):
            return {place + 1: answer for place, answer in answers(row).items()}

        write_table(path, find([photos / "m.csv"]), [ODD, *alike], shifted)
        field(page, "Search").fill("")
        page.reload()
        expect(page.locator("figure")).to_have_count(3)
        expect(page.locator("#missing")).to_contain_text("12 of 36 answers are missing")


def test_corrections_by_keyboard_and_mouse_outlast_a_reload_and_download_as_the_truth(folder, url, tmp_path):
    with open_page(url) as page:
        page.get_by_text("Review").click()
        expect(page.locator("#viewed")).to_have_text("0.png")
        for key in ("1", "Enter", "3", "ArrowLeft", "Backspace", "ArrowRight"):  # 2.png is taken back.
            page.keyboard.press(key)
        page.locator("#decision").get_by_role("button", name="No").click()
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5
        page.get_by_text("Close").click()
        page.locator(".picture").nth(4).click()
        for _ in range(2):
            page.get_by_text("Skip").click()
        field(page, "The right answer").fill('=a, "b"')
        page.keyboard.press("Enter")
        page.reload()
        verdicts = ["Corrected to Yes", "Confirmed", "Corrected to No", 'Corrected to =a, "b"']
        expect(page.locator("figure .verdict")).to_have_text(verdicts)
        page.get_by_text("Review").click()
        expect(page.locator("#viewed")).to_have_text("2.png")
        page.keyboard.press("Escape")
        shutil.copy(downloaded(page, "#corrections"), tmp_path / "corrections.csv")
    sources = find([tmp_path / "corrections.csv"])
    truths = truths_of(QUESTIONS, ["q1", "q2", "q3"], "truth", list(sources.columns), sources)
    assert [row.url for row in sources] == [(folder / name).as_uri() for name in files(0, 1, 3, 4)]
    assert [list(map(it.of, sources)) for it in truths.values()] == [["Yes", "Yes", "No", ""], ["", "", "", '=a, "b"']]


def test_a_download_is_the_csv_of_the_rows_that_the_filters_leave(folder, url):
    with open_page(url) as page:
        assert downloaded(page).read_bytes() == (folder / "a.csv").read_bytes()
        page.locator("#spread").get_by_role("button", name="Yes").first.click()
        field(page, "Probability from").fill("80")
        rows = [row for row in read_table(folder / "a.csv") if (row["question"], row["answer"]) == (ODD.text, "Yes")]
        wanted = [row for row in rows if float(row["probability"]) >= 0.8]
        assert read_table(downloaded(page)) == wanted and wanted[0]["title"] == "'=thing 101"


@pytest.mark.parametrize(("width", "scheme"), [(390, "light"), (768, "dark"), (1280, "light")])
def test_the_bar_is_small_and_stays_above_the_cards_and_all_text_is_legible(url, width, scheme):
    with open_page(f"{url}#answer=is:No", width, color_scheme=scheme) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5
        bar = page.locator("#bar").bounding_box()
        assert bar["height"] < 80
        page.goto(url)
        assert page.get_by_text("Next").first.bounding_box()["height"] >= 44
        expect(page.get_by_text("Next").first).to_be_in_viewport()
        page.go_back()
        is_on_top = """top => {
          scrollTo(0, top);
          return [0.2, 0.5, 0.8].every(x => document.elementFromPoint(x * innerWidth, 30).closest("#bar"));
        }"""
        assert all(page.evaluate(is_on_top, top) for top in range(1000, 1400, 40))
        if width < 1000:
            page.get_by_text("Filters (1)").click()
        field(page, "Answer").select_option(label="(failed) (3)")
        expect(page.locator(".placeholder")).to_be_in_viewport()
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5


def test_a_thumbnail_leads_to_its_file_even_after_both_have_moved(tmp_path):
    names = ["a b#1 100%.png", "a%20b.png", "javascript:alert(1).png", "more/猫?.png", "x.png#page=2.png"]
    photos = write_pictures(tmp_path / "before/photos", *names)
    drawing(0, (900, 450)).save(photos / names[0])
    (photos / "y.mp4").write_bytes(clip_bytes(footage(2)))
    (photos / "z.pdf").write_bytes(numbered_pdf(2))
    write(photos / "a.html", photos)
    photos = (tmp_path / "before").rename(tmp_path / "after") / "photos"
    with open_page((photos / "a.html").as_uri()) as page:
        links = [urlsplit(it) for it in links_of(page)]
        wanted = [*((name, "") for name in [*names, "y.mp4"]), ("z.pdf", "page=1"), ("z.pdf", "page=2")]
        assert [(unquote(it.path), it.fragment) for it in links] == [(f"{photos}/{a}", b) for a, b in wanted]
        expect(page.locator("img").first).to_have_js_property("naturalWidth", 200)
        page.locator(".picture").first.press("Enter")
        expect(page.locator("#large img")).to_have_js_property("naturalWidth", 900)
        (photos / names[1]).unlink()
        page.reload()
        page.locator(".picture").nth(1).click()
        expect(page.locator("#large img")).to_have_js_property("naturalWidth", 64)
        page.keyboard.press("Escape")
        page.locator(".picture").last.click()  # A browser cannot show a page as a picture.
        expect(page.locator("#large img")).to_have_js_property("naturalHeight", 640)


def test_no_link_is_dead_and_no_secret_is_kept(tmp_path):
    write_archive(tmp_path / "x.zip", {"a.png": (png := file_bytes(drawing(0)))})
    with serving(write_pictures(tmp_path, "a.png")) as site:
        public = [f"{site}/a.png", f"{site}/a.png?id=7&w=80"]
        private = [f"{site}/a.png?token=SECRET", site.replace("//", "//me:SECRET@") + "/a.png"]
        others = ["x.zip#member=a.png", f"{site}/x.zip#member=a.png", f"data:;base64,{base64.b64encode(png).decode()}"]
        rows = [json.dumps({"photo": it, "note": "javascript:alert(1)"}) for it in public + private + others]
        (manifest := tmp_path / "items.jsonl").write_text("\n".join(rows))
        path = write(tmp_path / "a.html", manifest)
    assert not re.search("SECRET|data:;base64", path.read_text())
    with open_page(path.as_uri()) as page:
        expect(page.locator("img")).to_have_count(len(rows))
        page.locator(".picture").nth(2).click()
        expect(page.locator("a")).to_have_count(0)
    _, *cards = map(json.loads, re.findall('<script type="application/json">(.*)</script>', path.read_text()))
    assert [card["link"] for card in cards if card["link"]] == public


def test_no_column_or_question_keeps_a_secret_and_equal_paths_stay_apart(tmp_path):
    with serving(write_pictures(tmp_path, "e.png")) as site:
        endings = ["?sku=7", "?sku=8", "?sku=7&k=SECRET", "?sku=7&k=SECRET2", "#access_token=SECRET"]
        signed = f"{site}/b.png?X-Amz-Signature=SECRET"
        rows = [{"photo": f"{site}/e.png{it}", "title": f"see {signed}.", "more": [{"a": signed}]} for it in endings]
        (manifest := tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, rows)))
        path = write(
            tmp_path / "a.html",
            manifest,
            answers=lambda row: {0: Answer(row.name, row.cells["title"], row.cells["title"])},
        )
    assert "SECRET" not in path.read_text()
    _, *cards = map(json.loads, re.findall('<script type="application/json">(.*)</script>', path.read_text()))
    shown = ["?sku=7", "?sku=8", "?sku=7 [redacted 2]", "?sku=7 [redacted 3]", " [redacted 4]"]
    names = [f"{site}/e.png{it}" for it in shown]
    assert [card["file"] for card in cards] == names
    assert [card["link"] for card in cards] == [*names[:2], None, None, None]
    for name, card in zip(names, cards, strict=True):
        assert next(csv.reader([card["rows"][0]["csv"]]))[:2] == [name, f"see {site}/b.png [redacted 1]."]


def test_a_link_is_relative_only_where_that_is_sure_to_arrive(tmp_path):
    write_pictures(tmp_path, "photos/a.png", "deep/out/b.png")
    (tmp_path / "shortcut").symlink_to(tmp_path / "deep/out")
    reader, row = MediaReader(ALLOW_ALL, tmp_path), Row("a", "a", (tmp_path / "photos/a.png").as_uri())
    assert link_to(row, reader, tmp_path / "deep/out") == "../../photos/a.png"
    assert link_to(row, reader, tmp_path / "shortcut") == link_to(row, reader, Path("/elsewhere")) == row.url
    assert link_to(row, reader, None) is None
    assert link_to(Row("a", "a", "s3://bucket/a.png"), reader, tmp_path) is None
    assert link_to(Row("a", "a", "photos/a.png", content=content_of(b"its own")), reader, tmp_path) is None
