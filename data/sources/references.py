"""What a source on the command line, or a manifest's cell, refers to: a file or an object, or a part of one."""

import os
import posixpath
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import quote

from ...storage.addresses import ARCHIVE_ENDINGS, member_url, page_url
from ...storage.archives import in_encoding
from ..rows import printable

_PAGE = re.compile(r"#page=([0-9]{1,9})\Z")
_MEMBER = re.compile("|".join(f"(?<={re.escape(ending)})#member=" for ending in ARCHIVE_ENDINGS), re.IGNORECASE)


class Reference(NamedTuple):
    file: str  # a path, or an object's URL
    member: str | None = None
    page: int | None = None

    @classmethod
    def parse(cls, text: str, folder: Path | None = None) -> Self:
        """In `folder`, a file that is really so named wins."""
        if "#" not in text:
            return cls(text)

        def is_file(name: str) -> bool:
            return folder is not None and os.path.lexists(folder / name)

        paged = _PAGE.search(text)
        whole, page = (text[: paged.start()], int(paged[1])) if paged else (text, None)
        file, *member = _MEMBER.split(whole, maxsplit=1)
        if file == text or is_file(text):
            return cls(text)
        return cls(file, member[0], page) if member and not is_file(whole) else cls(whole, None, page)

    @property
    def ending(self) -> str:
        return ending_of(self.file if self.member is None else self.member)

    def name(self, file_name: str) -> str:
        """As a table shows it."""
        return printable(self._spelled(file_name, self.member))

    def url(self, file_url: str, encoding: str | None = None) -> str:
        """A member's name stands as it is, unless it has bytes that JSON cannot carry."""
        member = self.member
        if member and printable(member) != member:
            member = quote(os.fsencode(member))
        return self._spelled(file_url, member and in_encoding(member, encoding))

    def _spelled(self, file: str, member: str | None) -> str:
        whole = file if member is None else member_url(file, member)
        return whole if self.page is None else page_url(whole, self.page)


def existing_path(folder: Path, name: str) -> Path:
    """The file that is really so named, or else the one that the name means on Windows or macOS.

    Windows has backslashes between folders, and macOS takes an accent and its letter for the composed character.
    """
    if (name.isascii() and "\\" not in name) or os.path.lexists(folder / name):
        return folder / name
    for part in Path(name.replace("\\", "/")).parts:
        spellings = [folder / part, *(folder / unicodedata.normalize(form, part) for form in ("NFC", "NFD"))]
        folder = next(filter(os.path.lexists, spellings), spellings[0])
    return folder


def ending_of(name: str) -> str:
    return posixpath.splitext(name)[1].lower()
