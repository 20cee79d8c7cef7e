"""A document's pages as the text of one file."""

import json
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from ...configs.errors import SetupError
from .elements import FURNITURE, Element
from .page import Page, words_in
from .tags import as_document, as_element

if TYPE_CHECKING:
    from docling_core.types.doc.document import DoclingDocument


class Converted(NamedTuple):
    text: str
    pages: Sequence[Page]  # with any fault that converting them found


class _LostWord(Exception):
    """A word that the model read is not in the converted page."""


def _as_doctags(name: str, pages: Sequence[Page]) -> Converted:
    return Converted(as_document(page.doctags for page in pages), pages)


def _as_markdown(name: str, pages: Sequence[Page]) -> Converted:
    from .markdown import shown_text, to_markdown

    furniture: set[str] = set()  # the headers and footers of earlier pages

    def convert(page: Page) -> str:
        root = page.parse()
        root.children = [child for child in root.children if _furniture(child) not in furniture]
        markdown = to_markdown(_document(name, {page.number: root}))
        _check_words(root, shown_text(markdown))
        furniture.update(filter(None, map(_furniture, root.children)))
        return markdown

    pages, parts = _each_alone(pages, convert)
    return Converted("\n\n".join(filter(None, parts)) + "\n", pages)


def _as_json(name: str, pages: Sequence[Page]) -> Converted:
    def convert(page: Page) -> str:
        root = page.parse()
        return _check_words(root, " ".join(_texts(_document(name, {page.number: root}).export_to_dict())))

    pages, _ = _each_alone(pages, convert)
    document = _document(name, {page.number: page.parse() for page in pages})
    return Converted(json.dumps(document.export_to_dict(), ensure_ascii=False, indent=2) + "\n", pages)


FORMATS = {"md": _as_markdown, "json": _as_json, "doctags": _as_doctags}  # by the file's ending


def check_format(ending: str) -> None:
    if ending not in FORMATS:
        raise SetupError(f"--to is {ending!r}, but must be one of {', '.join(FORMATS)}")
    if ending != "doctags" and not find_spec("docling_core"):
        raise SetupError(f"--to {ending} needs docling-core: install 'prefill-pool[docling]', or give --to doctags")


def _each_alone(pages: Sequence[Page], convert: Callable[[Page], str]) -> tuple[list[Page], list[str]]:
    """A model can write what docling-core chokes on, or loses a word of. That page is then kept as plain text."""
    checked, parts = [], []
    for page in pages:
        try:
            parts.append(convert(page))
        except Exception as error:
            cause = error if isinstance(error, _LostWord) else f"its DocTags were refused ({type(error).__name__})"
            fault = " and ".join(filter(None, [page.fault, f"is kept as plain text, since {cause}"]))
            plain = as_element(page._replace(fault=None).parse().text)
            page = page._replace(elements=plain, fault=fault)
            parts.append(convert(page))
        checked.append(page)
    return checked, parts


def _check_words(root: Element, converted: str) -> str:
    if lost := words_in(root.text) - words_in(converted):
        raise _LostWord(f"its layout would lose the word {next(iter(lost))!r}")
    return converted


def _document(name: str, roots: dict[int, Element]) -> "DoclingDocument":
    from docling_core.types.doc.document import DoclingDocument

    from .document import PageBuilder

    document = DoclingDocument(name=name)
    for number, root in roots.items():
        PageBuilder(document, number).add(root.children)
    return document


def _furniture(child: Element | str) -> str | None:
    return child.text if isinstance(child, Element) and child.name in FURNITURE else None


def _texts(value: Any) -> Iterator[str]:
    """Yields the texts in docling's JSON. A table's `grid` only repeats its cells."""
    for key, entry in value.items() if isinstance(value, dict) else enumerate(value):
        if key == "text":
            yield entry
        elif key != "grid" and isinstance(entry, dict | list):
            yield from _texts(entry)
