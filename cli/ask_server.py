"""`ask` on a server: a small job as chat requests, and any other as a batch."""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Iterable
from functools import partial
from itertools import chain, compress, islice
from typing import Any

from ..asking.selection import Selection
from ..asking.sources import are_few_pictures
from ..asking.survey import Survey
from ..configs.errors import SetupError
from ..configs.settings import load_settings
from ..media.reader import MediaReader
from ..pipeline.batch import Batch
from ..pipeline.bodies import CHAT_URL
from ..pipeline.responses import Json
from ..pipeline.runner import OnProgress, Progress, Result
from .ask import Ask, Sheet
from .chats import as_chats
from .remote import Remote
from .submit import batch_note, submit
from .unanswered import Request, Unanswered, accepted_fingerprints

_BATCH_ROWS = "server-rows.jsonl"  # as a batch returns them
_BATCH_MODEL = "server-model"  # the fingerprint of the server when the batch began
_SAVED_ROWS = "server-chat-rows.jsonl"  # with fingerprints that this side can check


def ask_server(job: Ask, remote: Remote, flags: dict[str, Any]) -> Result:
    model = served_model(remote, flags)
    with contextlib.ExitStack() as stack:
        sheet = Sheet(job, stack)
        detail = load_settings(detail=flags["detail"]).detail if flags["detail"] else None
        survey = Survey(job.sources.for_model(model["media"]), job.questions, detail)
        if job.agree:
            if "fingerprint" not in model:
                raise SetupError(f"the server at {remote.url} is too old for --agree: upgrade it")
            return sheet.in_rounds(survey, _SAVED_ROWS, partial(_round, remote, model, sheet.reader, job.on_progress))
        if "fingerprint" not in model:  # Nothing could tell whether a saved answer is still this server's.
            return _all_anew(job, sheet, survey, remote)
        sheet.begin(survey)  # All lines, so that rows past the limit stay.
        batch = stack.enter_context(Batch(sheet.requests, sheet.state / _SAVED_ROWS))
        unanswered = Unanswered(survey, batch, job.limit, remote, model, sheet.reader)
        result = answer_on_server(unanswered, survey.sources.is_small_job(model["media"]), sheet.following(batch))
        done = result.progress.total - result.progress.left
        return sheet.tabulate((row for row in batch.rows() if row["line"] <= done), result)


def served_model(remote: Remote, flags: dict[str, Any]) -> Json:
    """As /v1/models gives it."""
    if given := [name for name, value in flags.items() if value is not None and name not in ("model", "detail")]:
        raise SetupError(f"--{given[0].replace('_', '-')} does not go with --server: the server has its own")
    model = remote.call("GET", f"/v1/models/{flags['model']}") if flags["model"] else None
    model = model or remote.call("GET", "/v1/models")["data"][0]
    return dict(model)


def _round(
    remote: Remote, model: Json, reader: MediaReader, show: OnProgress, survey: Survey, batch: Selection, number: int
) -> Result:
    """Each round has a note of its own, so that one which is gone through again leaves a later one's batch alone."""
    unanswered = Unanswered(survey, batch, None, remote, model, reader, batch.chosen)
    return answer_on_server(
        unanswered, are_few_pictures(compress(survey.sources, batch.chosen)), show, f"round-{number}-"
    )


def answer_on_server(unanswered: Unanswered, is_small: bool, show: OnProgress, prefix: str = "") -> Result:
    def on_progress(progress: Progress) -> None:
        show(unanswered.within_whole(progress))

    batch, remote, model, requests = unanswered.batch, unanswered.remote, unanswered.model, iter(unanswered)
    first = list(islice(requests, 1))
    if not first or (is_small and not batch_note(batch.output_path.with_name(prefix + _BATCH_ROWS)).exists()):
        return unanswered.finish(as_chats([*first, *requests], batch, remote, model, on_progress))
    return unanswered.finish(_as_batch(chain(first, requests), batch, remote, model, on_progress, prefix))


def _as_batch(
    requests: Iterable[Request], batch: Batch, remote: Remote, model: Json, on_progress: OnProgress, prefix: str
) -> Result:
    """Gives each request a row in `batch`, once the server has answered them all."""
    rows, begun_on = (batch.output_path.with_name(prefix + name) for name in (_BATCH_ROWS, _BATCH_MODEL))
    with (path := batch.input_path.with_name("new.jsonl")).open("w") as lines, tempfile.TemporaryFile("w+") as marks:
        written = 0
        for request in requests:
            line = {"custom_id": request.custom_id, "url": CHAT_URL, "body": request.body}
            print("\n" * (request.line - written - 1) + json.dumps(line), file=lines)  # Each keeps its number.
            print(request.fingerprint, request.line_fingerprint, file=marks)
            written = request.line
        lines.flush()
        if not batch_note(rows).exists():
            begun_on.write_text(model["fingerprint"])
        result = submit(path, rows, remote, on_progress)
        # A batch outlives a restart, perhaps with another model. Its answers are then used once, and never kept.
        ended_on = remote.call("GET", "/v1/models")["data"][0]["fingerprint"]
        began_alike = begun_on.exists() and begun_on.read_text() in accepted_fingerprints(model)
        is_of_one_model = began_alike and model["fingerprint"] == ended_on
        marks.seek(0)
        with rows.open("rb") as answers:
            for row, mark in zip(map(json.loads, answers), marks, strict=True):
                fingerprints = mark.split() if is_of_one_model and not row["error"] else [None, None]
                batch.write(row | dict(zip(("fingerprint", "line_fingerprint"), fingerprints, strict=True)))
    rows.unlink()
    begun_on.unlink(missing_ok=True)
    return result


def _all_anew(job: Ask, sheet: Sheet, survey: Survey, remote: Remote) -> Result:
    sheet.begin(survey, job.limit)
    result = submit(sheet.requests, path := sheet.state / _BATCH_ROWS, remote, job.on_progress)
    with path.open("rb") as rows:
        path.unlink()
        progress = dataclasses.replace(result.progress, total=survey.total)
        return sheet.tabulate(map(json.loads, rows), Result(progress, result.stats))
