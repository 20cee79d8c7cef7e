"""`agree` as rounds of `run`. Only answers are saved: a rerun meets the same ones, and so takes the same rounds."""

import contextlib
import heapq
import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from operator import itemgetter
from typing import Any, cast

import numpy as np

from ...cache.vectors import VectorIndex
from ...configs.errors import RequestError, SetupError
from ...configs.settings import Detail, Settings, StageName
from ...data.questions import Question
from ...data.row_requests import RowRequests
from ...data.sources.find import are_few_pictures
from ...pipeline.backends.protocol import Backend
from ...pipeline.journal import Journal
from ...pipeline.progress import Meter, Result
from ...pipeline.responses import Json
from ...pipeline.run import run
from ...workers.advice import without_detail_advice
from ..vectors import Matrix, Vectors, open_index
from .audit import Floats, Integers
from .cascade import Cascade
from .guarantee import Guarantee
from .pilot import pilot_size, run_pilot, trial_of
from .probe import MAX_CHOICES
from .report import report_of
from .stages import LOW, PROBE, STAGES, Replies, draws_for, margins_of

log = logging.getLogger(__name__)

_FEWEST_PROBED_ROWS = 300  # In a smaller job, fitting a probe costs more than it can save.


def why_no_gain(requests: RowRequests, pictures: int, guarantee: Guarantee) -> str | None:
    questions = [template.question for template in requests.templates]
    if requests.follow_up_count:
        return "a question depends on another's answer"
    if free := next((question for question in questions if not question.choices), None):
        return f"{free.text!r} has no choices" + ", and the other questions use the same tiles" * (len(questions) > 1)
    if guarantee.agree == 1:
        return "no sample can show that all answers agree"
    if not guarantee.can_gain(pictures, pilot_size(pictures, requests.detail, has_probes=False)):
        return f"the job is too small to gain, since a sample would be most of its {pictures} pictures"
    if requests.detail == "low" and (reason := why_no_probe(requests, pictures)):
        return f"only a probe is cheaper than that, and {reason}"
    return None


def why_no_probe(requests: RowRequests, pictures: int) -> str | None:
    if pictures < _FEWEST_PROBED_ROWS:
        return f"a probe needs {_FEWEST_PROBED_ROWS} pictures"
    if any(template.columns for template in requests.templates):
        return "a probe cannot see a row's cells"
    if requests.rows[0].parts:
        return "a probe sees one picture a row"
    if any(len(template.question.choices or ()) > MAX_CHOICES for template in requests.templates):
        return f"a probe takes {MAX_CHOICES} choices at most"
    return None


class Agreement:
    """The reference is the detail of its requests. Once agreement is reached, `replies` are the job's."""

    def __init__(
        self, requests: RowRequests, backend: Backend, journal: Journal, meter: Meter, settings: Settings
    ) -> None:
        self._requests, self._backend, self._journal, self._meter = requests, backend, journal, meter
        self._questions, self._settings = [template.question for template in requests.templates], settings
        self.details: list[StageName] = [requests.detail] * len(requests.rows)  # that gave each row's answers
        self.report: Json = {}
        self._probed: list[Floats] = []
        self._embeddings: _RowEmbeddings | None = None

    def reach(self, guarantee: Guarantee, limit: int | None = None) -> None:
        """With a `limit`, the job is the rows of the first so many answers. The others get only their saved ones."""
        rows, reference = self._requests.rows, self._requests.detail
        count = min(len(rows), -(-limit // len(self._questions))) if limit else len(rows)
        details = cast(Sequence[Detail], STAGES[LOW : STAGES.index(reference) + 1])
        with contextlib.ExitStack() as stack:
            self.report = {"asked": guarantee.agree, "reference": reference}
            self.report |= self._cascade(guarantee, count, details, stack)
        for detail in details if count < len(rows) else ():
            for _ in self._ask(detail, np.arange(count, len(rows)), limit=0):
                pass

    def replies(self) -> Generator[Json, None, None]:
        """The journal's, and among them the probe's in the same form."""
        yield from heapq.merge(self._journal.replies(), self._probe_replies(), key=itemgetter("line"))

    def result(self, **corrections: Any) -> Result:
        fates, total = self._journal.fates(), len(self._requests.rows) * len(self._questions)
        total -= fates.get("unasked", 0)
        counts = {fate: fates.get(fate, 0) for fate in ("answered", "failed", "kept", "unverified")}
        counts["kept"] += counts["unverified"]
        counts["answered"] += self.report["items"]["probe"] * len(self._questions)
        result = self._meter.result(total=total, paced_s=None, **counts, **corrections)
        stats = result.stats | {"advice": without_detail_advice(result.stats["advice"]), "agreement": self.report}
        if self._embeddings and (unread := self._embeddings.vectors.unverified):
            log.warning(
                "%s", notice := f"The probe went by the earlier vectors of files that cannot be read: {unread[0]}"
            )
            stats["notices"] = [*stats["notices"], notice]
        return Result(result.progress, stats)

    def _cascade(
        self, guarantee: Guarantee, count: int, details: Sequence[Detail], stack: contextlib.ExitStack
    ) -> Json:
        # Detail does nothing to some families' videos, and an item that is long to read should be read once.
        pictures = np.fromiter((row.kind == "image" for row in islice(self._requests.rows, count)), bool)
        reason = why_no_gain(self._requests, int(pictures.sum()), guarantee)
        if not (reason or why_no_probe(self._requests, int(pictures.sum()))):
            index = stack.enter_context(open_index(self._settings))
            try:
                self._embeddings = _RowEmbeddings(self._requests, self._questions, self._backend, index, self._meter)
            except SetupError as error:
                log.warning("There is no probe, since the embedding model cannot be had: %s", error)
                reason = "only a probe is cheaper than that" if len(details) == 1 else None
        if reason:
            log.warning("Everything is answered at %s detail: %s.", details[-1].replace("high", "full"), reason)
            for _ in self._ask(details[-1], np.arange(count)):
                pass
            return {"items": dict.fromkeys(STAGES, 0) | {details[-1]: count}, "full_detail_because": reason}
        if not pictures.all():
            log.warning("Videos are answered at %s detail.", details[-1].replace("high", "full"))
        pilot_draws, audit_draws = draws_for(row.id for row in islice(self._requests.rows, count)).T
        shuffled = np.flatnonzero(pictures)[pilot_draws[pictures].argsort(kind="stable")]
        size = pilot_size(len(shuffled), details[-1], has_probes=bool(self._embeddings))
        pilot = run_pilot(self._look, details, shuffled, size, self._embeddings)
        choices = [len(question.choices or ()) for question in self._questions]
        outcome = Cascade(self._look, details[-1], guarantee, choices, audit_draws).run(
            pilot, trial_of(shuffled), pictures, self._embeddings
        )
        self._probed, self.details[:count] = outcome.probed, [STAGES[level] for level in outcome.levels]
        embedded = self._embeddings.meter.progress.tiles_encoded if self._embeddings else 0
        return report_of(outcome, pictures, self._questions) | {"embedded": embedded}

    def _look(self, detail: Detail, places: Integers, with_probabilities: bool = False) -> Replies:
        replies = Replies.blank(len(places), len(self._questions))
        if with_probabilities:
            replies.probabilities.extend(np.zeros((len(places), len(it.choices or ()))) for it in self._questions)
        for (row, question), reply in zip(np.ndindex(replies.choices.shape), self._ask(detail, places), strict=True):
            if reply["error"]:
                continue
            response = reply["response"]["body"]
            shares = self._questions[question].weighed([it["prob"] for it in response["choices"][0]["choice_logprobs"]])
            items = response["prefill_pool"]["items"][sum(len(it.media) for it in self._questions[question].examples) :]
            replies.choices[row, question], replies.margins[row, question] = (
                np.argmax(shares),
                margins_of(np.array(shares)),
            )
            replies.tiles[row], replies.tokens[row] = (
                sum(it["tiles"] for it in items),
                response["usage"]["prompt_tokens"],
            )
            is_cached = not any(it["encoded"] for it in items)
            replies.were_cached[row] = is_cached and (not question or replies.were_cached[row])
            if with_probabilities:
                replies.probabilities[question][row] = shares
        return replies

    def _ask(self, detail: Detail, places: Integers, limit: int | None = None) -> Iterator[Json]:
        chosen = np.zeros(len(self._requests.rows), bool)
        chosen[places] = True
        is_small = are_few_pictures(self._requests.rows[place] for place in map(int, places))
        requests = replace(self._requests, detail=detail, chosen=chosen, delivery="live" if is_small else "batch")
        for reply in run(requests, self._backend, self._journal, meter=self._meter, limit=limit):
            self.details[(reply["line"] - 1) // len(requests.templates)] = detail
            yield reply

    def _probe_replies(self) -> Iterator[Json]:
        for place in (place for place, stage in enumerate(self.details) if stage == STAGES[PROBE]):
            for which, (question, shares) in enumerate(zip(self._questions, self._probed, strict=True)):
                scores = dict(zip(question.choices or (), shares[place].tolist(), strict=True))
                choice: Json = {"message": {"content": max(scores, key=scores.__getitem__)}, "finish_reason": "stop"}
                choice["choice_logprobs"] = [{"choice": name, "prob": share} for name, share in scores.items()]
                body = {"choices": [choice], "prefill_pool": {"items": []}}
                line = place * len(self._questions) + which + 1
                yield {"line": line, "error": None, "response": {"body": body}}


class _RowEmbeddings:
    """The `Embeddings` of a job's rows."""

    def __init__(
        self,
        requests: RowRequests,
        questions: Sequence[Question],
        backend: Backend,
        index: VectorIndex,
        job_meter: Meter,
    ) -> None:
        self._rows, self.meter = requests.rows, job_meter.beside(backend.embedder)
        self.vectors = Vectors(backend.embedder, index, self.meter, requests.reader, keeps_unreadable=True)
        self.texts = [self._of_texts([question.text, *(question.choices or ())]) for question in questions]

    def of(self, places: Integers) -> Iterator[Matrix]:
        self.meter.begin(len(places))
        return (piece.vectors for piece in self.vectors.of_rows(self._rows[place] for place in map(int, places)))

    def cached_share(self, places: Integers) -> float:
        return self.vectors.cached_share([self._rows[place] for place in map(int, places)])

    def _of_texts(self, texts: Sequence[str]) -> Matrix:
        """A text that is too long is left out, and so are Yes and No, which show nothing."""
        vectors = []
        for text in (text for text in texts if text.lower() not in ("yes", "no")):
            with contextlib.suppress(RequestError):
                vectors.append(self.vectors.of_text(text))
        return np.array(vectors, np.float32).reshape(-1, self.vectors.dimensions)
