"""A document's pages as the text of one file."""

import json
import re
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from PIL import Image

from ..configs.errors import SetupError
from .doctags import GRID, as_document, as_element
from .reading import Page

if TYPE_CHECKING:
    from docling_core.types.doc.document import DoclingDocument

_Part = TypeVar("_Part")
_PICTURE_BOX = re.compile(r"(<picture>|<chart>)" + r"<loc_(\d+)>" * 4)
_TAG = re.compile(r"</?\w+>")


class Converted(NamedTuple):
    text: str
    pages: Sequence[Page]  # with any fault that converting them found


def _as_doctags(name: str, pages: Sequence[Page]) -> Converted:
    return Converted(as_document(page.doctags for page in pages), pages)


def _as_markdown(name: str, pages: Sequence[Page]) -> Converted:
    pages, parts = _each_alone(pages, lambda page: _parse(name, page).export_to_markdown())
    return Converted("\n\n".join(filter(None, parts)) + "\n", pages)


def _as_json(name: str, pages: Sequence[Page]) -> Converted:
    from docling_core.types.doc.document import DoclingDocument

    pages, parts = _each_alone(pages, lambda page: _parse(name, page))
    document = _renumbered(DoclingDocument.concatenate(parts).export_to_dict(), [page.number for page in pages])
    document["pages"] = {str(page["page_no"]): page for page in document["pages"].values()}
    return Converted(json.dumps(document, ensure_ascii=False, indent=2) + "\n", pages)


FORMATS = {"md": _as_markdown, "json": _as_json, "doctags": _as_doctags}  # by the file's ending


def check_format(ending: str) -> None:
    if ending not in FORMATS:
        raise SetupError(f"--to is {ending!r}, but must be one of {', '.join(FORMATS)}")
    if ending != "doctags" and not find_spec("docling_core"):
        raise SetupError(f"--to {ending} needs docling-core: install 'prefill-pool[docling]', or give --to doctags")


def _each_alone(pages: Sequence[Page], convert: Callable[[Page], _Part]) -> tuple[list[Page], list[_Part]]:
    """A model can write what docling-core chokes on. That page is then kept as plain text."""
    checked, parts = [], []
    for page in pages:
        try:
            parts.append(convert(page))
        except Exception as error:
            fault = f"is kept as plain text, since docling-core refused its DocTags ({type(error).__name__})"
            plain = as_element(" ".join(_TAG.sub(" ", page.elements).split()))
            page = page._replace(elements=plain, fault=" and ".join(filter(None, [page.fault, fault])))
            parts.append(convert(page))
        checked.append(page)
    return checked, parts


def _parse(name: str, page: Page) -> "DoclingDocument":
    from docling_core.types.doc.doctags import DocTagsDocument, DocTagsPage
    from docling_core.types.doc.document import DoclingDocument

    # docling-core passes over a <paragraph>, and without a picture it gives a list's items no page.
    doctags = _PICTURE_BOX.sub(_with_area, re.sub("<(/?)paragraph>", r"<\1text>", page.doctags))
    on_blank = DocTagsPage(tokens=doctags, image=Image.new("1", (GRID, GRID)))
    with warnings.catch_warnings(action="ignore"):
        document = DoclingDocument.load_from_doctags(DocTagsDocument(pages=[on_blank]), name)
    document.pages[1].image = None
    for picture in document.pictures:
        picture.image = None
    return document


def _with_area(box: re.Match[str]) -> str:
    """docling-core cuts each picture out of the page, which fails for a box that is empty or inside out."""
    left, top, right, bottom = (min(int(side), GRID) for side in box.groups()[1:])
    sides = (left, top, max(right, left + 2), max(bottom, top + 2))
    return box[1] + "".join(f"<loc_{side}>" for side in sides)


def _renumbered(value: Any, numbers: Sequence[int]) -> Any:
    """docling-core counts the pages that it is given from 1."""
    if isinstance(value, list):
        return [_renumbered(entry, numbers) for entry in value]
    if isinstance(value, dict):
        return {key: numbers[it - 1] if key == "page_no" else _renumbered(it, numbers) for key, it in value.items()}
    return value
