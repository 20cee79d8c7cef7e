"""`ask` on a server: a small job as chat requests, and any other as a batch."""

import contextlib
import dataclasses
from typing import Any

from ..asking.folder import find_media, is_small_job, of_kinds
from ..asking.survey import Survey
from ..asking.table import Table
from ..configs.errors import SetupError
from ..configs.settings import load_settings
from ..media.reader import ALLOW_ALL, MediaReader
from ..pipeline.batch import Batch
from ..pipeline.runner import Result
from .ask import Ask, scratch_file, tabulate
from .chats import Chats
from .remote import Remote
from .submit import batch_note, submit

_BATCH_ROWS = "server-rows.jsonl"  # A batch answers every line anew, so these are not kept.
_CHAT_ROWS = "server-chat-rows.jsonl"


def ask_server(job: Ask, remote: Remote, flags: dict[str, Any]) -> Result:
    if given := [name for name, value in flags.items() if value is not None and name not in ("model", "detail")]:
        raise SetupError(f"--{given[0].replace('_', '-')} does not go with --server: the server has its own")
    files, table = find_media(job.folder), Table(job.output)
    model = remote.call("GET", f"/v1/models/{flags['model']}") if flags["model"] else None
    model = model or remote.call("GET", "/v1/models")["data"][0]
    detail = load_settings(detail=flags["detail"]).detail if flags["detail"] else None
    survey = Survey(of_kinds(files, model["media"]), job.questions, detail)
    # Without a fingerprint, nothing could tell whether a saved answer is still this server's.
    if is_small_job(survey.files) and "fingerprint" in model and not batch_note(table.state / _BATCH_ROWS).exists():
        return _as_chats(job, survey, table, Chats(remote, model, MediaReader(ALLOW_ALL, job.folder)))
    return _as_batch(job, survey, table, remote)


def _as_chats(job: Ask, survey: Survey, table: Table, chats: Chats) -> Result:
    rows = table.state / _CHAT_ROWS
    with contextlib.ExitStack() as stack:
        survey.write_requests(requests := scratch_file(stack))  # All of them, so that rows past the limit stay.
        result = chats.run(survey, stack.enter_context(Batch(requests, rows)), job.limit, job.on_progress)
    return tabulate(survey, rows, table, result)


def _as_batch(job: Ask, survey: Survey, table: Table, remote: Remote) -> Result:
    rows = table.state / _BATCH_ROWS
    with contextlib.ExitStack() as stack:
        survey.write_requests(requests := scratch_file(stack), job.limit)
        result = submit(requests, rows, remote, job.on_progress)
        stack.callback(rows.unlink)
        progress = dataclasses.replace(result.progress, total=len(survey.files) * len(survey.questions))
        return tabulate(survey, rows, table, Result(progress, result.stats))
