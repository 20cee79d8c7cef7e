"""What a document's file is called within the output folder."""

import posixpath
from collections.abc import Sequence
from pathlib import PurePosixPath

from ..cache.keys import digest

_MAX_PART_BYTES = 200  # A file system takes 255, which must hold a mark and an ending too.
_NO_NAMES = ("", ".", "..")


class FileNames:
    """A name keeps its own ending, so `a.pdf` and `a.tif` never meet, whichever of them a run has."""

    def __init__(self, sources: Sequence[str], ending: str) -> None:
        """The names of several sources' documents begin with their source. What all those share is left out."""
        self._ending, self._taken = ending, set[str]()
        folders = ["/".join(_parts(source)[:-1]) for source in sources]
        self._shared = _parts(posixpath.commonpath(folders)) if len(set(sources)) > 1 else []

    def take(self, document: str) -> PurePosixPath:
        """Relative, and without `..`. A name that had to be bent, or that is taken, gets a mark of its own."""
        file, _, member = document.partition("#member=")
        parts = _parts(file)
        parts = parts[len(self._shared) :] if parts[: len(self._shared)] == self._shared else parts
        parts += _parts(member)
        name = "/".join(_fit(part) for part in parts)
        if name in self._taken or name != "/".join(parts) or ".." in member.split("/") or member.startswith("/"):
            name += f"~{digest(document)[:8]}"
        self._taken.add(name)
        return PurePosixPath(f"{name}.{self._ending}")


def _parts(name: str) -> list[str]:
    return [part for part in name.replace("://", "/", 1).split("/") if part not in _NO_NAMES]


def _fit(part: str) -> str:
    printable = "".join(character if character.isprintable() else "_" for character in part)
    return printable.encode()[:_MAX_PART_BYTES].decode(errors="ignore")
