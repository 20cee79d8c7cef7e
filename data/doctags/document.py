"""Adds a page's elements to a docling document.

docling-core has a loader of its own, but that drops nested lists, loose text, and words in angle brackets.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile

from docling_core.types import doc

from .elements import CELLS, FURNITURE, LISTS, PICTURES, TABLES, VERBATIM, Element
from .tags import GRID

Child = Element | str

_LABELS = {
    name: doc.DocItemLabel(name)
    for name in (*FURNITURE, "title", "caption", "footnote", "formula", "checkbox_selected", "checkbox_unselected")
}
_LANGUAGES = {language.value: language for language in doc.CodeLanguageLabel}
_CLASSES = {label.value: label.value for label in doc.PictureClassificationLabel} | {
    **dict.fromkeys(["line", "dot_line"], "line_chart"),  # as SmolDocling names them
    **dict.fromkeys(["vbar_categorical", "hbar_categorical"], "bar_chart"),
}
_GROUPS = ("form", "group", "references", "doctag")
_RUNS = ("text", "paragraph", "inline")  # Within a text, these continue its line.
_NOTES = ("caption", "footnote")


class PageBuilder:
    """What docling's types cannot nest, such as a table in a list, follows the element that held it."""

    def __init__(self, document: doc.DoclingDocument, number: int) -> None:
        self._document, self._number = document, number
        document.add_page(number, doc.Size(width=GRID, height=GRID))

    def add(self, children: Iterable[Child]) -> None:
        for name, alike in groupby(children, lambda child: "fcel" if _name(child) in CELLS else _name(child)):
            if name == "fcel":
                self._add_table(Element("otsl", list(alike)))
            elif name == "list_item":
                self._add_list(Element("unordered_list", list(alike)))
            else:
                for child in alike:
                    self._add_element(Element("text", [child]) if isinstance(child, str) else child)

    def _add_element(self, element: Element) -> None:
        if element.name in _GROUPS:
            self.add(element.children)
        elif element.name in LISTS:
            self._add_list(element)
        elif element.name in TABLES:
            self._add_table(element)
        elif element.name in PICTURES:
            self._add_picture(element)
        elif element.name == "key_value_region":
            self._add_key_values(element)
        elif element.name == "code":
            self._add_code(element)
        else:
            self._add_text(element)

    def _add_text(self, element: Element) -> None:
        runs, blocks = _split(element, *_RUNS) if element.name != "inline" else ([element], [])
        line = Element(element.name, runs, element.locations)
        label = _LABELS.get(element.name, doc.DocItemLabel.TEXT)
        if element.name.startswith("section_header") and line.text:
            level = min(max(int(element.name.rpartition("_")[2]), 1), 6)
            self._document.add_heading(line.text, level=level, prov=self._place(line))
        elif label == doc.DocItemLabel.TEXT and _has_verbatim(runs):
            self._add_inline(line, None)
        elif line.text or element.name.startswith("checkbox"):
            layer = doc.ContentLayer.FURNITURE if element.name in FURNITURE else None
            self._document.add_text(label, line.text, prov=self._place(line), content_layer=layer)
        self.add(blocks)

    def _add_inline(self, line: Element, parent: doc.NodeItem | None) -> None:
        """DocTags trims the runs of a line, and docling joins them as they are, so the spaces are put back."""
        group, runs = self._document.add_inline_group(parent=parent), _runs(line.children)
        for place, run in enumerate(runs):
            text, prov = " ".join(run.text.split()), self._place(run) or self._place(line)
            if run.name in VERBATIM:
                if place and runs[place - 1].name in VERBATIM:
                    self._document.add_text(doc.DocItemLabel.TEXT, " ", prov=prov, parent=group)
                self._document.add_text(doc.DocItemLabel(run.name), text, prov=prov, parent=group)
            else:
                text = " " * (place > 0 and runs[place - 1].name in VERBATIM) + text + " " * (place + 1 < len(runs))
                self._document.add_text(doc.DocItemLabel.TEXT, text, prov=prov, parent=group)

    def _add_code(self, element: Element) -> None:
        text = "\n".join(child for child in element.children if isinstance(child, str)).strip("\n").rstrip()
        language = _LANGUAGES.get(element.kind or "")
        if text:
            self._document.add_code(text, language, prov=self._place(element))
        self.add(_split(element)[1])

    def _add_list(self, element: Element, parent: doc.ListItem | None = None) -> None:
        group, item, count = None, None, 0
        is_ordered = element.name == "ordered_list"
        for child in _items(element.children):
            if isinstance(child, Element) and child.name == "list_item":
                if not group or not (parent or self._document.body.children[-1] == group.get_ref()):
                    group = self._document.add_list_group("list", parent)
                count += 1
                item = self._add_item(child, group, f"{count}." * is_ordered)
            elif isinstance(child, Element) and child.name in LISTS:
                self._add_list(child, item or parent)
            else:
                self.add([child])
                item = None

    def _add_item(self, element: Element, group: doc.ListGroup, marker: str) -> doc.ListItem:
        is_inline = _has_verbatim(element.children)
        text = "" if is_inline else element.text
        prov = self._place(element)
        item: doc.ListItem = self._document.add_list_item(text, bool(marker), marker, prov=prov, parent=group)
        if is_inline:
            self._add_inline(element, item)
        return item

    def _add_table(self, element: Element) -> None:
        cells, others = _split(element, *CELLS, with_text=False)
        self._add_notes(self._document.add_table(_table(cells), prov=self._place(element, 0)), others)

    def _add_picture(self, element: Element) -> None:
        cells, others = _split(element, *CELLS, with_text=False)
        picture = self._document.add_picture(prov=self._place(element, 0))
        meta = doc.PictureMeta(tabular_chart=doc.TabularChartMetaField(chart_data=_table(cells)) if cells else None)
        if element.kind in _CLASSES:
            prediction = doc.PictureClassificationPrediction(class_name=_CLASSES[element.kind])
            meta.classification = doc.PictureClassificationMetaField(predictions=[prediction])
        elif element.kind:
            others.insert(0, f"<{element.kind}>")
        picture.meta = meta if meta.classification or cells else None
        self._add_notes(picture, others)

    def _add_notes(self, item: doc.FloatingItem, children: Sequence[Child]) -> None:
        for note in children:
            if isinstance(note, Element) and note.name in _NOTES and note.text:
                added = self._document.add_text(_LABELS[note.name], note.text, prov=self._place(note), parent=item)
                (item.captions if note.name == "caption" else item.footnotes).append(added.get_ref())
        self.add(child for child in children if _name(child) not in _NOTES)

    def _add_key_values(self, element: Element) -> None:
        cells, links, others = [], [], []
        for child in element.children:
            role, _, number = _name(child).partition("_")
            if isinstance(child, Element) and role in ("key", "value") and number.isdigit():
                label, text, prov = doc.GraphCellLabel(role), child.text, self._place(child)
                cells.append(doc.GraphCell(label=label, cell_id=int(number), text=text, orig=text, prov=prov))
                links += [(int(number), target) for target in child.links]
            else:
                others.append(child)
        known, to_value = {cell.cell_id for cell in cells}, doc.GraphLinkLabel.TO_VALUE
        valid = [doc.GraphLink(label=to_value, source_cell_id=a, target_cell_id=b) for a, b in links if b in known]
        self._document.add_key_values(doc.GraphData(cells=cells, links=valid), self._place(element, 0))
        self.add(others)

    def _place(self, element: Element, length: int | None = None) -> doc.ProvenanceItem | None:
        if len(element.locations) < 4:
            return None
        left, top, right, bottom = (min(side, GRID) for side in element.locations[:4])
        box = doc.BoundingBox(l=left, t=top, r=right, b=bottom)
        span = (0, len(element.text) if length is None else length)
        return doc.ProvenanceItem(page_no=self._number, bbox=box, charspan=span)


def _name(child: Child) -> str:
    return "" if isinstance(child, str) else child.name


def _split(element: Element, *names: str, with_text: bool = True) -> tuple[list[Child], list[Child]]:
    """Returns the element's own text with its children of these names, and then its other children."""
    wanted = (*names, "") if with_text else names
    children = element.children
    return [it for it in children if _name(it) in wanted], [it for it in children if _name(it) not in wanted]


def _runs(children: Iterable[Child]) -> list[Element]:
    runs = []
    for child in children:
        run = Element("text", [child]) if isinstance(child, str) else child
        runs += _runs(run.children) if run.name == "inline" else [run]
    return [run for run in runs if run.text]


def _has_verbatim(children: Iterable[Child]) -> bool:
    return any(run.name in VERBATIM for run in _runs(children))


def _items(children: Iterable[Child]) -> Iterable[Child]:
    """Yields a list's children, with each item cut down to its own line and followed by whatever else it held."""
    for child in children:
        if isinstance(child, Element) and child.name == "list_item":
            runs, blocks = _split(child, *_RUNS)
            if (line := Element("list_item", runs, child.locations)).text:
                yield line
            yield from _items(blocks)
        else:
            yield child


def _table(children: Iterable[Child]) -> doc.TableData:
    """A cell that spans others is followed by `lcel` to its right and `ucel` below. Rows may differ in length."""
    elements = (child for child in children if isinstance(child, Element))
    rows = [list(row) for is_end, row in groupby(elements, lambda cell: cell.name == "nl") if not is_end]
    cells = []
    for top, row in enumerate(rows):
        for left, cell in enumerate(row):
            if cell.text or cell.name not in ("lcel", "ucel", "xcel"):
                below = (lower[left] if left < len(lower) else Element("ecel") for lower in rows[top + 1 :])
                across, down = _span(row[left + 1 :], "lcel"), _span(below, "ucel")
                cells.append(
                    doc.TableCell(
                        text=cell.text,
                        row_span=down,
                        col_span=across,
                        start_row_offset_idx=top,
                        end_row_offset_idx=top + down,
                        start_col_offset_idx=left,
                        end_col_offset_idx=left + across,
                    )
                )
    return doc.TableData(table_cells=cells, num_rows=len(rows), num_cols=max(map(len, rows), default=0))


def _span(following: Iterable[Element], name: str) -> int:
    return 1 + len(list(takewhile(lambda cell: cell.name in (name, "xcel") and not cell.text, following)))
