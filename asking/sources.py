"""The folders, files and manifests on a command line, as one run of items."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Self

from ..configs.errors import SetupError
from .cells import ANYTHING, Columns
from .folder import MEDIA_ENDINGS, MediaFile, find_media, of_kinds
from .items import Item
from .manifest import MANIFEST_ENDINGS, Manifest

_SMALL_JOB_PICTURES = 50


def split_arguments(first: Path, others: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Leading arguments that exist are sources, and the rest are questions."""
    count = next((place for place, text in enumerate(others) if not _is_source(text)), len(others))
    for text in others[count:]:
        if text.lower().endswith(MEDIA_ENDINGS + MANIFEST_ENDINGS):
            if _is_source(text):
                raise SetupError(f"{text} is a file: give all sources before the first question")
            if len(text.split()) == 1:
                raise SetupError(f"there is no folder or file {text}")
    return [first, *map(Path, others[:count])], list(others[count:])


def are_few_pictures(items: Iterable[Item]) -> bool:
    """Starting Ray, or a job on it, would take longer than it saves."""
    kinds = [item.kind for item in islice(items, _SMALL_JOB_PICTURES + 1)]
    return len(kinds) <= _SMALL_JOB_PICTURES and "video" not in kinds


def _is_source(text: str) -> bool:
    return os.path.lexists(text) and not text.endswith(".toml")


@dataclass(frozen=True)
class Sources:
    """Files come first, and then each manifest's rows."""

    files: Sequence[MediaFile] = ()
    manifests: Sequence[Manifest] = ()

    @classmethod
    def find(cls, paths: Sequence[Path], media_column: str | None = None) -> Self:
        """Where there are several, a file's name begins with its source, which tells equal names apart."""
        files: dict[str, MediaFile] = {}
        manifests = []
        for path in (distinct := dict.fromkeys(paths)):
            if path.suffix.lower() in MANIFEST_ENDINGS and path.is_file():
                manifests.append(Manifest(path, media_column))
            elif path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers") and path.is_file():
                raise SetupError(f'{path} is a workbook: save its sheet as "CSV UTF-8"')
            else:
                found = find_media(path)
                if len(distinct) > 1:
                    found = [MediaFile.at(file.path, path / file.path.relative_to(path.absolute())) for file in found]
                files |= {file.name: file for file in found}
        if media_column is not None and not manifests:
            raise SetupError(f"--media-column needs a manifest: a file that ends in {', '.join(MANIFEST_ENDINGS)}")
        return cls(list(files.values()), manifests)

    def __iter__(self) -> Iterator[Item]:
        yield from map(Item.of, self.files)
        for manifest in self.manifests:
            yield from manifest

    def __len__(self) -> int:
        return len(self.files) + sum(manifest.count for manifest in self.manifests)

    @cached_property
    def columns(self) -> Columns:
        """Of all the manifests."""
        columns: Columns = {}
        for manifest in self.manifests:
            columns |= {name: it if columns.get(name, it) == it else ANYTHING for name, it in manifest.columns.items()}
        return columns

    def of_kinds(self, kinds: Collection[str]) -> Self:
        """Without the files that the model does not take. A manifest's row stays, and says why it failed."""
        return type(self)(of_kinds(list(self.files), kinds) if self.files else (), self.manifests)

    def is_small_job(self, kinds: Collection[str]) -> bool:
        taken = Sources([file for file in self.files if file.kind in kinds], self.manifests)
        return len(taken) <= _SMALL_JOB_PICTURES and are_few_pictures(item for item in taken if item.kind in kinds)
