"""What a table's hidden folder says about where its media are, so that the table can be asked about in turn."""

import json
import os
from pathlib import Path
from typing import NamedTuple, Self

from ..configs.files import replacing
from ..storage.addresses import is_bucket
from ..storage.bucket_output import BucketOutput


def local_copy(output: Path | str) -> Path:
    """Text is the URL of an object, which is written on this machine first."""
    return output if isinstance(output, Path) else BucketOutput(output).path


def hidden_folder(table: Path | str) -> Path:
    path = local_copy(table)
    return path.with_name(f".{path.name}.ask")


class MediaNote(NamedTuple):
    columns: list[str]
    bases: list[Path | str]  # the folders and prefixes that their cells are relative to

    @classmethod
    def of(cls, table: Path | str) -> Self | None:
        if not os.path.isfile(path := _note_path(table)):  # noqa: PTH113  (The folder may be closed to this user.)
            return None
        noted, folder = json.loads(path.read_text()), local_copy(table).parent.resolve()
        columns = [noted["column"], *noted.get("more_columns", ())]
        return cls(columns, [it if is_bucket(it) else (folder / it).resolve() for it in noted["bases"]])

    def save(self, table: Path | str) -> None:
        """Folders are relative to the table's, so that they can move together."""
        folder = local_copy(table).parent.resolve()
        bases = [base if isinstance(base, str) else os.path.relpath(base.resolve(), folder) for base in self.bases]
        with replacing(_note_path(table)) as draft:
            draft.write_text(json.dumps({"column": self.columns[0], "more_columns": self.columns[1:], "bases": bases}))


def _note_path(table: Path | str) -> Path:
    return hidden_folder(table) / "media.json"
