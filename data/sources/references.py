"""What a name on the command line or in a manifest refers to, and what its ending says about that file."""

import os
import posixpath
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import quote

from ...models.layout import Kind
from ...storage.addresses import ARCHIVE_ENDINGS, member_url, page_url
from ...storage.archives import in_encoding
from ..rows import printable

_PAGE = re.compile(r"#page=([0-9]{1,9})\Z")
_SEGMENT = re.compile(r"#t=[^#/]*\Z")
_MEMBER = re.compile("|".join(f"(?<={re.escape(ending)})#member=" for ending in ARCHIVE_ENDINGS), re.IGNORECASE)
_JPEGS = (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo")
_PICTURES = (*_JPEGS, ".png", ".apng", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif", ".hif")
_VIDEOS = (".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mts", ".m2ts")
MEDIA_ENDINGS = _PICTURES + _VIDEOS
SOURCE_ENDINGS = (*MEDIA_ENDINGS, ".pdf")
PACKED_ENDINGS = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".7z", ".rar")

_CAMERA_RAWS = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw")
_OTHER_PICTURES = (".jxl", ".jp2", ".j2k", ".psd", ".svg", ".tga", ".exr", ".dcm", ".djvu", ".ppm", ".pgm", ".pbm")
_OTHER_VIDEOS = (".mpg", ".mpeg", ".wmv", ".flv", ".ogv", ".mxf", ".vob")
_UNREAD = {
    _CAMERA_RAWS + _OTHER_PICTURES: "pictures of its format are not read: convert it to JPEG or PNG",
    _OTHER_VIDEOS: "videos of its format are not read: convert it to MP4",
    PACKED_ENDINGS: "it is compressed as a whole, and cannot be read in place: decompress it",
    ARCHIVE_ENDINGS: "an archive within an archive is not opened: unpack the outer one",
}


class Reference(NamedTuple):
    file: str  # a path, or an object's URL
    member: str | None = None
    page: int | None = None
    segment: str = ""  # its fragment, as it was written

    @classmethod
    def parse(cls, text: str, folder: Path | None = None) -> Self:
        """In `folder`, a file that is really so named wins."""
        if "#" not in text:
            return cls(text)

        def is_file(name: str) -> bool:
            return folder is not None and os.path.lexists(folder / name)

        paged, timed = _PAGE.search(text), _SEGMENT.search(text)
        whole = text[: part.start()] if (part := paged or timed) else text
        page, segment = int(paged[1]) if paged else None, timed[0] if timed else ""
        file, *member = _MEMBER.split(whole, maxsplit=1)
        if file == text or is_file(text):
            return cls(text)
        return cls(file, member[0], page, segment) if member and not is_file(whole) else cls(whole, None, page, segment)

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
        return whole + self.segment if self.page is None else page_url(whole, self.page)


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


def kind_by_name(name: str) -> Kind:
    """Only a video has segments, whatever its ending."""
    is_segment = "#t=" in name and _SEGMENT.search(name) and not name.lower().endswith(SOURCE_ENDINGS)
    return "video" if is_segment or name.lower().endswith(_VIDEOS) else "image"


def why_unread(name: str) -> str | None:
    """The cause, for a file that holds media or may, and so must not be passed over like a caption."""
    return next((cause for endings, cause in _UNREAD.items() if name.lower().endswith(endings)), None)
