"""`ask --agree`: rounds of a batch for each detail, here or on a server.

Nothing is stored but answers. A run that resumes meets the same ones, and so takes the same rounds.
"""

import contextlib
import json
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import get_args

import numpy as np

from ..asking.agreement import reach_agreement
from ..asking.risk import Integers
from ..asking.selection import Selection
from ..asking.survey import Survey
from ..configs.settings import Detail
from ..engine.tasks import MissKind
from ..pipeline.responses import Json
from ..pipeline.runner import Progress, Result
from ..workers.advice import advice_of_rounds

AnswerRound = Callable[[Survey, Selection, int], Result]  # also takes the round's number


class Rounds:
    def __init__(self, survey: Survey, scratch: Path, rows: Path, answer: AnswerRound) -> None:
        """`rows` holds the answers at full detail, as without `--agree`. Those at other details lie beside it."""
        self._survey, self._scratch, self._rows, self._answer = survey, scratch, rows, answer
        self._results: list[Result] = []
        self._latest = sqlite3.connect("")  # an unnamed temporary file
        self._latest.execute("CREATE TABLE rows (line INTEGER PRIMARY KEY, row TEXT, fate TEXT)")

    def run(self, agree: float, limit: int | None) -> Result:
        """With a `limit`, the job is the items that hold the first so many answers."""
        survey, began_s = self._survey, time.monotonic()
        items = [(it.key, it.kind) for it in islice(survey.sources, survey.items_within(limit))]
        report = reach_agreement(self._ask, items, survey.questions, agree)
        progress = Progress(
            survey.total,
            **dict(self._latest.execute("SELECT fate, count(*) FROM rows GROUP BY fate")),
            tiles=sum(result.progress.tiles for result in self._results),
            tiles_encoded=sum(result.progress.tiles_encoded for result in self._results),
            seconds=time.monotonic() - began_s,
        )
        stats = added_stats([result.stats for result in self._results if result.stats])
        return Result(progress, stats | {"agreement": report})

    def rows(self) -> Iterator[Json]:
        """Each line's last, in their order. Read them once."""
        with contextlib.closing(self._latest):
            yield from (json.loads(row) for (row,) in self._latest.execute("SELECT row FROM rows ORDER BY line"))

    def _ask(self, detail: Detail, places: Integers) -> Iterator[Json]:
        survey = Survey(self._survey.sources, self._survey.questions, detail)
        if not (requests := self._scratch / f"{detail}.jsonl").exists():
            survey.write_requests(requests)
        saved = self._rows if detail == "high" else self._rows.with_stem(f"{self._rows.stem}-{detail}")
        chosen = np.zeros(len(survey.sources), bool)
        chosen[places] = True
        with Selection(requests, saved, chosen, len(survey.questions)) as batch:
            self._results.append(self._answer(survey, batch, len(self._results)))
            for row in batch.rows():
                fate = "failed" if row["error"] else "answered" if row["line"] in batch.written else "kept"
                text = json.dumps(row | {"detail": detail})
                self._latest.execute("REPLACE INTO rows VALUES (?, ?, ?)", (row["line"], text, fate))
                yield row


def added_stats(documents: list[Json]) -> Json:
    """The stats of several runs as those of one. An older server's batches say nothing of misses or savings."""
    if not documents:
        return {}

    def total(group: str, name: str) -> float:
        counts: list[float] = [document.get(group, {}).get(name, 0) for document in documents]
        return round(sum(counts), 3)

    added = documents[-1].copy()
    for group in ("requests", "items", "tiles", "prompt_tokens", "templates", "disk"):
        added[group] = {name: total(group, name) for name in added[group]}
        if "hit_rate" in added[group]:
            hits = sum(count for name, count in added[group].items() if name.endswith("hits"))
            added[group]["hit_rate"] = hits / max(1, added[group]["total"])
    added["misses"] = {kind: total("misses", kind) for kind in get_args(MissKind)}
    added["misses"]["unknown"] += added["tiles"]["encoded"] - sum(added["misses"].values())
    added["other_precisions"] = {name: total("other_precisions", name) for name in ("tiles", "answers")}
    saved = {name: [stats.get("saved", {}).get(name) for stats in documents] for name in ("encoding_s", "prefill_s")}
    added["saved"] = {name: None if None in parts else round(sum(parts), 6) for name, parts in saved.items()}
    added["advice"] = advice_of_rounds(documents)
    added["redis"] = added["redis"] | {name: total("redis", name) for name in ("errors", "kv_blocks_dropped")}
    added["seconds"] = added["seconds"] | {"serving": total("seconds", "serving")}
    encoded = Counter[str]()
    for document in documents:
        encoded.update({worker["id"]: worker["tiles_encoded"] for worker in document["workers"]})
    added["workers"] = [worker | {"tiles_encoded": encoded[worker["id"]]} for worker in added["workers"]]
    added["notices"] = list(dict.fromkeys(notice for document in documents for notice in document["notices"]))
    return added
