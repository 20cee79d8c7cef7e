"""The guarantee of `agree`, on answers that are made up."""

import numpy as np
import pytest

from prefill_pool.jobs.agreement.audit import Audit
from prefill_pool.jobs.agreement.cascade import FAILED, FULL, can_gain, draws_for
from tests.support.cascades import invented, replay

WORLDS = [  # items, noise, the share that is sure and wrong, questions
    (400, 0, 0.0525, 1),  # one wrong answer too many, and nothing tells which
    (400, 0, 0.07, 1),
    (1000, 0, 0.058, 1),
    (200, 0, 0.06, 2),
    (400, 0.5, 0.05, 1),
    (400, 1, 0, 1),
    (1000, 2, 0.01, 1),
    (150, 1, 0.3, 1),
]


def test_over_a_thousand_data_sets_no_kind_misses_the_share_or_the_bound_more_than_once_in_twenty():
    for items, noise, sure_and_wrong, questions in WORLDS:
        runs = [replay(invented(seed, items, noise, sure_and_wrong, questions), seed) for seed in range(125)]
        assert min(min(run.outcome.bounds) for run in runs) >= 0.95
        assert np.mean([any(run.agreement < np.array(run.outcome.bounds) - 1e-9) for run in runs]) <= 0.05


@pytest.mark.parametrize("effort", [1.1, 2, 6])
def test_an_audit_that_is_watched_after_every_round_is_ever_wrong_at_most_once_in_twenty(effort):
    random, misses = np.random.default_rng(0), 0
    for _ in range(500):
        audit, wrong, is_missed = Audit(0.05), 60, False
        for _ in range(10):
            caught = random.binomial(wrong, rate := 1 - np.exp(-0.04 * effort))
            audit.record(0.04, np.full(caught, rate))
            is_missed |= audit.most_wrong(1000) < (wrong := wrong - caught)
        misses += is_missed
    assert misses <= 25


@pytest.mark.parametrize(("items", "gain"), [(400, 1.8), (10_000, 5)])
def test_good_cheap_answers_save_most_tiles_and_nothing_is_asked_twice(items, gain):
    runs = [replay(invented(seed, items, noise=0.5), seed) for seed in range(9)]
    assert np.median([13 * items / (run.looked.sum(1) @ [1, 5, 13]) for run in runs]) > gain
    assert max(run.looked.max() for run in runs) == 1


def test_only_unsure_answers_go_on_to_medium_detail():
    replies = invented(0, 10_000)
    low, medium, _ = replay(replies, 0).looked.astype(bool)
    assert low.all() and 500 < medium.sum() < 5000
    assert np.quantile(replies[0].margins[medium], 0.95) < np.median(replies[0].margins)


def test_what_fails_at_less_detail_is_asked_at_full_and_failures_earn_no_wrong_answers():
    replies = invented(0, 1000, noise=0, sure_and_wrong=0.04)
    replies[0].choices[:600] = replies[FULL].choices[:500] = FAILED
    run = replay(replies, 0)
    assert (run.outcome.levels[:600] == FULL).all()
    assert 1 - (1 - run.agreement[0]) * 1000 / 500 >= run.outcome.bounds[0] >= 0.95


def test_a_stricter_share_or_more_questions_need_a_larger_job():
    assert can_gain(100, 1, 0.95) and not any([can_gain(50, 1, 0.95), can_gain(100, 1, 0.99), can_gain(100, 9, 0.95)])


def test_an_item_keeps_its_draws_as_a_job_grows_and_a_repeated_one_gets_others():
    before, after = draws_for(["a", "b"]), draws_for(["c", "a", "b", "a"])
    assert (after[1:3] == before).all() and (after[3] != after[1]).all()
