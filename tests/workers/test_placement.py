import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefill_pool.configs.errors import SetupError
from prefill_pool.configs.settings import Precisions, Settings
from prefill_pool.workers.cluster.placement import Node, device_fault, place, resolve_precisions
from prefill_pool.workers.cluster.supervisor import Scaler

NEW = Node("a", "new-node", (0, 1), {"CPU": ("bf16", "f32"), "GPU.0": ("f16", "f32"), "GPU.1": ("f16", "f32")})
OLD = Node("b", "old-node", (4, 5, 6), {"CPU": ("f32",)})


@given(st.lists(st.integers(1, 20), min_size=1, max_size=4), st.data())
def test_every_core_of_a_used_node_goes_to_exactly_one_worker(core_counts, data):
    nodes = [Node(str(i), str(i), tuple(range(count)), {"CPU": ("f32",)}) for i, count in enumerate(core_counts)]
    workers = data.draw(st.none() | st.integers(1, sum(core_counts)))
    placements = place(nodes, Settings(), workers, Precisions("f32", "f32"))
    used = [node for node in nodes if any(placement.node_id == node.id for placement in placements)]
    assert len(placements) == (workers or len(placements)) and all(placement.cpus for placement in placements)
    assert len(used) == min(workers or len(nodes), len(nodes))
    for node in used:
        assert (
            tuple(cpu for placement in placements if placement.node_id == node.id for cpu in placement.cpus)
            == node.cpus
        )


def placed(nodes, workers=None, weight_bytes=0, **given):
    settings = Settings(**given)
    placements = place(nodes, settings, workers, resolve_precisions(nodes, settings), weight_bytes)
    return [" + ".join(dict.fromkeys(f"{d.name} {d.precision}" for d in placement.devices)) for placement in placements]


def test_each_accelerator_takes_one_worker():
    assert placed([NEW, OLD], device="GPU") == ["GPU.0 f16", "GPU.1 f16"]
    assert placed([NEW, OLD], device="GPU.1") == ["GPU.1 f16"]


def test_the_encoder_takes_its_own_devices_in_turn_and_their_precision():
    assert placed([NEW], encoder_device="gpu") == ["CPU bf16 + GPU.0 f16", "CPU bf16 + GPU.1 f16"]
    assert "old-node has no GPU" in device_fault(OLD, Settings(encoder_device="GPU"), Precisions("f32", "f16"))


def test_a_node_takes_no_more_workers_than_its_memory_holds():
    node = Node("a", "a", tuple(range(32)), {"CPU": ("f32",)}, memory_bytes=40 << 30)
    assert [len(placed([node], weight_bytes=gib << 30)) for gib in (1, 16, 64)] == [8, 2, 1]


def test_auto_is_the_best_precision_that_all_nodes_have():
    assert placed([NEW], 1) == ["CPU bf16"] and placed([NEW, OLD], 1) == ["CPU f32"]


def test_a_missing_device_is_named_with_what_there_is():
    with pytest.raises(SetupError, match=r"NPU.*CPU, GPU.0, GPU.1 on new-node"):
        resolve_precisions([NEW], Settings(device="npu"))


def test_a_node_without_the_precision_is_refused_by_name_unless_mixing_is_allowed():
    wanted = Precisions("bf16", "bf16")
    assert "old-node lacks bf16" in device_fault(OLD, Settings(), wanted)
    assert device_fault(OLD, Settings(mixed_precision=True), wanted) is None
    assert placed([OLD, NEW], 2, mixed_precision=True) == ["CPU f32", "CPU bf16"]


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


def test_int8_is_for_encoders_and_only_where_every_node_gains():
    amx = Node("c", "amx-node", (0,), {"CPU": ("bf16", "f32", "int8-bf16", "int8-f32"), "GPU": ("f16", "f32")})
    vnni = Node("d", "vnni-node", (0,), {"CPU": ("f32", "int8-f32")})
    assert placed([amx], precision="int8") == ["CPU bf16 + CPU int8-bf16"]
    assert placed([amx, vnni], precision="int8") == ["CPU f32 + CPU int8-f32"] * 2
    assert placed([vnni, OLD], 2, precision="int8") == placed([amx, vnni]) == ["CPU f32"] * 2
    assert placed([amx], precision="int8", encoder_device="GPU") == ["CPU bf16 + GPU f16"]
    assert "lacks int8-f32" in device_fault(OLD, Settings(precision="int8"), Precisions("f32", "int8-f32"))


def test_our_kernels_are_used_where_every_node_has_them_and_no_setting_asks_for_openvinos():
    amx = Node("c", "amx-node", (0,), {"CPU": ("bf16", "int16", "f32", "int8-bf16", "int8-int16", "int8-f32")})
    vnni = Node("d", "vnni-node", (0,), {"CPU": ("int16", "f32", "int8-int16", "int8-f32")})
    assert placed([amx]) == ["CPU bf16"] and placed([amx, vnni]) == ["CPU int16"] * 2
    assert placed([amx], precision="int8") == ["CPU bf16 + CPU int8-bf16"]
    assert placed([amx, vnni], precision="int8") == ["CPU int16 + CPU int8-int16"] * 2
    assert placed([vnni, OLD], 1) == placed([vnni], weights="int8") == placed([vnni], attention="plain") == ["CPU f32"]


def test_a_pool_that_may_rest_starts_with_a_worker_and_one_request_asks_for_only_one():
    scaler, history = Scaler(Settings(min_workers=0, max_workers=7)), []
    for queued, now_s in [(0, 1000), (0, 1061), (1, 1062), (1, 1063), (5, 1064)]:
        scaler.observe(queued, 0, is_starting=False, now_s=now_s)
        history.append(scaler.wanted)
    assert history == [1, 0, 1, 1, 2]
