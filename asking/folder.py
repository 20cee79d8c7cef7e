"""Finds the pictures, videos and documents under a folder, by their names."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..configs.errors import SetupError
from ..media.addresses import ARCHIVE_ENDINGS
from ..models.layout import Kind
from .references import ending_of, printable

log = logging.getLogger(__name__)

_JPEGS = (".jpg", ".jpeg", ".jfif", ".mpo")
_PICTURES = (*_JPEGS, ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif", ".hif")
_VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".m2ts")
MEDIA_ENDINGS = _PICTURES + _VIDEOS
SOURCE_ENDINGS = (*MEDIA_ENDINGS, ".pdf")
MANIFEST_ENDINGS = (".csv", ".tsv", ".jsonl", ".parquet")
_SYSTEM_FOLDERS = ("@eaDir", "__MACOSX")  # Synology's thumbnails, and what macOS adds to a zip
_MAX_COUNTED_ENDINGS = 1000  # Keys such as `log.1699999999` would each bring their own.


@dataclass(frozen=True)
class MediaFile:
    path: Path  # absolute
    name: str  # as a table shows it

    @classmethod
    def at(cls, path: Path, shown_as: Path) -> "MediaFile":
        return cls(path.absolute(), printable(str(shown_as)))

    def below(self, source: Path) -> "MediaFile":
        """Named from the folder on in which it was found."""
        return self.at(self.path, source / self.path.relative_to(source.absolute()))

    @property
    def kind(self) -> Kind:
        return kind_by_name(self.path.name)

    @property
    def url(self) -> str:
        return self.path.as_uri()


class PassedOver:
    """Counts, by their endings, the files of one source that are not read."""

    def __init__(self) -> None:
        self._counts = Counter[str]()

    def takes(self, name: str, endings: tuple[str, ...] = SOURCE_ENDINGS) -> bool:
        if not (is_taken := ending_of(name) in endings):
            self.add(name)
        return is_taken

    def add(self, name: str) -> None:
        ending = ending_of(name) or "without an ending"
        has_room = len(self._counts) < _MAX_COUNTED_ENDINGS or ending in self._counts
        self._counts[ending if has_room else "with other endings"] += 1

    def report(self) -> None:
        if self._counts:
            counts = ", ".join(f"{count} {ending}" for ending, count in self._counts.most_common(5))
            log.warning("Passing over other files: %s%s", counts, self._advice())

    def nothing_in(self, source: object) -> SetupError:
        endings = " ".join(SOURCE_ENDINGS)
        return SetupError(f"{source} holds no pictures, videos or documents: no name ends in {endings}{self._advice()}")

    def _advice(self) -> str:
        has_any = self._counts.keys() & {*ARCHIVE_ENDINGS, *MANIFEST_ENDINGS}
        return ". An archive or manifest is read only if you name it as a source." if has_any else ""


def kind_by_name(name: str) -> Kind:
    return "video" if name.lower().endswith(_VIDEOS) else "image"


def is_hidden(path: str) -> bool:
    """Or a folder's own entry, as buckets and archives may have. The `./` that tar puts in front hides nothing."""
    parts = (part for part in path.split("/") if part not in (".", ".."))
    return not path or path.endswith("/") or any(part.startswith(".") or part in _SYSTEM_FOLDERS for part in parts)


def find_media(folder: Path) -> list[MediaFile]:
    """In the order of their paths. A single file stands for itself."""
    if folder.is_file():
        return [MediaFile.at(folder, Path(folder.name))]
    if not folder.is_dir():
        raise SetupError(f"there is no folder or file {folder}")
    others = PassedOver()
    paths = (path for path in sorted(_walk(folder)) if others.takes(path.name))
    files = [MediaFile.at(path, path.relative_to(folder)) for path in paths]
    others.report()
    if not files:
        raise others.nothing_in(folder)
    return files


def of_kinds(files: list[MediaFile], kinds: Collection[str]) -> list[MediaFile]:
    """Those that the model takes."""
    taken = [file for file in files if file.kind in kinds]
    check_taken(len(taken), len(files))
    return taken


def check_taken(taken: int, found: int) -> None:
    cause = "this model takes no video; HuggingFaceTB/SmolVLM2-256M-Video-Instruct does"
    if not taken:
        raise SetupError(f"there are only videos, and {cause}")
    if taken < found:
        log.warning("Passing over %d of the files: %s", found - taken, cause)


def _walk(folder: Path) -> Iterator[Path]:
    def warn(error: OSError) -> None:
        log.warning("Passing over %s: %s", error.filename, error.strerror)

    for name, subfolders, files in os.walk(folder, onerror=warn, followlinks=True):
        here = Path(name)
        above = [place.resolve() for place in (here, *here.parents) if place.is_relative_to(folder)]
        # A link to a folder that we are already in would never end.
        subfolders[:] = [
            sub
            for sub in subfolders
            if not is_hidden(sub) and not any(place.is_relative_to((here / sub).resolve()) for place in above)
        ]
        yield from (here / file for file in files if not is_hidden(file))
