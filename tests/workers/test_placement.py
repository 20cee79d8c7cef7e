import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefill_pool.configs.errors import SetupError
from prefill_pool.configs.settings import Settings
from prefill_pool.workers.placement import Node, place, precision_fault, resolve_precision
from prefill_pool.workers.scaling import Scaler

NEW = Node("a", "new-node", (0, 1), {"CPU": ("bf16", "f32"), "GPU.0": ("f16", "f32"), "GPU.1": ("f16", "f32")})
OLD = Node("b", "old-node", (4, 5, 6), {"CPU": ("f32",)})


@given(st.lists(st.integers(1, 20), min_size=1, max_size=4), st.data())
def test_every_core_of_a_used_node_goes_to_exactly_one_worker(core_counts, data):
    nodes = [Node(str(i), str(i), tuple(range(count)), {"CPU": ("f32",)}) for i, count in enumerate(core_counts)]
    workers = data.draw(st.none() | st.integers(1, sum(core_counts)))
    seats = place(nodes, "CPU", workers, "f32")
    used = [node for node in nodes if any(seat.node_id == node.id for seat in seats)]
    assert len(seats) == (workers or len(seats)) and all(seat.cpus for seat in seats)
    assert len(used) == min(workers or len(nodes), len(nodes))
    for node in used:
        assert tuple(cpu for seat in seats if seat.node_id == node.id for cpu in seat.cpus) == node.cpus


def test_each_accelerator_takes_one_worker():
    assert [seat.device for seat in place([NEW, OLD], "GPU", None, "f16")] == ["GPU.0", "GPU.1"]
    assert [seat.device for seat in place([NEW, OLD], "GPU.1", None, "f16")] == ["GPU.1"]


def test_auto_is_the_best_precision_that_all_nodes_have():
    assert resolve_precision([NEW], Settings()) == "bf16"
    assert resolve_precision([NEW, OLD], Settings()) == "f32"


def test_a_missing_device_is_named_with_what_there_is():
    with pytest.raises(SetupError, match=r"NPU.*CPU, GPU.0, GPU.1 on new-node"):
        resolve_precision([NEW], Settings(device="npu"))


def test_a_node_without_the_precision_is_refused_by_name_unless_mixing_is_allowed():
    assert "old-node lacks bf16" in precision_fault(OLD, Settings(), "bf16")
    mixing = Settings(mixed_precision=True)
    assert precision_fault(OLD, mixing, "bf16") is None
    assert [seat.precision for seat in place([OLD, NEW], "CPU", 2, resolve_precision([OLD, NEW], mixing))] == [
        "f32",
        "bf16",
    ]


def test_the_pool_grows_with_its_queue_and_shrinks_after_a_quiet_spell():
    scaler, history = Scaler(Settings(min_workers=2, max_workers=7)), []
    for queued, running, now_s in [
        (0, 0, 0),
        (99, 9, 1),
        (99, 9, 2),
        (0, 9, 50),
        (0, 3, 100),
        (0, 3, 111),
        (0, 0, 200),
    ]:
        scaler.observe(queued, running, is_starting=False, now_s=now_s)
        history.append(scaler.wanted)
    assert history == [2, 4, 7, 7, 7, 3, 2]
