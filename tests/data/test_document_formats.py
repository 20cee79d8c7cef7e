"""From what a model wrote of each page to the text of a file, and to that file's name."""

import json
import re

import pytest
from docling_core.types.doc.doctags import DocTagsDocument
from docling_core.types.doc.document import DoclingDocument
from hypothesis import given, settings
from hypothesis import strategies as st

from prefill_pool.data.doctags.formats import FORMATS
from prefill_pool.data.rows import Row
from prefill_pool.data.sinks.documents import FileNames
from prefill_pool.media.pages import PageRanges
from tests.support.doctags import AT, page

FIELDS = f"<key_value_region>{AT}<key_1>{AT}Grower<link_2></key_1><value_2>{AT}Farm</value_2></key_value_region>"
ANSWER = f"""<doctag><section_header_level_1>{AT}Prices</section_header_level_1>
<text>{AT}Apples cost less.</text>
<otsl>{AT}<ched>Fruit<ched>Cents<nl><fcel>Apple<fcel>30<nl><fcel>Quince<ecel><nl><caption>{AT}Market</caption></otsl>
<unordered_list><list_item>{AT}Wash</list_item>
<list_item>{AT}Peel</list_item>
</unordered_list>
<picture>{AT}<caption>{AT}Orchard</caption></picture>
{FIELDS}
</doctag>"""


def docling_markdown(doctags):
    pages = DocTagsDocument.from_multipage_doctags_and_images(doctags, None)
    return DoclingDocument.load_from_doctags(pages).export_to_markdown() + "\n"


def test_all_formats_hold_what_docling_makes_of_pages_that_it_reads_whole():
    plain = ANSWER.replace(FIELDS, "")
    pages = [page(plain, 3), page("<doctag></doctag>", 4), page(plain.replace("Apple", "Pear"), 9)]
    texts = {ending: convert("a.pdf", pages).text for ending, convert in FORMATS.items()}
    assert "## Prices" in texts["md"] and re.search(r"\| Pear +\| +30 +\|", texts["md"])
    assert texts["md"] == docling_markdown(texts["doctags"])
    assert texts["md"] == DoclingDocument.model_validate_json(texts["json"]).export_to_markdown() + "\n"


def test_json_has_the_documents_own_page_numbers_and_no_blank_pictures():
    text = FORMATS["json"]("a.pdf", [page(ANSWER, 3), page(ANSWER, 9)]).text
    document = json.loads(text)
    assert {key: it["page_no"] for key, it in document["pages"].items()} == {"3": 3, "9": 9}
    for kind in ("texts", "tables", "pictures", "key_value_items"):
        numbers = [item["prov"][0]["page_no"] for item in document[kind]]
        assert numbers and numbers == [3] * (len(numbers) // 2) + [9] * (len(numbers) // 2)
    assert "base64" not in text


def test_a_page_that_is_cut_anywhere_keeps_every_word_before_the_cut():
    for end in (match.end() for match in re.finditer(r"<loc_\d+|<[^>]*>|\w+", ANSWER)):
        text, [checked] = FORMATS["json"]("a.pdf", [page(ANSWER[:end], 2, "length")])
        words = re.findall(r"\w+", re.sub(r"<[^>]*>?", " ", ANSWER[:end]))
        assert all(word in text for word in words) and "loc_" not in text, ANSWER[:end]
        assert checked.fault == "was cut at the token limit" and "[Page 2 was cut at the token limit]" in text


def test_a_loop_is_trimmed_to_its_first_copy():
    once = f"<doctag><text>{AT}Again"
    looping = page(once + f"</text><text>{AT}Again" * 9, 1, "repetition", repeats_from=len(once))
    assert FORMATS["md"]("a.pdf", [looping]).text == "Again\n\n[Page 1 was stopped in a loop]\n"


@pytest.mark.parametrize(
    "answer, is_faulty",
    [
        ("Only words", True),
        (f"<doctag><paragraph>{AT}Only words</paragraph></doctag>", False),
        (f"<doctag><picture><loc_9><loc_9><loc_3><loc_99999><caption>{AT}Only words</caption></picture>", False),
        (f"<doctag><document_index>{AT}<fcel>Only words<nl></document_index></doctag>", False),
        ("<doctag>" + f"<form>{AT}" * 1500 + "Only words", True),
    ],
    ids=["no tags", "paragraph", "box inside out", "index", "endless nesting"],
)
@pytest.mark.parametrize("ending", ["md", "json"])
def test_an_odd_answer_loses_no_word_and_harms_no_other_page(answer, is_faulty, ending):
    text, checked = FORMATS[ending]("a.pdf", [page(answer), page(ANSWER, 2)])
    assert "Only words" in text and "Quince" in text
    assert [bool(it.fault) for it in checked] == [is_faulty, False]


@pytest.mark.parametrize(
    "sources, document, file",
    [
        (["in"], "in/a.pdf", "in/a.pdf.md"),
        (["/data/in/a.pdf", "/data/in/b.pdf"], "/data/in/a.pdf", "a.pdf.md"),
        (["../x/", "../y/"], "../y/deep/a.tif", "y/deep/a.tif.md"),
        (["s3://one/in", "s3://two/in"], "s3://two/in/a.pdf", "two/in/a.pdf.md"),
        (["s.tar"], "s.tar#member=./b/a.pdf", "s.tar/b/a.pdf.md"),
    ],
)
def test_a_file_is_named_as_its_document(sources, document, file):
    assert str(FileNames(sources, "md").take(document)) == file


@pytest.mark.parametrize(
    "pages, mark",
    [
        ("all", ""),
        ("1-", ""),
        ("1-99", ""),
        ("2", ".pages-2"),
        ("1-2,3,7,39-", ".pages-1-3,7,39-40"),
        ("1-39", ".pages-1-39"),
    ],
)
def test_some_of_a_documents_pages_are_named_apart(pages, mark):
    wanted = PageRanges.parse(pages)
    items = [Row(f"a.pdf#page={number}", "", "", page=number) for number in wanted.within(40)]
    assert str(FileNames(["in"], "md", wanted).take("a.pdf", items)) == f"a.pdf{mark}.md"


@settings(derandomize=True)
@given(st.sets(st.lists(st.sampled_from([*"a/.\0_", "..", "é" * 150, "#member="]), max_size=6).map("".join)))
def test_names_never_meet_or_lead_out_of_the_folder(members):
    names = FileNames(["s.tar"], "doctags")
    files = [names.take(f"s.tar#member={member}") for member in members]
    assert len(set(files)) == len(files)
    for file in files:
        assert not file.is_absolute() and ".." not in file.parts and "\0" not in str(file)
        assert max(len(part.encode()) for part in file.parts) <= 255
