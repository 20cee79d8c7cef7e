"""An order is `ask`, `convert` or `embed` as JSON, for a server to run from bucket to bucket."""

import contextlib
import time
from abc import abstractmethod
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ModelWrapValidatorHandler, ValidationError, field_validator, model_validator

from ..configs.errors import SetupError, describe
from ..configs.settings import Detail, Settings
from ..data.doctags.formats import check_format
from ..data.media_note import local_copy
from ..data.questions import Question
from ..data.sinks.documents import DocumentFolder
from ..data.sinks.table_file import TableFile, writer_for
from ..data.sources.find import SourceOptions
from ..data.sources.finder import check_sources
from ..pipeline.backends.remote import Remote
from ..pipeline.progress import OnProgress, Progress, Result
from ..pipeline.responses import Json
from ..storage.addresses import is_bucket, is_under, split_bucket
from ..storage.bucket_output import path_or_url
from ..storage.mirror import is_mirrored
from ..storage.reader import MediaPolicy, is_local, media_name
from .agreement.guarantee import Guarantee
from .ask import Ask
from .backends import OpenBackend
from .convert import Conversion, convert
from .embed import VectorJob

JOBS_URL = "/v1/jobs"
_POLL_S = 1.0


class _Order(BaseModel, extra="forbid", frozen=True):
    """It holds no credential: the server and its nodes use their own."""

    sources: list[str] = Field(min_length=1)
    output: str
    options: SourceOptions = SourceOptions()
    model: str | None = None  # that the server must have

    @classmethod
    def checked(cls, **fields: Any) -> Self:
        try:
            return cls(**fields)
        except ValidationError as error:
            raise SetupError(describe(error)) from None

    @model_validator(mode="wrap")
    @classmethod
    def _blame_the_order(cls, fields: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            (order := validate(fields))._check()
        except SetupError as error:  # A server would take it for a fault of its own.
            raise ValueError(str(error)) from None
        return order

    def _check(self) -> None:
        for url in [*self.sources, self.output]:
            if not is_bucket(url):
                raise ValueError(f"{media_name(url)} is in no bucket, and a server's job goes from bucket to bucket")
            path_or_url(url)  # It refuses a password.
        split_bucket(self.output)
        if not isinstance(self.options.pages, str | None):
            raise ValueError('pages must be a text, such as "1-3,7"')
        local_copy(self.state_url)  # It refuses a bucket or a prefix in place of an object.

    @abstractmethod
    def run(self, open_backend: OpenBackend, on_progress: OnProgress) -> Result: ...

    def check_allowed(self, settings: Settings) -> None:
        check_sources(self.sources, MediaPolicy.of(settings))
        if not any(is_under(self.state_url.rpartition("/")[0], prefix) for prefix in settings.output_prefixes):
            raise SetupError(
                f"cannot write {self.output[:300]}: the server's setting output_prefixes does not allow it"
            )

    def hand_over(self, remote: Remote) -> str:
        """Returns the id of the server's batch, which is an earlier one if that has this very order and still runs."""
        if self.local_folder.exists() and not is_mirrored(self.local_folder):
            with self._sink().opened(shares=True):  # The server is to find the answers that this machine has.
                pass
        return str(remote.call("POST", JOBS_URL, json=self.model_dump(mode="json", by_alias=True))["id"])

    def follow(self, remote: Remote, batch_id: str, on_progress: OnProgress) -> Result:
        while (batch := remote.call("GET", f"/v1/batches/{batch_id}"))["status"] not in ("completed", "failed"):
            if batch["status"] == "cancelled":
                raise SetupError("the job was cancelled on the server. The same command goes on with it.")
            if "progress" in batch:
                on_progress(Progress(**batch["progress"]))
            time.sleep(_POLL_S)
        if batch["errors"]:
            raise SetupError(f"the job failed on the server: {batch['errors']['data'][0]['message']}")
        return self._result(Progress(**batch["progress"]), batch)

    @property
    def local_folder(self) -> Path:
        """It holds all that this machine keeps about the output."""
        return local_copy(self.state_url).parent

    @property
    def state_url(self) -> str:
        """Of an object beside the job's hidden folder, or of that folder itself."""
        return self.output

    def _sink(self) -> TableFile | DocumentFolder:
        return TableFile(self.output)

    def _result(self, progress: Progress, batch: Json) -> Result:
        return Result(progress, batch["stats"])


class AskOrder(_Order, frozen=True):
    command: Literal["ask"] = "ask"
    questions: list[Question] = Field(min_length=1)
    detail: Detail | None = None
    wide: bool = False
    scores: bool = False
    agree: float | None = None
    recall: dict[str, float] = {}
    truth: str | None = None
    limit: int | None = Field(None, ge=1)

    @field_validator("questions", mode="before")
    @classmethod
    def _refuse_files(cls, questions: Any) -> Any:
        """Before a question looks for its examples on the server's disk."""
        with contextlib.suppress(TypeError, AttributeError):  # Validation will say what is wrong with it.
            for question in questions:
                given = question.model_dump() if isinstance(question, Question) else question
                for example in [*given.get("example", ()), *given.get("examples", ())]:
                    media = example.get("media")
                    if any(is_local(str(it)) for it in (media if isinstance(media, list | tuple) else [media])):
                        raise ValueError("an example's media must be in a bucket or on the web, for a server's job")
        return questions

    def _check(self) -> None:
        super()._check()
        writer_for(self.output)
        self._job()

    def run(self, open_backend: OpenBackend, on_progress: OnProgress) -> Result:
        backend = open_backend()
        backend.detail = self.detail or backend.detail
        return self._job().run(open_backend, self.limit, on_progress)

    def _job(self) -> Ask:
        guarantee = Guarantee.of(self.agree, self.recall, self.questions)
        return Ask(
            self.sources, self.questions, self.output, self.options, self.wide, self.scores, guarantee, self.truth
        )


class ConvertOrder(_Order, frozen=True):
    command: Literal["convert"] = "convert"
    to: str = "md"
    max_tokens: int | None = Field(None, ge=1)
    detail: Detail = "high"

    def _check(self) -> None:
        super()._check()
        check_format(self.to)

    def run(self, open_backend: OpenBackend, on_progress: OnProgress) -> Result:
        form = self.to, self.max_tokens, self.detail
        return convert(self.sources, self.output, open_backend, self.options, *form, on_progress)

    @property
    def state_url(self) -> str:
        return DocumentFolder.state_url(self.output)

    def _sink(self) -> DocumentFolder:
        return DocumentFolder(self.output)

    def _result(self, progress: Progress, batch: Json) -> Result:
        return Conversion(progress, batch["stats"], **batch["result"])


class EmbedOrder(_Order, frozen=True):
    command: Literal["embed"] = "embed"

    def run(self, open_backend: OpenBackend, on_progress: OnProgress) -> Result:
        return VectorJob(self.sources, open_backend, self.output, self.options, on_progress).embed()


Order = Annotated[AskOrder | ConvertOrder | EmbedOrder, Field(discriminator="command")]


def result_fields(result: Result) -> Json:
    """What a finished job's batch says beyond its progress, from which `follow` makes the result again."""
    own = {name: value for name, value in asdict(result).items() if name not in ("progress", "stats")}
    return {"stats": result.stats, "result": own}
