"""The guarantees of `agree` and `recall`, on answers that are made up."""

import numpy as np
import pytest

from prefill_pool.jobs.agreement.audit import Audit
from prefill_pool.jobs.agreement.guarantee import Guarantee
from prefill_pool.jobs.agreement.probe import Probe
from prefill_pool.jobs.agreement.stages import FAILED, STAGES, draws_for
from tests.support.cascades import TILES, invented, replay

LOW = {"details": ["low"]}
WORLDS = {  # Each has a recall of 0.9 for choice 1 if that is rare.
    "one wrong answer too many, and nothing tells which": dict(rows=400, noise=0, sure_and_wrong=0.0525),
    "two questions": dict(rows=200, noise=0, sure_and_wrong=0.06, questions=2),
    "noisy details": dict(rows=1000, noise=2, sure_and_wrong=0.01),
    "a good probe": dict(rows=1000, probe_noise=0.7),
    "a useless probe": dict(rows=1000, probe_noise=100, **LOW),
    "a confidently wrong probe": dict(rows=1000, probe_noise=0, sure_and_wrong=0.058, **LOW),
    "a rare choice": dict(rows=3000, probe_noise=1, share=0.01, **LOW),
    "a rare choice that a probe is sure of, wrongly": dict(rows=3000, probe_noise=0, share=0.02, hidden=0.15, **LOW),
}


@pytest.mark.parametrize("seeds", [20, pytest.param(125, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("kind", WORLDS)
def test_no_kind_of_data_set_breaks_a_guarantee_more_than_once_in_twenty(kind, seeds):
    recall = {1: 0.9} if "rare" in kind else None
    runs = [replay(invented(seed, **WORLDS[kind]), seed, recall=recall) for seed in range(seeds)]
    assert all(bounds.wrong <= 0.05 * bounds.answers for run in runs for bounds in run.outcome.bounds)
    missed = [run.breaks_a_bound() or run.agreement.min() < 0.95 or (recall and run.recall(1) < 0.9) for run in runs]
    assert sum(map(bool, missed)) <= seeds / 20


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


def tiles_taken(run):
    return sum(run.looked[detail].sum() * tiles for detail, tiles in TILES.items())


@pytest.mark.parametrize(("rows", "probe_noise", "gain"), [(400, None, 1.6), (10_000, None, 5), (10_000, 0.5, 9)])
def test_good_cheap_answers_save_most_tiles_and_nothing_is_asked_twice(rows, probe_noise, gain):
    runs = [replay(invented(seed, rows, noise=0.5, probe_noise=probe_noise), seed) for seed in range(5)]
    assert np.median([13 * rows / tiles_taken(run) for run in runs]) > gain
    assert max(looked.max() for run in runs for looked in run.looked.values()) == 1


def test_only_unsure_answers_go_on_to_medium_detail():
    world = invented(0, 10_000)
    looked, margins = replay(world, 0).looked, world.replies["low"].margins
    assert looked["low"].all() and 500 < looked["medium"].sum() < 5000
    assert np.quantile(margins[looked["medium"] > 0], 0.9) < np.median(margins)


def test_a_useless_probe_is_dropped_before_most_pictures_are_embedded():
    run = replay(invented(0, 20_000, probe_noise=100), 0)
    assert run.looked["probe"].mean() < 0.2 and run.outcome.levels.min() > STAGES.index("probe")


def test_unasked_a_rare_choice_that_no_cheap_stage_gives_is_not_lost():
    runs = [replay(invented(seed, 3000, noise=0, probe_noise=0, share=0.02, hidden=1), seed) for seed in range(5)]
    assert min(run.agreement[0] for run in runs) > 0.95 and min(run.recall(1) for run in runs) >= 0.5


def test_what_fails_at_less_detail_is_asked_at_full_and_failures_earn_no_wrong_answers():
    world = invented(0, 1000, noise=0, sure_and_wrong=0.04)
    world.replies["low"].choices[:600] = world.replies["high"].choices[:500] = FAILED
    run = replay(world, 0)
    [bounds] = run.outcome.bounds
    assert (run.outcome.levels[:600] == STAGES.index("high")).all() and bounds.answers == 500
    assert np.sum(run.given != run.true) <= bounds.wrong <= 25


def test_a_probes_held_out_answer_owes_nothing_to_that_picture_or_its_copies():
    random = np.random.default_rng(0)
    vectors, shares = random.normal(size=(100, 300)).astype(np.float32), random.dirichlet([0.3, 0.3], 100)
    probe = Probe(np.tile(vectors, (2, 1)), np.tile(shares, (2, 1)), vectors[:0])
    assert np.mean(probe.held_out.argmax(1) == np.tile(shares.argmax(1), 2)) < 0.65


def test_a_stricter_share_or_more_questions_need_a_larger_job():
    def can_gain(rows, questions, agree):
        return Guarantee(agree, [{}] * questions).can_gain(rows, pilot=14)

    assert can_gain(120, 1, 0.95) and not any([can_gain(50, 1, 0.95), can_gain(120, 1, 0.99), can_gain(120, 9, 0.95)])


def test_an_item_keeps_its_draws_as_a_job_grows_and_a_repeated_one_gets_others():
    before, after = draws_for(["a", "b"]), draws_for(["c", "a", "b", "a"])
    assert (after[1:3] == before).all() and (after[3] != after[1]).all()
