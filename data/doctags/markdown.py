"""A docling document as Markdown in which the page's text stays text."""

import html
import re
from typing import Any

from docling_core.transforms.serializer.base import SerializationResult
from docling_core.transforms.serializer.common import create_ser_result
from docling_core.transforms.serializer.markdown import MarkdownDocSerializer, MarkdownParams
from docling_core.types import doc
from markdown_it import MarkdownIt

_HTML = re.compile(r"<[A-Za-z/!?]|<[^\s<>]*@|&#?\w+;")
_INLINE_MARK = re.compile(r"[*`~]|\\(?![^\W_]| )|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(:]")
_BLOCK_MARK = re.compile(r"^(?:\d+(?=[.)](?: |$))|(?=#+(?: |$)|>|[-+](?: |$)|[-=|: ]+$))", re.MULTILINE)
_HEADING_END = re.compile(r"(?<![^ ])(?=#+$)")
_NOT_PLAIN_LATEX = re.compile(rf"{_HTML.pattern}|\]\(|\]:|[`\n\r]")
_READER = MarkdownIt("commonmark", {"maxNesting": 100}).enable(["table", "strikethrough"])


def to_markdown(document: doc.DoclingDocument) -> str:
    """Escapes the document's texts in place, since docling-core escapes too little, and nothing in a table."""
    for item in document.texts:
        if isinstance(item, doc.TitleItem | doc.SectionHeaderItem):
            item.text = _HEADING_END.sub(r"\\", _one_line(item.text))
        elif not isinstance(item, doc.CodeItem | doc.FormulaItem):
            item.text = _lines(item.text, is_in_list=isinstance(item, doc.ListItem))
    charts = [it.meta.tabular_chart.chart_data for it in document.pictures if it.meta and it.meta.tabular_chart]
    for table in [*(it.data for it in document.tables), *charts]:
        for cell in table.table_cells:
            cell.text = _one_line(cell.text)
    params = MarkdownParams(layers=set(doc.ContentLayer), escape_html=False, escape_underscores=False)
    return _Serializer(doc=document, params=params).serialize().text


def shown_text(markdown: str) -> str:
    """Returns what a reader sees once the Markdown is rendered."""
    tokens = (token for block in _READER.parse(markdown) for token in block.children or [block])
    return " ".join(token.content for token in tokens if token.type in ("text", "code_inline", "fence"))


class _Serializer(MarkdownDocSerializer):
    def serialize(self, *, item: doc.NodeItem | None = None, **options: Any) -> SerializationResult:
        if isinstance(item, doc.KeyValueItem):
            return create_ser_result(text=_fields(item.graph), span_source=item)
        if isinstance(item, doc.FormulaItem) and _NOT_PLAIN_LATEX.search(item.text):
            # LaTeX takes no escapes, so it gets the other delimiters that GitHub and GitLab know.
            ticks = "`" * (1 + max(map(len, re.findall("`+", item.text)), default=0))
            fenced = f"``{ticks}math\n{item.text}\n``{ticks}"
            text = f"${ticks} {item.text} {ticks}$" if options.get("is_inline_scope") else fenced
            return create_ser_result(text=text, span_source=item)
        return super().serialize(item=item, **options)


def _fields(graph: doc.GraphData) -> str:
    """Gives each key a paragraph with its values. A cell that no other links to has a paragraph of its own."""
    links = {(link.source_cell_id, link.target_cell_id) for link in graph.links}
    values = [cell for cell in graph.cells if cell.label == doc.GraphCellLabel.VALUE]
    linked = [[it for it in values if it is not cell and (cell.cell_id, it.cell_id) in links] for cell in graph.cells]
    placed = {id(value) for own in linked for value in own}
    paragraphs = [
        f"{cell.text.removesuffix(':')}: {', '.join(value.text for value in own)}" if own else cell.text
        for cell, own in zip(graph.cells, linked, strict=True)
        if own or id(cell) not in placed
    ]
    return "\n\n".join(_lines(" ".join(paragraph.split())) for paragraph in paragraphs if paragraph)


def _one_line(text: str) -> str:
    return _inline(" ".join(text.split()))


def _lines(text: str, is_in_list: bool = False) -> str:
    """Indentation would begin a block of code, and an empty line would end a list."""
    text = re.sub(r"[ \t]*(\r\n?|\n)[ \t]*", "\n", text).replace("\t", " ")
    return _BLOCK_MARK.sub(r"\g<0>\\", _inline(re.sub("\n+", "\n", text) if is_in_list else text))


def _inline(text: str) -> str:
    """Escapes only what could be read as markup, so that `<0.05`, `R&D` and `file_name` can still be searched for."""
    return _INLINE_MARK.sub(r"\\\g<0>", html.escape(text, quote=False) if _HTML.search(text) else text)
