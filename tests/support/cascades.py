"""Answers at each detail and vectors that are known beforehand, and the product's cascade run over them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from prefill_pool.jobs.agreement.cascade import Cascade, Outcome
from prefill_pool.jobs.agreement.guarantee import Guarantee
from prefill_pool.jobs.agreement.pilot import pilot_size, run_pilot, trial_of
from prefill_pool.jobs.agreement.stages import STAGES, Replies

TILES = {"low": 1, "medium": 5, "high": 13}


@dataclass
class World:
    """All that could be known about some photos. A job's rows show the photos at `shown`."""

    replies: dict  # by detail; the last is the reference
    vectors: np.ndarray | None = None
    texts: list = field(default_factory=list)
    is_cached: bool = False

    def begin(self, shown):
        self.shown, self.looked = shown, {stage: np.zeros(len(shown), int) for stage in STAGES}

    def look(self, detail, places, with_probabilities=False):
        self.looked[detail][places] += 1
        return self.replies[detail].at(self.shown[places])

    def of(self, places):
        self.looked["probe"][places] = 1
        return (self.vectors[self.shown[places[start : start + 8192]]] for start in range(0, len(places), 8192))

    def cached_share(self, places):
        return float(self.is_cached)


class Replay(NamedTuple):
    outcome: Outcome
    given: np.ndarray  # [rows, questions]
    true: np.ndarray
    looked: dict  # by stage: how often each row got it
    shown: np.ndarray

    @property
    def agreement(self):
        return (self.given == self.true).mean(0)

    def recall(self, choice, question=0):
        is_choice = self.true[:, question] == choice
        return np.mean(self.given[is_choice, question] == choice) if is_choice.any() else 1.0

    def breaks_a_bound(self):
        for given, true, bounds in zip(self.given.T, self.true.T, self.outcome.bounds, strict=True):
            missed, found = (
                np.bincount(true[it], minlength=len(bounds.given)) for it in (given != true, given == true)
            )
            if missed.sum() > bounds.wrong or any(missed > bounds.missed) or any(found < bounds.found):
                return True
        return False


def replay(world, seed, agree=0.95, recall=None, rows=None):
    """With `rows`, a larger job: its pilot has copies of half of the photos, and its other rows of the other half."""
    random, (*_, reference) = np.random.default_rng([seed, 1]), world.replies
    true = world.replies[reference]
    photos, questions = true.choices.shape
    seen, unseen = np.array_split(random.permutation(photos), 2)
    world.begin(random.choice(seen, rows) if rows else np.arange(photos))
    count, embeddings = len(world.shown), None if world.vectors is None else world
    size = pilot_size(count, reference, has_probes=bool(embeddings))
    pilot = run_pilot(world.look, list(world.replies), shuffled := random.permutation(count), size, embeddings)
    if rows:
        world.shown[np.setdiff1d(np.arange(rows), pilot.places)] = random.choice(unseen, rows - len(pilot.places))
    guarantee, choices = Guarantee(agree, [recall or {}] * questions), [it.shape[1] for it in true.probabilities]
    cascade = Cascade(world.look, reference, guarantee, choices, random.random(count))
    outcome = cascade.run(pilot, trial_of(shuffled), np.ones(count, bool), embeddings)
    given = np.choose(outcome.levels[:, None], [each.choices for each in outcome.replies])
    return Replay(outcome, given, true.choices[world.shown], world.looked, world.shown)


def replies_of(probabilities, tiles, tokens=None):
    replies = Replies.of(probabilities)
    replies.tiles[:], replies.tokens[:] = tiles, 20 + 66 * np.asarray(tiles) if tokens is None else tokens
    return replies


def invented(
    seed, rows, noise=1, sure_and_wrong=0, questions=1, probe_noise=None, share=0.5, hidden=0, details=(*TILES,)
):
    """Yes or no, with that `share` of choice 1.

    A cheaper stage adds its noise to the log odds. All of them are sure and wrong about one share of the answers, and
    about a `hidden` share of choice 1.
    """
    random = np.random.default_rng(seed)
    true = random.normal(0, 3.5, (rows, questions))
    true -= np.quantile(true, 1 - share, axis=0)
    is_turned = random.random(true.shape).argsort(0) < round(sure_and_wrong * rows)
    is_turned |= (true > 0) & (random.random(true.shape) < hidden)

    def blurred(spread):
        return np.where(is_turned, -8 * np.sign(true), true + random.normal(0, spread, true.shape))

    odds = {"low": blurred(noise), "medium": blurred(0.4 * noise)} | {details[-1]: true}
    shares = {detail: [np.stack([1 - it, it], 1) for it in 1 / (1 + np.exp(-odds[detail].T))] for detail in details}
    replies = {detail: replies_of(shares[detail], TILES[detail]) for detail in details}
    if probe_noise is None:
        return World(replies)
    vectors = np.hstack([blurred(probe_noise), random.normal(0, 1, (rows, 8))]).astype(np.float32)
    return World(replies, vectors, [np.zeros((0, vectors.shape[1]), np.float32)] * questions)
