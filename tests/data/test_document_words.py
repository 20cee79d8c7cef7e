"""Every word that the model read reaches the file, as text."""

import html
import json
import random
import re
from collections import Counter

import pytest
from docling_core.types.doc.document import DoclingDocument
from markdown_it import MarkdownIt

from prefill_pool.data.doctags import document
from prefill_pool.data.doctags.formats import FORMATS
from tests.support.doctags import AT, page

# Each takes a number, so that no word of a page can stand in for another.
WORDS = [
    "w%d",
    "<0.%d",
    ">%d",
    "a<b%d",
    "<T%d>",
    "</b%d>",
    "<ann%d@example.org>",
    "R&D%d",
    "&amp;%d",
    "&#%d;",
    "<!--%d",
]
WORDS += ["*%d*", "_%d_", "a_%d", "`%d`", "~~%d~~", "[%d](x)", "[%d]:", "a|%d", "%d\\", "\\*%d", "%d.", "#%d", "é%d"]
WORDS += ["x%d<title>", "x%d<code>", "x%d<form>", "x%d<table>"]
MARKS = ["<", ">", "&", "#", "-", "+", "=", "|", "---", "```", "\n", "\n\n", "\n    ", "\t"]
TEXTS = ["text", "paragraph", "title", "section_header_level_2", "caption", "footnote", "page_header", "page_footer"]
TEXTS += ["checkbox_selected", "checkbox_unselected", "formula", "code", "list_item", "reference", "smiles"]


class RandomPage:
    """Any element may hold any other, as in the answer of a model that has lost its way."""

    def __init__(self, seed):
        self._random, self.words = random.Random(seed), []
        self.doctags = f"<doctag>{self._several(self._element, 3)}</doctag>"

    def _several(self, make, depth):
        return "".join(make(depth) for _ in range(self._random.randint(1, 3)))

    def _maybe(self, make, depth):
        return make(depth - 1) if depth > 0 and self._random.random() < 0.3 else ""

    def _word(self, _):
        self.words.append(self._random.choice(WORDS) % (1000 + len(self.words)))
        return f"{self._random.choice(MARKS) * (self._random.random() < 0.3)} {self.words[-1]} "

    def _content(self, depth):
        return self._several(self._word, 0) + self._maybe(self._element, depth) + self._maybe(self._word, depth)

    def _leaf(self, depth, names=TEXTS):
        name = self._random.choice(names)
        return f"<{name}>{AT}{'<_C++_>' * (name == 'code')}{self._content(depth)}</{name}>\n"

    def _row(self, depth):
        cells = self._random.choices(["fcel", "ched", "rhed", "srow", "ecel", "lcel", "ucel", "xcel"], k=3)
        filled = (f"<{cell}>{self._content(depth) if self._random.random() < 0.6 else ''}" for cell in cells)
        return "".join(next(filled) for _ in range(self._random.randint(1, 3))) + "<nl>"

    def _field(self, depth):
        name = f"{self._random.choice(['key', 'value'])}_{self._random.randrange(4)}"
        return f"<{name}>{AT}{self._content(depth)}<link_{self._random.randrange(5)}></{name}>"

    def _element(self, depth):
        parts = {
            **dict.fromkeys(["ordered_list", "unordered_list"], lambda depth: self._leaf(depth, ["list_item"])),
            **dict.fromkeys(["otsl", "chart", "document_index"], self._row),
            **dict.fromkeys(["form", "picture"], self._content),
            "inline": lambda depth: self._leaf(depth, ["text", "code", "formula"]),
            "key_value_region": self._field,
        }
        if depth <= 0 or self._random.random() < 0.3:
            return self._leaf(depth)
        name = self._random.choice(list(parts))
        others = self._maybe(lambda depth: self._leaf(depth, ["caption", "footnote"]), depth)
        return (
            f"<{name}>{AT}{self._several(parts[name], depth - 1)}{others}{self._maybe(self._element, depth)}</{name}>"
        )


def convert(ending, *answers):
    text, pages = FORMATS[ending]("a.pdf", [page(answer, number) for number, answer in enumerate(answers, 1)])
    assert [it.fault for it in pages] == [None] * len(answers)
    return text


def rendered(markdown):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)


def seen(markdown):
    return html.unescape(re.sub(r"<[^>]*>", " ", rendered(markdown)))


def texts_in(text):
    found = []
    json.loads(text, object_hook=lambda fields: found.append(fields.get("text", "")))
    return "\n".join(found)


def test_every_word_of_random_pages_reaches_every_format(seeds=range(100)):
    for seed in seeds:
        source = RandomPage(seed)
        markdown, as_json = convert("md", source.doctags), convert("json", source.doctags)
        DoclingDocument.model_validate_json(as_json)
        latex = re.findall(r"\$.+\$", markdown)  # The renderer here knows no formulas.
        for text in (seen(markdown) + "".join(latex), texts_in(as_json), convert("doctags", source.doctags)):
            assert [word for word in source.words if word not in text] == [], seed
        assert "loc_" not in markdown + as_json, seed


def test_tags_in_any_order_lose_no_word(seeds=range(150)):
    for seed in seeds:
        pieces = re.findall(r"(?:<loc_\d+>)+|</?[a-z]\w+>", RandomPage(seed).doctags)
        chosen = random.Random(seed).choices([*pieces, *["word"] * len(pieces)], k=30)
        answer = "<doctag>" + " ".join(chosen)
        for text in (seen(convert("md", answer)), texts_in(convert("json", answer))):
            assert Counter(re.findall(r"\w+", text))["word"] >= chosen.count("word"), seed


def test_a_cell_that_begins_with_a_less_than_sign_stays_one_cell():
    rows = [["Colour", "p"], ["Red", "<0.05"], ["Green", ">1"], ["Blue", "<LOD>"]]
    answer = f"<otsl>{AT}" + "".join(f"<fcel>{name}<fcel>{value}<nl>" for name, value in rows) + "</otsl>"
    [table] = json.loads(convert("json", answer))["tables"]
    assert [[cell["text"] for cell in row] for row in table["data"]["grid"]] == rows
    assert [seen(row).split() for row in rendered(convert("md", answer)).split("<tr>")[1:]] == rows


def test_cells_span_as_docling_has_them():
    cells = "<fcel>a<lcel><fcel>b<nl><ucel><xcel><ecel><nl><fcel>c<fcel>d<ucel><nl>"
    [table] = json.loads(convert("json", f"<otsl>{AT}{cells}</otsl>"))["tables"]
    spans = [(cell["text"], cell["row_span"], cell["col_span"]) for cell in table["data"]["table_cells"]]
    assert spans == [("a", 2, 2), ("b", 1, 1), ("", 2, 1), ("c", 1, 1), ("d", 1, 1)]


@pytest.mark.parametrize(
    "code", ["std::vector<T> v;", "<title>Hi</title>\n<form><code>x</code></form>", "  <text>a</text>", "a </code> b"]
)
def test_code_is_kept_to_the_letter_though_it_looks_like_tags(code):
    answer = f"<code>{AT}<_HTML_>{code}</code>\n<code>{AT}next</code>"
    assert convert("md", answer) == f"```\n{code}\n```\n\n```\nnext\n```\n"


@pytest.mark.parametrize(
    "text",
    [
        "Ann <ann@example.org>",
        "<script>alert(1)</script> and <title>this</title>",
        "![a](https://example.org/a.png) *b* `c` ~~d~~ &copy; \\*",
        "[note]: below",
        "2019. A year",
        "# of items\n===\n> 5\n- 3\n+ 4",
        "a | b\n-|-",
    ],
)
def test_text_stays_text_in_markdown(text):
    shown = rendered(convert("md", f"<text>{AT}{text}</text>")).replace("<br />", "")
    assert shown == f"<p>{html.escape(text, quote=False)}</p>\n"


@pytest.mark.parametrize(
    "answer, markdown",
    [
        (f"<text>{AT}p <0.05 in R&D, [1] of my_file</text>", "p <0.05 in R&D, [1] of my_file"),
        (f"<formula>{AT}a_1 < b</formula><formula>{AT}a<b>c</formula>", "$$a_1 < b$$\n\n```math\na<b>c\n```"),
        ("<inline><text>Run</text><code><_Bash_>ls</code><text>now</text></inline>", "Run `ls` now"),
        (f"<form>{AT}Sign here<text>{AT}Date</text></form>", "Sign here\n\nDate"),
        (
            "<key_value_region><key_0>Colour<link_1></key_0><value_1>RED<link_0></value_1>"
            "<key_2>Size:</key_2></key_value_region>",
            "Colour: RED\n\nSize:",
        ),
        (
            f"<ordered_list><list_item>{AT}A</list_item><list_item><unordered_list><list_item>{AT}B</list_item>"
            f"</unordered_list></list_item><list_item>{AT}C</list_item></ordered_list>",
            "1. A\n    - B\n2. C",
        ),
    ],
    ids=["harmless signs", "formulas", "inline", "form", "fields", "nested list"],
)
def test_each_kind_of_element_has_its_markdown(answer, markdown):
    assert convert("md", answer) == markdown + "\n"


def test_markdown_leaves_out_only_the_headers_and_footers_that_repeat():
    answers = [
        f"<page_header>{AT}Invoice {number}</page_header><text>{AT}Total</text><page_footer>{AT}IBAN</page_footer>"
        for number in (17, 18)
    ]
    assert convert("md", *answers).split("\n\n") == ["Invoice 17", "Total", "IBAN", "Invoice 18", "Total\n"]
    assert texts_in(convert("json", *answers)).count("IBAN") == 2


@pytest.mark.parametrize("ending", ["md", "json"])
def test_a_page_whose_layout_would_lose_a_word_is_named_and_kept_as_plain_text(monkeypatch, ending):
    monkeypatch.setattr(document.PageBuilder, "_add_table", lambda *_: None)
    answers = [f"<text>{AT}Pears</text><otsl>{AT}<fcel>Pears<nl></otsl>", f"<title>{AT}Plums</title>"]
    text, (first, second) = FORMATS[ending]("a.pdf", [page(answer, number) for number, answer in enumerate(answers, 1)])
    assert first.fault == "is kept as plain text, since its layout would lose the word 'Pears'" and not second.fault
    assert "Pears Pears" in text and "[Page 1 is kept as plain text" in text
