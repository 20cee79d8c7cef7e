"""Every question about every file, as a batch."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..configs.errors import SetupError
from ..configs.settings import Detail
from .asked import Asked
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
                line = Asked(file, question).line(self.detail)
                print(json.dumps({"custom_id": line.custom_id, "url": line.url, "body": line.body}), file=target)

    def findings(self, rows_path: Path, count: int) -> Iterator[Finding]:
        """Of the first `count` lines: a run that stopped there has not checked later rows against their files."""
        with rows_path.open("rb") as rows:
            for (file, question), row in zip(self._pairs(count), map(json.loads, rows), strict=False):
                if row["custom_id"] != (asked := Asked(file, question)).custom_id:
                    raise SetupError(f"another run has changed {rows_path}: run again")
                yield file, asked.answer(row)

    def _pairs(self, limit: int | None) -> Iterator[tuple[MediaFile, Question]]:
        return itertools.islice(itertools.product(self.files, self.questions), limit)
