"""Which requests should run side by side. It goes by their text alone, and so reads no media.

It only decides the order of work: a wrong guess costs time, never a right answer.
"""

from collections.abc import Iterator
from os.path import normpath
from typing import Any

from ..storage.addresses import split_page
from .bodies import MEDIA_FIELDS, unchecked_contents

_TEXT_PREFIX_CHARACTERS = 256


# The family has the requests that share a picture or a document, or else the start of their text. Within it, a branch
# has those that agree up to their last picture, and so share KV. The last number is the page of the family's document.
SharedPrefix = tuple[int, int, int]


def shared_prefix(body: Any) -> SharedPrefix:
    try:
        parts = list(_parts(body))
    except (LookupError, TypeError, AttributeError):  # it has no parts, or will be refused
        return 0, 0, 0
    pictures = [index for index, (is_picture, _) in enumerate(parts) if is_picture]
    if not pictures:
        return hash("".join(text for _, text in parts)[:_TEXT_PREFIX_CHARACTERS]), 0, 0
    # The least hash, so that the order of a line's pictures does not matter.
    family, page = min(_document_and_page(parts[index][1]) for index in pictures)
    return family, hash(tuple(parts[: pictures[-1] + 1])), page


def _document_and_page(url: str) -> tuple[int, int]:
    document, page = split_page(url)
    return hash(document), int(page) if page and page.isdecimal() and len(page) < 10 else 0


def _parts(body: Any) -> Iterator[tuple[bool, str]]:
    for content in unchecked_contents(body):
        for part in [{"text": content}] if isinstance(content, str) else content:
            if source := next(filter(None, map(part.get, MEDIA_FIELDS)), None):
                url = source if isinstance(source, str) else source["url"]
                yield True, url if url.startswith("data:") else normpath(url)
            else:
                yield False, str(part["text"])
