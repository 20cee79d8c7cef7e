"""One question about one item: the batch line that asks it, and the answer in that line's row."""

from typing import NamedTuple, Protocol

from ..cache.keys import canonical
from ..configs.settings import Detail
from ..models.layout import Kind
from ..pipeline.batch_input import Line
from ..pipeline.bodies import CHAT_URL
from ..pipeline.responses import Json
from .questions import Answer, Question


class Source(Protocol):
    @property
    def name(self) -> str:
        """As an answer shows it."""

    @property
    def url(self) -> str: ...

    @property
    def kind(self) -> Kind: ...


class Asked(NamedTuple):
    source: Source
    question: Question
    key: str | None = None  # stands for the source's name in the custom id

    @property
    def custom_id(self) -> str:
        """Users' saved rows hold these, so they must stay as they are."""
        return canonical([self.source.name if self.key is None else self.key, *self.question.identity])

    def line(self, detail: Detail | None = None) -> Line:
        return Line(self.custom_id, CHAT_URL, self.question.body(self.source.url, self.source.kind, detail))

    def answer(self, row: Json) -> Answer:
        if not row["error"]:
            return Answer.given(self.source.name, self.question, row["response"]["body"], row.get("detail"))
        message = row["error"]["message"].removeprefix(f"line {row['line']}: ")  # the user has seen no lines
        return Answer.failed(self.source.name, self.question, self.source.url, message)
