from hypothesis import given
from hypothesis import strategies as st

from prefill_pool.engine.scheduler import Chunk, Demand, plan_step

BLOCK = 4
demands = st.lists(st.tuples(st.integers(0, 50), st.integers(0, 100)).map(lambda pair: Demand(*pair)), max_size=8)


@given(demands, st.integers(1, 120))
def test_a_plan_fills_the_budget_and_no_more(demands, budget):
    plan = plan_step(demands, budget, BLOCK)
    wanted = sum(max(0, demand.length - demand.computed) for demand in demands)
    assert sum(chunk.end - chunk.start for chunk in plan) == min(budget, wanted)
    assert len({chunk.demand for chunk in plan}) == len(plan)
    for chunk in plan:
        assert demands[chunk.demand].computed == chunk.start < chunk.end <= demands[chunk.demand].length


def test_a_long_prompt_does_not_stall_a_decode_behind_it():
    assert plan_step([Demand(0, 900), Demand(40, 41)], 8, BLOCK) == [Chunk(1, 40, 41), Chunk(0, 0, 7)]


def test_a_sequence_runs_only_on_blocks_that_the_step_completes():
    follower = Demand(8, 9, [0, 1, 5], awaited=frozenset({0, 1}))
    assert plan_step([Demand(0, 10, [0, 1, 2]), follower], 99, BLOCK) == [Chunk(0, 0, 10), Chunk(1, 8, 9)]
    assert plan_step([Demand(0, 7, [0, 1]), follower], 99, BLOCK) == [Chunk(0, 0, 7)]
    assert plan_step([follower], 99, BLOCK) == []
