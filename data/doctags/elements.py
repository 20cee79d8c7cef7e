"""Parses a page's DocTags into a tree that holds all of its text.

DocTags has no escapes, so `<title>` may be a tag or a word of the page. Where that is in doubt, it is a word.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

LISTS = ("ordered_list", "unordered_list")
PICTURES = ("picture", "chart")
TABLES = ("otsl", "document_index")
CELLS = ("fcel", "ecel", "lcel", "ucel", "xcel", "ched", "rhed", "srow", "nl")  # These have no closing tag.
FURNITURE = ("page_header", "page_footer")
VERBATIM = ("code", "formula")

_WRAPPERS = (*LISTS, "otsl", "inline", "key_value_region")
_CONTAINERS = (*_WRAPPERS, *PICTURES, "document_index", "form", "group", "references", "doctag")
_TEXTS = (*FURNITURE, *VERBATIM, "text", "paragraph", "title", "caption", "footnote", "list_item", "reference")
_TEXTS_OF_FORMS = ("checkbox_selected", "checkbox_unselected", "handwritten_text", "smiles")
_ALSO_HTML = ("title", "code", "caption", "form", "picture")
_NUMBERED = r"(?:section_header_level|key|value|loc|link)_\d{1,9}"
TAG = re.compile(rf"<(/?)({'|'.join((*_CONTAINERS, *_TEXTS, *_TEXTS_OF_FORMS, *CELLS))}|{_NUMBERED})/?>")
_LOCATION = re.compile(r"\s*<loc_\d")
_NEXT_LOCATED = re.compile(r"(<\w+>\s*)?<loc_\d|\Z")
_LANGUAGE = re.compile(r"\s*<_([\w#+]+)_>")
_PICTURE_CLASS = re.compile(r"\s*<([a-z_]+)>")
_SPACE = re.compile(r"\s*")


@dataclass
class Element:
    name: str  # its tag
    children: list["Element | str"] = field(default_factory=list)
    locations: list[int] = field(default_factory=list)  # left, top, right and bottom, if the model gave them
    links: list[int] = field(default_factory=list)  # from a key to its values
    kind: str | None = None  # a picture's class, or the language of code

    @property
    def text(self) -> str:
        """All the text in the element, however deep, with a space where one part ends and the next begins."""
        return " ".join(filter(None, (part.strip() for part in self.parts())))

    def parts(self) -> Iterator[str]:
        pending = self.children[::-1]  # A loop can nest elements deeper than Python recurses.
        while pending:
            if isinstance(child := pending.pop(), str):
                yield child
            else:
                pending += child.children[::-1]


class Parser:
    """Takes any text. An element that the text leaves open ends with the text."""

    def __init__(self, doctags: str) -> None:
        self.root = Element("doctag")
        self.unclosed = [self.root]  # the outermost first
        self._doctags, self._at = doctags, 0
        while tag := TAG.search(doctags, self._at):
            self._add_text(doctags[self._at : tag.start()])
            self._at = tag.end()
            if not (self._close if tag[1] else self._open)(tag[2]):
                self._add_text(tag[0])
        self._add_text(doctags[self._at :])

    @property
    def _is_in_text(self) -> bool:
        current = self.unclosed[-1]
        return current.name not in _CONTAINERS or any(isinstance(last, str) for last in current.children[-1:])

    def _add_text(self, text: str) -> None:
        children = self.unclosed[-1].children
        if children and isinstance(children[-1], str):
            children[-1] += text
        elif text.strip() or (text and self.unclosed[-1].name == "code"):
            children.append(text)

    def _open(self, name: str) -> bool:
        """Returns False if the tag is a word of the page."""
        current = self.unclosed[-1]
        prefix, _, number = name.partition("_")
        if prefix == "loc":
            current.locations.append(int(number))
            self._take_kind(current)
        elif prefix == "link":
            if not current.name.startswith(("key_", "value_")):
                return False
            current.links.append(int(number))
        elif name in CELLS:
            # A table may stand in a table's cell, so the cell belongs to the innermost.
            if not (self._return_to(*TABLES, *PICTURES) or current.name in _CONTAINERS or current.name in CELLS):
                return False
            if self.unclosed[-1].name in CELLS:
                self.unclosed.pop()
            self._begin(name, is_empty=name == "nl")
        elif not self._is_in_text or self._begins_element_in_text(name):
            # The model has left out a closing tag, or the end of a table's last row.
            if current.name == name not in _CONTAINERS or (current.name in CELLS and name in ("caption", "footnote")):
                self.unclosed.pop()
            self._begin(name)
        else:
            return False
        return True

    def _close(self, name: str) -> bool:
        """Returns False if the tag is a word of the page."""
        if (self._is_in_text and self._spare_closing_tags(name) >= 0) or not self._return_to(name):
            return not self._is_in_text
        self.unclosed.pop()
        return True

    def _begin(self, name: str, is_empty: bool = False) -> None:
        self.unclosed[-1].children.append(element := Element(name))
        if not is_empty:
            self.unclosed.append(element)
            self._take_kind(element)

    def _return_to(self, *names: str) -> bool:
        """Ends all that is open within the innermost element with one of these names, if there is one."""
        depth = max((depth for depth, it in enumerate(self.unclosed) if depth and it.name in names), default=0)
        if depth:
            del self.unclosed[depth + 1 :]
        return bool(depth)

    def _take_kind(self, element: Element) -> None:
        pattern = _LANGUAGE if element.name == "code" else _PICTURE_CLASS if element.name in PICTURES else None
        found = pattern.match(self._doctags, self._at) if pattern and not (element.children or element.kind) else None
        if found and not TAG.search(found[0]):
            element.kind, self._at = found[1], found.end()

    def _begins_element_in_text(self, name: str) -> bool:
        if _LOCATION.match(self._doctags, self._at):
            return True
        if self.unclosed[-1].name in VERBATIM:
            return False
        if name in _WRAPPERS and (space := _SPACE.match(self._doctags, self._at)):
            following = TAG.match(self._doctags, space.end())
            if following and not following[1] and (name == "otsl" or following[2] not in CELLS):
                return True
        if name == "code" and _LANGUAGE.match(self._doctags, self._at):
            return True
        return name not in _ALSO_HTML and self._spare_closing_tags(name) > 0

    def _spare_closing_tags(self, name: str) -> int:
        """How many more of them come before the next location than the open and the coming elements need."""
        located = _NEXT_LOCATED.search(self._doctags, self._at)
        ahead = self._doctags[self._at : located.start() if located else None]
        return ahead.count(f"</{name}>") - ahead.count(f"<{name}>") - sum(it.name == name for it in self.unclosed)
