"""Every question about every item, as a batch."""

import contextlib
import itertools
import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..cache.keys import digest
from ..configs.errors import SetupError
from ..configs.settings import Detail
from ..pipeline.responses import Json
from .asked import Asked
from .items import Item
from .placeholders import Template
from .questions import Answer, Question
from .sources import Sources

_COUNT_USE = "INSERT INTO uses VALUES (?, 0) ON CONFLICT DO UPDATE SET repeats = repeats + 1 RETURNING repeats"


class Finding(NamedTuple):
    item: Item
    answers: dict[int, Answer]  # by the question's place; a limit may have left some out


class Survey:
    """Its lines go item by item, and within an item question by question."""

    def __init__(self, sources: Sources, questions: Sequence[Question], detail: Detail | None = None) -> None:
        """Without a `detail`, the pool's applies."""
        self.sources, self.questions, self.detail = sources, questions, detail
        self.total = len(sources) * len(questions)
        tables = {manifest.name: manifest.columns for manifest in sources.manifests}
        self._templates = [Template(question, tables) for question in questions]
        if sources.files and (filled := [column for template in self._templates for column in template.columns]):
            file = next(iter(sources.files)).name
            raise SetupError(f"a question has {{{filled[0]}}}, but {file} is in no manifest: ask about it apart")

    def about(self, item: Item) -> list[Asked]:
        return [Asked(item, template.about(item.cells), item.key) for template in self._templates]

    def items_within(self, limit: int | None) -> int | None:
        """How many items hold the first `limit` answers."""
        return limit and -(-limit // len(self.questions))

    def write_requests(self, path: Path, limit: int | None = None) -> None:
        """Media that a manifest holds as bytes are saved beside `path`, once for all their lines."""
        lines = (asked.line(self.detail) for item in self._saving_data(path.parent) for asked in self.about(item))
        with path.open("w") as target, contextlib.closing(sqlite3.connect("")) as index:  # an unnamed temporary file
            index.execute("CREATE TABLE uses (id TEXT PRIMARY KEY, repeats INTEGER) WITHOUT ROWID")
            for line in itertools.islice(lines, limit):
                # Rows that ask the same of the same picture are told apart by a count, which other rows do not move.
                [(repeats,)] = index.execute(_COUNT_USE, (digest(line.custom_id or "")[:32],))
                custom_id = f"{line.custom_id}{repeats or ''}"
                print(json.dumps({"custom_id": custom_id, "url": line.url, "body": line.body}), file=target)

    def findings(self, rows: Iterable[Json]) -> Iterator[Finding]:
        """From rows in the order of their lines."""
        items = enumerate(self.sources)
        for wanted, group in itertools.groupby(rows, lambda row: (row["line"] - 1) // len(self.questions)):
            yield self.finding(next((item for place, item in items if place == wanted), None), group)

    def finding(self, item: Item | None, rows: Iterable[Json]) -> Finding:
        asked, answers = self.about(item) if item else [], {}
        for row in rows:
            place = (row["line"] - 1) % len(self.questions)
            if not (item and row["custom_id"].startswith(asked[place].custom_id)):
                raise SetupError("a manifest, or the saved answers, changed during the run: run again")
            answers[place] = asked[place].answer(row)
            if item.fault and not _is_about_a_whole_file(row):
                answers[place] = Answer(item.name, answers[place].question, error=item.fault)
        assert item
        return Finding(item, answers)

    def _saving_data(self, folder: Path) -> Iterator[Item]:
        for item in self.sources:
            if item.data:
                (folder / item.url).parent.mkdir(exist_ok=True)
                (folder / item.url).write_bytes(item.data)
            yield item


def _is_about_a_whole_file(row: Json) -> bool:
    """A file whose pages could not be counted may have an answer all the same: a saved one, or from a later read."""
    return not row["error"] and all(it.get("pages", 1) == 1 for it in row["response"]["body"]["prefill_pool"]["items"])
