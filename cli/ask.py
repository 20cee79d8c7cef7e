"""From a folder to a table."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from ..asking.advice import advise
from ..asking.disk_cache import with_user_cache
from ..asking.folder import find_media, is_small_job, of_kinds
from ..asking.questions import Question, questions_from, read_questions, split_choices
from ..asking.survey import Survey
from ..asking.table import Table
from ..configs.errors import SetupError
from ..configs.settings import load_settings
from ..media.reader import ALLOW_ALL, MediaReader
from ..pipeline.batch import Batch
from ..pipeline.runner import OnProgress, Result


def gather_questions(
    texts: list[str], choices: str | None, max_tokens: int | None, file: Path | None
) -> list[Question]:
    if misplaced := [text for text in texts if text.endswith(".toml") and Path(text).is_file()]:
        raise SetupError(f"{misplaced[0]} is a file: give it as --questions {misplaced[0]}")
    if not texts and (choices is not None or max_tokens):
        raise SetupError("--choices and --max-tokens need a QUESTION on the command line; a file gives its own")
    questions = questions_from(texts, None if choices is None else split_choices(choices), max_tokens)
    questions += read_questions(file) if file else []
    if not questions:
        raise SetupError("there is no question: give one after the folder, or --questions FILE.toml")
    return list(dict.fromkeys(questions))


@dataclasses.dataclass(frozen=True)
class Ask:
    folder: Path
    questions: list[Question]
    output: Path
    limit: int | None
    on_progress: OnProgress

    def here(self, flags: dict[str, Any]) -> Result:
        from ..api.session import Session  # a client of a server has no use for OpenVINO

        settings, files = with_user_cache(load_settings(**flags)), find_media(self.folder)
        table, reader = Table(self.output), MediaReader(ALLOW_ALL, self.folder)
        rows = table.state / "rows.jsonl"
        with contextlib.ExitStack() as stack:
            session = Session.start(settings, stack, lambda kinds: is_small_job([f for f in files if f.kind in kinds]))
            survey = Survey(of_kinds(files, session.pipeline.kinds), self.questions)
            pool = session.client.config.settings
            advise(survey, session.pipeline, reader, pool.disk_cache_bytes if pool.cache_dir else None)
            survey.write_requests(requests := scratch_file(stack))
            result = session.run(stack.enter_context(Batch(requests, rows)), reader, self.limit, self.on_progress)
        return tabulate(survey, rows, table, result)


def scratch_file(stack: contextlib.ExitStack) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory())) / "ask.jsonl"


def tabulate(survey: Survey, rows: Path, table: Table, result: Result) -> Result:
    """Writes the table, and names the first failure by its file, since the user has seen no lines."""
    progress = result.progress
    done = progress.total - progress.left
    table.write(survey.findings(rows, done))
    if progress.failed:
        first = next(answer for _, answer in survey.findings(rows, done) if answer.error)
        progress = dataclasses.replace(progress, first_error=f"{first.file}: {first.error}")
    return Result(progress, result.stats)
