"""Where a job's journal lies: it is a batch's output, or in a hidden folder beside a table or among documents."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..configs.files import private_folder
from ..data.questions import Question
from ..data.row_requests import request_id
from ..data.rows import Row
from ..pipeline.journal import Journal, removed_file
from ..pipeline.responses import Json
from ..storage.bucket_output import BucketOutput

_OWN_FILE = "rows.jsonl"


@contextlib.contextmanager
def saved_replies(output: Path | str) -> Iterator[list[tuple[Path, str]]]:
    """The files that an output's journal would read, for one that only looks."""
    path = output if isinstance(output, Path) else BucketOutput(output).path
    with _stored(output) as stored:
        yield [*stored, *((it, str(it)) for it in (removed_file(path.resolve()), path) if it.exists())]


@contextlib.contextmanager
def output_journal(output: Path | str) -> Iterator[Journal]:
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


@contextlib.contextmanager
def hidden_journal(folder: Path | None, is_mirrored: bool = False) -> Iterator[Journal]:
    """Without a folder, nothing outlasts the block. A job that saves nothing leaves no folder."""
    if not folder:
        with Journal(None) as journal:
            yield journal
        return
    missing, own = [it for it in (folder, *folder.parents) if not it.exists()], folder / _OWN_FILE
    private_folder(folder)  # It holds every answer, whatever the mode of the output.
    with Journal(own, [it for it in reply_files(folder) if not it[0].name.startswith(_OWN_FILE)]) as journal:
        try:
            yield journal
            if not is_mirrored:  # A mirror counts on its files only ever growing.
                journal.finish()
        finally:
            if missing and not own.stat().st_size:
                own.unlink()
                for made in missing:
                    with contextlib.suppress(OSError):  # It holds something else by now.
                        made.rmdir()


def reply_files(folder: Path) -> list[tuple[Path, str]]:
    """Earlier releases kept one for each detail and each backend, and one beside each for what they had retired."""
    paths = [*sorted(folder.glob("*rows*.jsonl.removed")), *sorted(folder.glob("*rows*.jsonl"))]
    return [(path, str(path)) for path in paths]


def saved_reply(journal: Journal, questions: Sequence[Question], row: Row) -> Json | None:
    return next((reply for it in questions for reply in journal.answers_to(request_id(row.id, it))), None)
