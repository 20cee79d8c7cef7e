"""The file or object that answered rows end up in, and the registry of its formats."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from blake3 import blake3

from ...configs.errors import SetupError
from ...configs.files import private_folder, replacing
from ...storage.bucket_output import BucketOutput
from ...storage.locks import locked
from ...storage.mirror import Mirror
from ..answers import AnsweredRow
from ..media_note import hidden_folder, hidden_url, local_copy
from .gallery import write_gallery
from .table_layout import TableLayout
from .text_tables import write_csv, write_json_lines

# A writer fills the empty file at the path. It is also told of the output, which still holds the earlier table.
Writer = Callable[[TableLayout, Iterable[AnsweredRow], Path, Path | str], None]


def _write_parquet(layout: TableLayout, rows: Iterable[AnsweredRow], path: Path, _: Path | str) -> None:
    from .parquet import write_parquet  # pyarrow is slow to load

    write_parquet(layout.columns, layout.cells(rows), path)


WRITERS: dict[str, Writer] = {
    ".csv": write_csv,
    ".html": write_gallery,
    ".jsonl": write_json_lines,
    ".parquet": _write_parquet,
}


def writer_for(output: Path | str) -> Writer:
    if (ending := local_copy(output).suffix.lower()) not in WRITERS:
        raise SetupError(f"the output {output} must end in one of {', '.join(WRITERS)}")
    return WRITERS[ending]


class TableFile:
    """It replaces only what it wrote itself, since people add notes to a spreadsheet."""

    def __init__(self, output: Path | str) -> None:
        """Text is the URL of an object. This finds out whether the output can be written."""
        self.output, self._path, self.folder = output, local_copy(output), hidden_folder(output)
        self._write, self._in_bucket = writer_for(output), BucketOutput(output) if isinstance(output, str) else None
        self._digests = self.folder / "tables"  # of each table that was written, one a line
        self.mirror = Mirror(self.folder, hidden_url(output) if isinstance(output, str) else None)
        if self._in_bucket:
            self._in_bucket.check_writable()
        else:
            self._check_replaceable()

    @contextlib.contextmanager
    def opened(self, shares: bool) -> Iterator[None]:
        """Around a job. With `shares`, an object's hidden folder is kept in its bucket too."""
        with self.mirror.running(shares):
            if self._in_bucket:  # Only now is it known which tables other machines have written.
                self._check_replaceable()
            yield

    @property
    def keeps_bytes(self) -> bool:
        """Whether it can hold the media that a manifest has as bytes."""
        return self._write is _write_parquet

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """For a job without a journal, whose lock would keep a second job from the same output."""
        private_folder(self.folder)
        try:
            with locked(self.folder, f"another run is writing to {self.output}"):
                yield
        finally:
            with contextlib.suppress(OSError):  # It stays unless nothing was written.
                self.folder.rmdir()

    def write(self, layout: TableLayout, rows: Iterable[AnsweredRow]) -> None:
        private_folder(self.folder)
        with replacing(self._path, self.folder / "draft") as draft:
            self._write(layout, rows, draft, self.output)
            with self._reassuring():
                self._check_replaceable()
            with self._digests.open("a") as digests:
                print(_digest(draft), file=digests)
        layout.media_note.save(self.output, self.mirror.is_on)
        if self._in_bucket:
            with self._reassuring():
                self.mirror.push()  # Another machine must know the table for ours once it is there.
                self._in_bucket.upload()

    def _reassuring(self) -> contextlib.AbstractContextManager[None]:
        return self._in_bucket.reassuring() if self._in_bucket else contextlib.nullcontext()

    def _check_replaceable(self) -> None:
        with self._in_bucket.downloaded() if self._in_bucket else contextlib.nullcontext(self._path) as there:
            if not (there and there.exists()):
                return
            if not there.is_file():
                raise SetupError(f"the output {self.output} is not a regular file")
            written = self._digests.read_text().split() if self._digests.exists() else []
            if there.stat().st_size and _digest(there) not in written:
                by = "ask on this machine" if self._in_bucket else "ask"
                raise SetupError(
                    f"{self.output} was edited, or not written by {by}: move it away or name another output"
                )


def _digest(path: Path) -> str:
    with path.open("rb") as file:  # In pieces, since a mapped file counts as the process's memory.
        return hashlib.file_digest(file, blake3).hexdigest()  # type: ignore[type-var]
