"""`agree` as rounds of `run`. Only answers are saved: a rerun meets the same ones, and so takes the same rounds."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress, islice
from typing import Any

import numpy as np

from ...configs.errors import SetupError
from ...configs.settings import Detail
from ...data.row_requests import RowRequests
from ...data.sources.find import are_few_pictures
from ...pipeline.backends.protocol import Backend
from ...pipeline.journal import Journal
from ...pipeline.progress import Meter, Result
from ...pipeline.responses import Json
from ...pipeline.run import run
from ...workers.advice import without_detail_advice
from .cascade import DETAILS
from .report import reach_agreement
from .risk import Integers

log = logging.getLogger(__name__)


def check_agree(agree: float, detail: str | None = None) -> None:
    if not 0 < agree <= 1:
        raise SetupError(f"agree is {agree}, but must be a share above 0 and up to 1, such as 0.95")
    if detail not in (None, "high"):
        raise SetupError(f"--agree chooses each picture's detail, so it does not go with --detail {detail}")


class Agreement:
    """Once it is reached, the journal's replies are the job's."""

    def __init__(self, requests: RowRequests, backend: Backend, journal: Journal, meter: Meter) -> None:
        self._requests, self._backend, self._journal, self._meter = requests, backend, journal, meter
        self.details: list[Detail] = ["high"] * len(requests.rows)  # that gave each row's answers
        self.report: Json = {}

    def reach(self, agree: float, limit: int | None = None) -> None:
        """With a `limit`, the job is the rows of the first so many answers. The others get only their saved ones."""
        rows, questions = self._requests.rows, [template.question for template in self._requests.templates]
        count = min(len(rows), -(-limit // len(questions))) if limit else len(rows)
        self.report = reach_agreement(self._ask, [(row.id, row.kind) for row in islice(rows, count)], questions, agree)
        for detail in DETAILS if count < len(rows) else ():
            for _ in self._ask(detail, np.arange(count, len(rows)), limit=0):
                pass

    def result(self, **corrections: Any) -> Result:
        fates, total = self._journal.fates(), len(self._requests.rows) * len(self._requests.templates)
        counts = {fate: fates.get(fate, 0) for fate in ("answered", "failed", "kept", "unverified")}
        counts["kept"] += counts["unverified"]
        result = self._meter.result(total=total, paced_s=None, **counts, **corrections)
        advice = without_detail_advice(result.stats["advice"])
        return Result(result.progress, result.stats | {"advice": advice, "agreement": self.report})

    def _ask(self, detail: Detail, places: Integers, limit: int | None = None) -> Iterator[Json]:
        chosen = np.zeros(len(self._requests.rows), bool)
        chosen[places] = True
        is_small = are_few_pictures(compress(self._requests.rows, chosen))
        requests = replace(self._requests, detail=detail, chosen=chosen, delivery="live" if is_small else "batch")
        for reply in run(requests, self._backend, self._journal, meter=self._meter, limit=limit):
            self.details[(reply["line"] - 1) // len(requests.templates)] = detail
            yield reply
