"""`run`, `submit` and a server's batch: a batch file in, and its journal as the output."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ..configs.errors import SetupError
from ..pipeline.batch_file import BatchFile
from ..pipeline.journal import Journal, removed_file
from ..pipeline.progress import Meter, OnProgress, Result
from ..pipeline.run import run
from ..storage.bucket_output import BucketOutput, path_or_url
from ..storage.reader import MediaReader
from .backends import OpenBackend

Name = str | os.PathLike[str]  # a path, or the URL of an object


def answer_batch(
    input: Name,
    output: Name,
    open_backend: OpenBackend,
    limit: int | None = None,
    on_progress: OnProgress | None = None,
    reader: MediaReader | None = None,
) -> Result:
    """Without a `reader`, the lines may name any media, and relative names are from the batch file."""
    check_limit(limit)
    with opened_batch(input, output, reader) as batch, _output_journal(path_or_url(output)) as journal:
        meter = Meter(backend := open_backend(), on_progress)
        deque(run(batch, backend, journal, meter=meter, limit=limit), maxlen=0)
        return meter.result()


def check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise SetupError(f"limit is {limit}, but must be at least 1")


def opened_batch(input: Name, output: Name, reader: MediaReader | None = None) -> contextlib.closing[BatchFile]:
    source, target = path_or_url(input), path_or_url(output)
    are_files = isinstance(source, Path) and isinstance(target, Path) and source.exists() and target.exists()
    if source == target or (are_files and Path(source).samefile(target)):
        raise SetupError(f"the output {target} is the input: name another file")
    return contextlib.closing(BatchFile(source, reader))


@contextlib.contextmanager
def saved_replies(output: Path | str) -> Iterator[list[tuple[Path, str]]]:
    """The files that an output's journal would read, for one that only looks."""
    path = output if isinstance(output, Path) else BucketOutput(output).path
    with _stored(output) as stored:
        yield [*stored, *((it, str(it)) for it in (removed_file(path.resolve()), path) if it.exists())]


@contextlib.contextmanager
def _output_journal(output: Path | str) -> Iterator[Journal]:
    """If the block ends well, the output is put in order, and an object's is uploaded."""
    in_bucket = BucketOutput(output) if isinstance(output, str) else None
    if in_bucket:
        in_bucket.check_writable()
        in_bucket.path.touch(0o600)
        in_bucket.path.chmod(0o600)
    path = in_bucket.path if in_bucket else Path(output)
    with _stored(output) as stored, Journal(path, stored, is_output=True) as journal:
        yield journal
        journal.finish()
        if in_bucket:
            with in_bucket.reassuring(), _stored(output) as now, Journal(None, now):  # It refuses what is not ours.
                in_bucket.upload()


@contextlib.contextmanager
def _stored(output: Path | str) -> Iterator[list[tuple[Path, str]]]:
    """What a bucket holds under the output's name. Another machine may have given those answers."""
    with BucketOutput(output).downloaded() if isinstance(output, str) else contextlib.nullcontext() as copy:
        yield [(copy, str(output))] if copy else []
