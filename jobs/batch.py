"""`run`, `submit` and a server's batch: a batch file in, and its journal as the output."""

import contextlib
import os
from collections import deque
from pathlib import Path

from ..configs.errors import SetupError
from ..pipeline.batch_file import BatchFile
from ..pipeline.progress import Meter, OnProgress, Result
from ..pipeline.run import run
from ..storage.bucket_output import path_or_url
from ..storage.reader import MediaReader
from .backends import OpenBackend
from .journals import output_journal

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
    with opened_batch(input, output, reader) as batch, output_journal(path_or_url(output)) as journal:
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
