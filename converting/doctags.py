"""DocTags as text: the markup in which docling's models write a page."""

import re
from collections.abc import Iterable

GRID = 500  # Locations go from 0 to this, across and down any page.

_ENCLOSING = (
    r"text|paragraph|title|section_header_level_\d|page_header|page_footer|caption|footnote|formula|code|inline"
    r"|ordered_list|unordered_list|list_item|otsl|picture|chart|checkbox_selected|checkbox_unselected"
    r"|document_index|key_value_region|key_\d+|value_\d+"
)
_ENCLOSING_TAG = re.compile(f"<(/?)({_ENCLOSING})>")
_TORN_LOCATION = re.compile(r"<(l|lo|loc|loc_\d*)?\Z")
_EMPTY_LAST_ELEMENT = re.compile(rf"<({_ENCLOSING})>(<loc_\d+>)*\s*\Z")
_OPEN_ROW = re.compile(r"<([felux]cel|[cr]hed|srow)>((?!<nl>|</?otsl>|<caption>).)*\Z", re.DOTALL)
_PAGE_TAG = re.compile("</?doctag>|<page_break>")


def is_doctags(text: str) -> bool:
    return bool(_PAGE_TAG.search(text) or _ENCLOSING_TAG.search(text))


def body_of(page: str) -> str:
    """A break within a page's answer would move every later page of a file."""
    return _PAGE_TAG.sub("", page).strip()


def closed(elements: str) -> str:
    """Ends the elements that a cut left open, since docling drops the text of those."""
    elements = _EMPTY_LAST_ELEMENT.sub("", _TORN_LOCATION.sub("", elements))
    open_tags: list[str] = []
    for slash, name in _ENCLOSING_TAG.findall(elements):
        if not slash:
            open_tags.append(name)
        elif name in open_tags:
            while open_tags.pop() != name:
                pass
    row_end = "<nl>" if open_tags[-1:] == ["otsl"] and _OPEN_ROW.search(elements) else ""
    return elements + row_end + "".join(f"</{name}>" for name in reversed(open_tags))


def as_element(text: str) -> str:
    """Over the whole page. DocTags has no escapes, so what would be a tag gets a space."""
    return f"<text><loc_0><loc_0><loc_{GRID}><loc_{GRID}>{text.replace('<', '< ')}</text>"


def as_document(pages: Iterable[str]) -> str:
    return "<doctag>" + "\n<page_break>\n".join(pages) + "\n</doctag>\n"
