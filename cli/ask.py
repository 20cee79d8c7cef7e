"""From sources to a table."""

import contextlib
import dataclasses
import io
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from ..asking.advice import advise
from ..asking.disk_cache import with_user_cache
from ..asking.printer import Printer
from ..asking.questions import Question, questions_from, read_questions, split_choices
from ..asking.records import Records
from ..asking.sources import Sources
from ..asking.survey import Finding, Survey
from ..asking.table import Table, state_folder
from ..configs.errors import SetupError
from ..configs.settings import load_settings
from ..media.reader import ALLOW_ALL, MediaReader
from ..pipeline.batch import Batch
from ..pipeline.responses import Json
from ..pipeline.runner import OnProgress, Progress, Result
from .ask_rounds import AnswerRound, Rounds

if TYPE_CHECKING:
    from ..api.dry_run import Estimate

_ROWS = "rows.jsonl"


def gather_questions(
    texts: list[str], choices: str | None, max_tokens: int | None, file: Path | None, system: str | None = None
) -> list[Question]:
    if misplaced := [text for text in texts if text.endswith(".toml") and Path(text).is_file()]:
        raise SetupError(f"{misplaced[0]} is a file: give it as --questions {misplaced[0]}")
    if not texts and (choices is not None or max_tokens):
        raise SetupError("--choices and --max-tokens need a QUESTION on the command line; a file gives its own")
    questions = questions_from(texts, None if choices is None else split_choices(choices), max_tokens)
    questions += read_questions(file) if file else []
    if not questions:
        raise SetupError("there is no question: give one after the sources, or --questions FILE.toml")
    if system is not None:
        questions = [question.model_copy(update={"system": system.strip() or None}) for question in questions]
    return list(dict.fromkeys(questions))


@dataclasses.dataclass(frozen=True)
class Ask:
    sources: Sources
    questions: list[Question]
    output: Path | str | TextIO  # Text is the URL of an object.
    limit: int | None
    on_progress: OnProgress
    wide: bool = False
    scores: bool = False
    as_json: bool = False  # on a stream
    agree: float | None = None

    def here(self, flags: dict[str, Any]) -> Result:
        from ..api.session import Session  # a client of a server has no use for OpenVINO

        settings = with_user_cache(load_settings(**flags))
        with contextlib.ExitStack() as stack:
            sheet = Sheet(self, stack)
            session = Session.start(settings, stack, self.sources.is_small_job)
            survey = Survey(self.sources.for_model(session.pipeline.kinds), self.questions)
            if self.agree:
                return sheet.in_rounds(
                    survey, _ROWS, lambda _, batch, __: session.run(batch, sheet.reader, None, self.on_progress)
                )
            sheet.begin(survey)
            pool = session.client.config.settings
            advise(survey, session.pipeline, sheet.reader, pool.disk_cache_bytes if pool.cache_dir else None)
            batch = stack.enter_context(Batch(sheet.requests, sheet.state / _ROWS))
            result = session.run(batch, sheet.reader, self.limit, sheet.following(batch))
            return sheet.tabulate(batch.first_rows(result.progress.total - result.progress.left), result)

    def estimate(self, flags: dict[str, Any], limit: int | None = None, sample: bool = False) -> "Estimate":
        from ..api.dry_run import DryRun

        dry_run = DryRun(with_user_cache(load_settings(**flags)))
        rows = state_folder(self.output) / _ROWS if isinstance(self.output, Path | str) else None
        with contextlib.ExitStack() as stack:
            sheet = Sheet(dataclasses.replace(self, output=io.StringIO()), stack)  # A table would make its folder.
            sheet.begin(
                Survey(self.sources.for_model(dry_run.pipeline.kinds), self.questions, "high" if self.agree else None)
            )
            return dry_run.estimate(sheet.requests, rows, sheet.reader, limit, sample)


class Sheet:
    """One run's files: its requests, its saved answers and its output. Making it finds most of a user's mistakes."""

    def __init__(self, job: Ask, stack: contextlib.ExitStack) -> None:
        for manifest in job.sources.manifests:
            is_same_file = (
                isinstance(job.output, Path)
                and job.output.exists()
                and any(map(job.output.samefile, manifest.parts.values()))
            )
            if is_same_file or job.output in manifest.parts:
                raise SetupError(f"the output {job.output} is a source too: name another output")
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._job, self.requests, self.reader = job, scratch / "ask.jsonl", MediaReader(ALLOW_ALL, scratch)
        self._survey = Survey(job.sources, job.questions)
        is_parquet = isinstance(job.output, Path | str) and str(job.output).lower().endswith(".parquet")
        records = Records(job.sources, job.questions, job.wide, job.scores, is_parquet, details=bool(job.agree))
        self._output: Table | Printer
        if isinstance(job.output, Path | str):
            self._output = Table(job.output, records)
            self.state = self._output.state
        else:
            self._output, self.state = Printer(records, job.output, job.as_json or job.wide), scratch

    def begin(self, survey: Survey, limit: int | None = None) -> Survey:
        """Writes the requests, once it is known which files the model takes."""
        self._survey = survey
        survey.write_requests(self.requests, limit)
        return survey

    def in_rounds(self, survey: Survey, rows_name: str, answer: AnswerRound) -> Result:
        """The whole of a run with `--agree`."""
        assert self._job.agree
        self._survey, rounds = survey, Rounds(survey, self.requests.parent, self.state / rows_name, answer)
        result = rounds.run(self._job.agree, self._job.limit)
        return self.tabulate(rounds.rows(), result)

    def following(self, batch: Batch) -> OnProgress:
        items = iter(self._survey.sources)

        def on_progress(progress: Progress) -> None:
            if isinstance(printer := self._output, Printer):
                each = len(self._survey.questions)
                while rows := batch.written_rows(printer.printed * each + 1, each):
                    printer.print(self._survey.finding(next(items, None), rows))
            self._job.on_progress(progress)

        return on_progress

    def tabulate(self, rows: Iterable[Json], result: Result) -> Result:
        """Writes the output. Names the first failed and the first cut answer by file: the user has seen no lines."""
        noted: dict[str, Any] = {"cut": 0}

        def noting(findings: Iterable[Finding]) -> Iterator[Finding]:
            for finding in findings:
                for answer in finding.answers.values():
                    if answer.error:
                        noted.setdefault("first_error", f"{answer.file}: {answer.error}")
                    if answer.cut:
                        noted.setdefault("first_cut", f"{answer.file}: {answer.question}")
                        noted["cut"] += 1
                yield finding

        self._output.write(noting(self._survey.findings(rows)))
        return Result(dataclasses.replace(result.progress, **noted), result.stats)
