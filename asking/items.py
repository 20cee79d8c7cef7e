"""What questions are asked about: a file, or a row of a manifest."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from ..models.layout import Kind
from .folder import MediaFile


@dataclass(frozen=True)
class Item:
    name: str  # as a table shows it
    key: str  # stands for it in custom ids, and so stays the same wherever its row moves
    url: str  # absolute, unless it names the file that `data` is to be saved as
    kind: Kind = "image"
    cells: Mapping[str, object] = field(default_factory=dict)  # its row
    data: bytes | None = None
    fault: str | None = None  # why nothing can be asked about it

    @classmethod
    def of(cls, file: MediaFile) -> Self:
        return cls(file.name, file.name, file.url, file.kind)
