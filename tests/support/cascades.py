"""Answers at each detail that are known beforehand, and the product's cascade run over them."""

from typing import NamedTuple

import numpy as np

from prefill_pool.jobs.agreement.cascade import DETAILS, FULL, Cascade, Outcome, Replies


class Replay(NamedTuple):
    outcome: Outcome
    agreement: np.ndarray  # of each question
    looked: np.ndarray  # [details, items]
    rounds: int


def replay(replies, seed, agree=0.95):
    """`replies` has those about all items, at each detail."""
    items, questions = replies[FULL].choices.shape
    looked, rounds = np.zeros((len(DETAILS), items), int), []

    def look(detail, places):
        rounds.append(level := DETAILS.index(detail))
        looked[level, places] += 1
        return some(replies[level], places)

    draws = np.random.default_rng([seed, 1]).random((items, 2))
    outcome = Cascade(look, draws, questions, agree).run(np.ones(items, bool))
    given = np.choose(outcome.levels[:, None], [each.choices for each in replies])
    return Replay(outcome, (given == replies[FULL].choices).mean(0), looked, len(rounds))


def some(replies, places):
    return Replies(*(values[places] for values in vars(replies).values()))


def invented(seed, items, noise=1.0, sure_and_wrong=0.0, questions=1):
    """Yes or no. Less detail adds `noise` to the log odds, and makes a share of the answers sure and wrong."""
    random = np.random.default_rng(seed)
    full = random.normal(0, 3.5, (items, questions))
    turned = (random.random(full.shape).argsort(0) < round(sure_and_wrong * items)) * -np.sign(full) * 12
    odds = [np.where(turned, turned, full + random.normal(0, noise * share, full.shape)) for share in (1, 0.4)]
    tiles = [np.full(items, count) for count in (1, 5, 13)]
    return [Replies((it > 0) * 1, abs(it), cost, cost) for it, cost in zip([*odds, full], tiles, strict=True)]
