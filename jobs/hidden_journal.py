"""The journal in the hidden folder beside a table, or within a folder of documents."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..configs.files import private_folder
from ..data.questions import Question
from ..data.row_requests import request_id
from ..data.rows import Row
from ..pipeline.journal import Journal
from ..pipeline.responses import Json

_OWN_FILE = "rows.jsonl"


@contextlib.contextmanager
def hidden_journal(folder: Path | None) -> Iterator[Journal]:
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
