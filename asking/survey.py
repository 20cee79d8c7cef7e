"""Every question about every file, as a batch."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..cache.keys import canonical
from ..configs.errors import SetupError
from ..configs.settings import Detail
from ..pipeline.bodies import CHAT_URL
from .folder import MediaFile
from .questions import Answer, Question

Finding = tuple[MediaFile, Answer]


@dataclass(frozen=True)
class Survey:
    files: Sequence[MediaFile]
    questions: Sequence[Question]
    detail: Detail | None = None  # None leaves it to the pool

    def write_requests(self, path: Path, limit: int | None = None) -> None:
        with path.open("w") as target:
            for file, question in self._pairs(limit):
                body = question.body(file.url, file.kind, self.detail)
                print(json.dumps({"custom_id": _custom_id(file, question), "url": CHAT_URL, "body": body}), file=target)

    def findings(self, rows_path: Path, count: int) -> Iterator[Finding]:
        """Of the first `count` lines: a run that stopped there has not checked later rows against their files."""
        with rows_path.open("rb") as rows:
            for (file, question), row in zip(self._pairs(count), map(json.loads, rows), strict=False):
                if row["custom_id"] != _custom_id(file, question):
                    raise SetupError(f"another run has changed {rows_path}: run again")
                if row["error"]:
                    message = row["error"]["message"].removeprefix(f"line {row['line']}: ")
                    yield file, Answer.failed(file.name, question, file.url, message)
                else:
                    yield file, Answer.given(file.name, question, row["response"]["body"])

    def _pairs(self, limit: int | None) -> Iterator[tuple[MediaFile, Question]]:
        return itertools.islice(itertools.product(self.files, self.questions), limit)


def _custom_id(file: MediaFile, question: Question) -> str:
    """Users' saved rows hold these, so they must stay as they are."""
    return canonical([file.name, question.text, question.choices, question.max_tokens])
