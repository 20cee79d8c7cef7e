from hypothesis import given
from hypothesis import strategies as st

from prefill_pool.workers.scheduler import Chunk, Demand, plan_step

demands = st.lists(st.builds(Demand, st.integers(0, 50), st.integers(0, 100)), max_size=8)


@given(demands, st.integers(1, 120))
def test_a_plan_fills_the_budget_with_ready_tokens_and_no_more(demands, budget):
    plan = plan_step(demands, budget)
    ready = sum(max(0, demand.ready - demand.computed) for demand in demands)
    assert sum(chunk.end - chunk.start for chunk in plan) == min(budget, ready)
    assert len({chunk.demand for chunk in plan}) == len(plan)
    for chunk in plan:
        assert demands[chunk.demand].computed == chunk.start < chunk.end <= demands[chunk.demand].ready


def test_a_long_prompt_does_not_stall_a_decode_behind_it():
    assert plan_step([Demand(0, 900), Demand(40, 41)], 8) == [Chunk(1, 40, 41), Chunk(0, 0, 7)]
