"""The first rows of a cascade, which get every stage. They teach the probes, and show each stage's risks and cost."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...configs.settings import Detail
from .audit import Flags, Floats, Integers
from .probe import Matrix, Probe
from .stages import FAILED, Embeddings, Look, Replies

_LARGEST_PILOT, _LARGEST_PILOT_WITHOUT_PROBES = 1000, 200
_ROUNDS = (0.4, 0.2, 0.2, 0.2)  # of the pilot: first at random, and then where the probes are least sure
_ROWS_FOR_A_TRIAL, _LARGEST_TRIAL = 500, 5000
_CANDIDATES = 5  # for each row of the pilot, so many are embedded to choose among


class Pilot(NamedTuple):
    places: Integers
    is_random: Flags  # for each of those, whether it stands for all rows
    replies: dict[Detail, Replies]
    probes: Sequence[Probe] = ()  # one for each question, fitted to the reference's replies
    held_out: Replies | None = None  # what each would say of a row had it not been fitted on that row


def pilot_size(rows: int, reference: Detail, has_probes: bool) -> int:
    """Below a reference of low detail there is no other stage, so the rows that a probe is unsure of get it anyway."""
    if has_probes:
        return min(_LARGEST_PILOT, rows // 5, round((6.5 if reference == "low" else 1.7) * math.sqrt(rows)))
    return min(_LARGEST_PILOT_WITHOUT_PROBES, 10 + rows // 25)


def trial_of(shuffled: Integers) -> Integers:
    """Further rows that get every stage once the probes are fitted. In a large job, sharper risks are worth them."""
    return np.sort(shuffled[len(shuffled) - min(_LARGEST_TRIAL, len(shuffled) // _ROWS_FOR_A_TRIAL) :])


def run_pilot(
    look: Look, details: Sequence[Detail], shuffled: Integers, size: int, embeddings: Embeddings | None
) -> Pilot:
    """`details` ends with the reference, and `shuffled` has the places of the rows to choose from."""
    if not embeddings:
        places = np.sort(shuffled[:size])
        return Pilot(places, np.ones(len(places), bool), {detail: look(detail, places) for detail in details})
    candidates = np.sort(shuffled[: _CANDIDATES * size])
    vectors = np.concatenate(list(embeddings.of(candidates)))
    is_random = np.isin(candidates, shuffled[: math.ceil(size * _ROUNDS[0])])
    replies = {detail: Replies.blank(len(candidates), len(embeddings.texts)) for detail in details}
    probabilities, is_asked, chosen = list[Floats](), np.zeros_like(is_random), np.flatnonzero(is_random)
    for share in [*_ROUNDS[1:], 0]:
        for detail in details:
            replies[detail].put(chosen, answered := look(detail, candidates[chosen], with_probabilities=True))
        probabilities = probabilities or [np.zeros((len(candidates), it.shape[1])) for it in answered.probabilities]
        for known, new in zip(probabilities, answered.probabilities, strict=True):
            known[chosen] = new
        is_asked[chosen] = True
        teaches = is_asked & vectors.any(1) & (replies[details[-1]].choices != FAILED).all(1)
        if teaches.sum() < 2:
            probes = []
            break
        probes = [
            Probe(vectors[teaches], it[teaches], texts)
            for it, texts in zip(probabilities, embeddings.texts, strict=True)
        ]
        guesses = predictions(probes, vectors)
        ranks = np.where(
            is_asked | ~vectors.any(1), np.inf, guesses.margins.argsort(0, kind="stable").argsort(0).min(1)
        )
        chosen = np.sort(ranks.argsort(kind="stable")[: min(round(size * share), np.isfinite(ranks).sum())])
        if not len(chosen):
            break
    asked = np.flatnonzero(is_asked)
    held_out = Replies.blank(len(candidates), len(probabilities))
    if probes:
        held_out.put(np.flatnonzero(teaches), Replies.of([probe.held_out for probe in probes]))
    of_asked = {detail: each.at(asked) for detail, each in replies.items()}
    return Pilot(candidates[asked], is_random[asked], of_asked, probes, held_out.at(asked))


def predictions(probes: Sequence[Probe], vectors: Matrix) -> Replies:
    return Replies.of([np.where(vectors.any(1, keepdims=True), probe.predict(vectors), np.nan) for probe in probes])
