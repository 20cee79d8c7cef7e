"""What questions are asked about: a file, a page, a member of an archive, or a row of a manifest."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Self

from ..configs.errors import RequestError, SetupError
from ..media.addresses import page_url
from ..media.reader import media_name
from ..models.layout import Kind
from .references import printable

NO_VIDEO = "this model takes no video; HuggingFaceTB/SmolVLM2-256M-Video-Instruct does"


@dataclass(frozen=True)
class Item:
    name: str  # as a table shows it
    key: str  # stands for it in custom ids, and so stays the same wherever its row moves
    url: str  # absolute, unless it names the file that `data` is to be saved as
    kind: Kind = "image"
    cells: Mapping[str, object] = field(default_factory=dict)  # its row
    data: bytes | None = None
    fault: str | None = None  # why nothing can be asked about it
    page: int | None = None  # from 1; None for a file of one page

    @classmethod
    def unread(cls, name: str, cause: str, url: str = "") -> Self:
        """Without a `url`, its requests fail before anything is read."""
        return cls(name, name, url, fault=f"cannot read {name}: {cause}")

    @classmethod
    def failed(cls, name: str, url: str, error: RequestError) -> Self:
        """Of a document or an archive that could not be opened.

        A store that is away ends the run instead: saved answers about pages and members would lose their rows.
        """
        if error.status == HTTPStatus.BAD_GATEWAY:
            raise SetupError(error.message)
        return cls(name, name, url, fault=printable(error.message.replace(media_name(url), name)))

    def for_model(self, kinds: Collection[str]) -> Self:
        """A file of a kind that the model does not take fails, without being read or uploaded."""
        return self if self.kind in kinds else self.unread(self.name, NO_VIDEO)

    @property
    def document(self) -> str:
        """Its name without the page."""
        return self.name if self.page is None else self.name.removesuffix(page_url("", self.page))
