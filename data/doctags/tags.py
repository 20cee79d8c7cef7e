"""DocTags as text: the markup in which docling's models write a page."""

import re
from collections.abc import Iterable

from .elements import CELLS, TAG, Parser

GRID = 500  # Locations go from 0 to this, across and down any page.

_TORN_TAG = re.compile(r"<(l|lo|loc|/?(loc|key|value|link)_\d*)?\Z")
_PAGE_TAG = re.compile(r"</?doctag>|<page_break>|<end_of_utterance>\s*\Z")


def is_doctags(text: str) -> bool:
    return bool(_PAGE_TAG.search(text) or TAG.match(text.lstrip()) or "<loc_" in text)


def body_of(page: str) -> str:
    """A break within a page's answer would move every later page of a file."""
    return _PAGE_TAG.sub(_space_between_words, page).strip()


def _space_between_words(tag: re.Match[str]) -> str:
    return " " if tag.string[tag.end() : tag.end() + 1].isalnum() else ""


def without_torn_tag(elements: str) -> str:
    """Some models spell a tag in several tokens, so a cut may fall within one."""
    return _TORN_TAG.sub("", elements)


def closed(elements: str) -> str:
    """Ends the elements that a cut left open, since docling drops the text of those."""
    unclosed = Parser(elements).unclosed[:0:-1]
    return elements + "".join("<nl>" if it.name in CELLS else f"</{it.name}>" for it in unclosed)


def as_element(text: str) -> str:
    """Makes one element that covers the page. DocTags has no escapes, so what would be a tag gets a space."""
    spaced = re.sub(f"(?={TAG.pattern}|<page_break>)<", "< ", text)
    return f"<text><loc_0><loc_0><loc_{GRID}><loc_{GRID}>{spaced}</text>"


def as_document(pages: Iterable[str]) -> str:
    return "<doctag>" + "\n<page_break>\n".join(pages) + "\n</doctag>\n"
