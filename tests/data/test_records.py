"""One record a document, from made-up answers about its pages."""

from pathlib import Path

from prefill_pool.data.answers import Answer, AnsweredRow
from prefill_pool.data.questions import Question
from prefill_pool.data.records import Records
from prefill_pool.data.rows import Row
from prefill_pool.data.sources.documents import by_document
from prefill_pool.data.sources.find import SourceOptions, Sources
from prefill_pool.data.templates import templates_of
from tests.support.documents import numbered_pdf

TOTAL = Question(text="What is the total?")


def pages_of(name, count):
    return [Row(name, name, name).at_page(page) for page in range(1, count + 1)]


def said(text, probability=0.9):
    return Answer("", TOTAL.text, text, probability, value=text)


def checked(text, evidence, probability=0.9):
    return {0: said(text, probability), 1: Answer("", "", "Yes", scores={"Yes": evidence})}


def field(question, *answers):
    rows = pages_of("a.pdf", len(answers))
    [record] = Records([question]).of(rows, map(AnsweredRow, rows, answers, range(len(rows))))
    [it] = record.answers.values()
    assert record.row.name == it.file == "a.pdf"
    return it.error or it.answer, getattr(it, "page", None)


def test_the_model_is_asked_back_and_the_surest_page_that_passes_has_the_field():
    check = templates_of(Records([TOTAL]).asked, {})[1]
    assert check.text_about({}, {0: said("$5.")}) == "What is the total? Is it $5?"
    pages = checked("$1", 0.4, 1), checked("$2", 0.6, 0.3), checked("The total is $5.20.", 0.55)
    assert field(TOTAL, *pages) == ("$5.20", 3)
    assert field(TOTAL, checked("The paper is blue.", 0.9)) == ("The paper is blue", 1)
    assert field(TOTAL, pages[0], checked("", 0.9)) == (None, None)
    assert field(TOTAL, pages[2], dict.fromkeys((0, 1), Answer("", "", error="damaged"))) == ("damaged", None)


def test_a_document_says_no_only_if_all_its_pages_do():
    signed, currency = Question(text="Signed?", choices=("Yes", "No")), Question(text="In?", choices=("USD", "EUR"))
    assert field(signed, {0: said("No", 0.99)}, {0: said("Yes", 0.6)}, {0: said("Yes", 0.7)}) == ("Yes", 3)
    assert field(signed, {0: said("No")}, {0: said("No")}) == ("No", None)
    assert field(currency, {0: said("USD", 0.1)}, {0: said("EUR", 0.8)}) == ("EUR", 2)
    assert field(currency, {0: said("USD", 0.1)}) == (None, None)


def test_a_document_that_a_limit_has_left_unfinished_has_no_record():
    rows = [*pages_of("a.pdf", 2), *pages_of("b.pdf", 2), *pages_of("c.pdf", 1)]
    answered = [AnsweredRow(rows[place], checked("$5", 0.9), place) for place in (0, 2, 3)]
    answered.append(AnsweredRow(rows[4], {0: said("$5")}, 4))
    assert [it.row.name for it in Records([TOTAL]).of(rows, answered)] == ["b.pdf"]


def test_a_manifest_names_whole_documents_and_a_sample_takes_them_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.pdf").write_bytes(numbered_pdf(3))
    Path("m.csv").write_text("sku,scan\n1,a.pdf\n2,a.pdf\n3,a.pdf")
    documents = list(by_document(Sources(["m.csv"], SourceOptions(per="document", sample=2))))
    assert [[row.page for row in pages] for pages in documents] == [[1, 2, 3]] * 2
    assert len({pages[0].cells["sku"] for pages in documents}) == 2
