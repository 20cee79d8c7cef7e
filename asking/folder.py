"""Finds the pictures and videos under a folder, by their names."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..configs.errors import SetupError
from ..models.layout import Kind

log = logging.getLogger(__name__)

_JPEGS = (".jpg", ".jpeg", ".jfif", ".mpo")
_PICTURES = (*_JPEGS, ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif", ".hif")
_VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".m2ts")
MEDIA_ENDINGS = _PICTURES + _VIDEOS
_SYNOLOGY_THUMBNAILS = "@eaDir"


@dataclass(frozen=True)
class MediaFile:
    path: Path  # absolute
    name: str  # as a table shows it

    @classmethod
    def at(cls, path: Path, shown_as: Path) -> "MediaFile":
        return cls(path.absolute(), os.fsencode(shown_as).decode(errors="backslashreplace"))

    @property
    def kind(self) -> Kind:
        return kind_by_name(self.path.name)

    @property
    def url(self) -> str:
        return self.path.as_uri()


def kind_by_name(name: str) -> Kind:
    return "video" if name.lower().endswith(_VIDEOS) else "image"


def find_media(folder: Path) -> list[MediaFile]:
    """In the order of their paths. A single file stands for itself."""
    if folder.is_file():
        return [MediaFile.at(folder, Path(folder.name))]
    if not folder.is_dir():
        raise SetupError(f"there is no folder or file {folder}")
    files, others = [], Counter[str]()
    for path in sorted(_walk(folder)):
        if path.suffix.lower() in MEDIA_ENDINGS:
            files.append(MediaFile.at(path, path.relative_to(folder)))
        else:
            others[path.suffix.lower() or "without an ending"] += 1
    if others:
        log.warning("Passing over other files: %s", ", ".join(f"{n} {suffix}" for suffix, n in others.most_common(5)))
    if not files:
        raise SetupError(f"{folder} holds no pictures or videos: no name ends in {' '.join(MEDIA_ENDINGS)}")
    return files


def of_kinds(files: list[MediaFile], kinds: Collection[str]) -> list[MediaFile]:
    """Those that the model takes."""
    taken = [file for file in files if file.kind in kinds]
    cause = "this model takes no video; HuggingFaceTB/SmolVLM2-256M-Video-Instruct does"
    if not taken:
        raise SetupError(f"there are only videos, and {cause}")
    if len(taken) < len(files):
        log.warning("Passing over %d of the files: %s", len(files) - len(taken), cause)
    return taken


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
            if not sub.startswith(".")
            and sub != _SYNOLOGY_THUMBNAILS
            and not any(place.is_relative_to((here / sub).resolve()) for place in above)
        ]
        yield from (here / file for file in files if not file.startswith("."))
