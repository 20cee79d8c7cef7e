"""What a table's hidden folder says about where its media are, so that the table can be asked about in turn."""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple, Self

from ..configs.files import replacing
from ..storage import buckets
from ..storage.addresses import is_bucket
from ..storage.bucket_output import BucketOutput, store_errors
from ..storage.stores import StorageError

_NOTE = "media.json"


def local_copy(output: Path | str) -> Path:
    """Text is the URL of an object, which is written on this machine first."""
    return output if isinstance(output, Path) else BucketOutput(output).path


def hidden_folder(table: Path | str) -> Path:
    path = local_copy(table)
    return path.with_name(f".{path.name}.ask")


def hidden_url(table: str) -> str:
    """Of that folder's mirror in the table's bucket."""
    prefix, _, name = table.rpartition("/")
    return f"{prefix}/.{name}.ask"


class MediaNote(NamedTuple):
    columns: list[str]
    bases: list[Path | str]  # the folders and prefixes that their cells are relative to

    @classmethod
    def of(cls, table: Path | str) -> Self | None:
        if not (text := _shared_note(table)):
            if not os.path.isfile(path := _note_path(table)):  # noqa: PTH113  (The folder may be closed to this user.)
                return None
            text = path.read_bytes()
        noted, folder = json.loads(text), local_copy(table).parent.resolve()
        columns = [noted["column"], *noted.get("more_columns", ())]
        return cls(columns, [it if is_bucket(it) else (folder / it).resolve() for it in noted["bases"]])

    def save(self, table: Path | str, is_shared: bool = False) -> None:
        """Folders are relative to the table's, so that they can move together."""
        folder = local_copy(table).parent.resolve()
        bases = [base if isinstance(base, str) else os.path.relpath(base.resolve(), folder) for base in self.bases]
        with replacing(_note_path(table)) as draft:
            draft.write_text(json.dumps({"column": self.columns[0], "more_columns": self.columns[1:], "bases": bases}))
        if is_shared:
            with store_errors():
                buckets.upload(_note_path(table), f"{hidden_url(str(table))}/{_NOTE}")


def _shared_note(table: Path | str) -> bytes | None:
    with contextlib.suppress(StorageError):
        if isinstance(table, str) and (found := buckets.fetch(f"{hidden_url(table)}/{_NOTE}")):
            return found[0]
    return None


def _note_path(table: Path | str) -> Path:
    return hidden_folder(table) / _NOTE
