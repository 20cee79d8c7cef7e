"""Follows an archive's symbolic links as a file system would after unpacking, but never out of the archive."""

from collections.abc import Iterator

from .archive_index import ArchiveIndex
from .members import Damaged, Member

_MAX_HOPS = 40  # as on Linux
# A few links to folders can multiply into billions of names, so the work has a bound that grows with the archive.
_BASE_STEPS, _STEPS_PER_ENTRY, _STEP_CHARACTERS = 100_000, 20, 256


class _TooManySteps(Exception):
    pass


def with_links_followed(index: ArchiveIndex) -> ArchiveIndex:
    """A link to a file becomes that file, and a link to a folder becomes its files, under the link's name."""
    if not index.has_links:
        return index
    try:
        return ArchiveIndex(_LinkWalk(index).members())
    except _TooManySteps:
        index.fault = "its symbolic links lead to too many names, so none is followed: pack it without links"
        return index


class _LinkWalk:
    def __init__(self, index: ArchiveIndex) -> None:
        self._index, self._steps_left = index, _BASE_STEPS + _STEPS_PER_ENTRY * index.entries

    def members(self) -> Iterator[Member]:
        for member in self._index.members():
            yield from self._reached(member, member.name, ())
        if self._index.fault:
            raise Damaged(self._index.fault)

    def _reached(self, member: Member, name: str, links: tuple[str, ...]) -> Iterator[Member]:
        """What `member` stands for, where the walk has come to it as `name` through those links to folders."""
        self._step(name)
        if member.target is None:
            yield member._replace(name=name)
            return
        path, links = self._resolve(member.name), (*links, member.name)
        if path is not None and (not path or any(link.startswith(f"{path}/") for link in links)):
            return  # A link to a folder that the walk is already in would never end.
        if path is not None and (file := self._index.find(path)) and file.is_file:
            yield file._replace(name=name)
        elif path is not None and len(links) <= _MAX_HOPS and self._index.has_folder(path):
            for inner in self._index.members_under(path):
                yield from self._reached(inner, name + inner.name[len(path) :], links)
        else:
            yield Member(name, fault=f"it is a symbolic link to {member.target[:200]}, which the archive lacks")

    def _resolve(self, name: str) -> str | None:
        """The path without any link in it, or None if it leaves the archive or runs in a circle."""
        *folders, last = name.split("/")
        parts, hops = [last], 0
        while parts and hops <= _MAX_HOPS:
            part = parts.pop()
            self._step(path := "/".join([*folders, part]))
            if part == "..":
                if not folders:
                    return None
                folders.pop()
            elif part not in ("", "."):
                if (member := self._index.find(path)) and member.target is not None:
                    folders = [""] if member.target.startswith("/") else folders
                    parts += reversed(member.target.split("/"))
                    hops += 1
                else:
                    folders.append(part)
        return None if parts or folders == [""] else "/".join(folders)

    def _step(self, name: str) -> None:
        self._steps_left -= 1 + len(name) // _STEP_CHARACTERS
        if self._steps_left < 0:
            raise _TooManySteps
