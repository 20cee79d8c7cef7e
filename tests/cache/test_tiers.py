from functools import partial

import fakeredis
import ml_dtypes
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from prefill_pool.cache.redis_tier import RedisTier, pipelined
from prefill_pool.cache.schema.entry import MAGIC, Entry, pack, unpack
from prefill_pool.cache.schema.keys import digest
from prefill_pool.cache.store import MemoryTier
from prefill_pool.workers.cluster.redis_service import StandIn
from tests.support.processes import wait_for

ENTRY = Entry(np.arange(6, dtype=np.float32).reshape(2, 3), "task")


@given(st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16, np.uint8]), st.lists(st.integers(1, 4), max_size=4))
def test_a_tensor_comes_back_bit_for_bit(dtype, shape):
    tensor = np.random.default_rng(0).uniform(0, 200, shape).astype(dtype).T
    entry = unpack("key", pack("key", Entry(tensor, "task")))
    assert (entry.tensor.dtype, entry.tensor.shape, entry.cause) == (tensor.dtype, tensor.shape, "task")
    assert entry.tensor.tobytes() == tensor.tobytes()


def test_every_cut_and_every_flipped_bit_is_noticed():
    value = pack("key", ENTRY)
    for place in range(len(value)):
        assert unpack("key", value[:place]) is None
        for bit in range(8):
            assert unpack("key", value[:place] + bytes([value[place] ^ 1 << bit]) + value[place + 1 :]) is None


@given(st.binary(max_size=40) | st.sampled_from([b"[]", b'{"dtype":"object","shape":[0],"cause":""}', b"[" * 5000]))
def test_nonsense_under_a_good_checksum_is_a_miss(header):
    body = len(header).to_bytes(4, "little") + header
    assert unpack("key", MAGIC + bytes.fromhex(digest("key", body)) + body) is None


def test_a_value_in_the_first_format_opens():
    value = bytes.fromhex(
        "5050543163a114f4e3872ce76c807b0d30ef998bb90ce70941eaead2069a7573fdac1ca8380000007b22647479706522"
        "3a2022666c6f61743332222c20227368617065223a205b322c20335d2c20226361757365223a20227461736b227d2020"
        "000000000000803f0000004000004040000080400000a040"
    )
    np.testing.assert_array_equal(unpack("key", value).tensor, ENTRY.tensor)


def test_memory_drops_what_was_used_longest_ago():
    memory = MemoryTier(1200)
    memory.put("a", ENTRY)
    memory.put("b", ENTRY)
    memory.get("a")
    memory.put("c", ENTRY)
    assert [key for key in "abc" if memory.get(key)] == ["a", "c"]


def test_an_entry_larger_than_memory_is_not_kept_and_leaves_the_others():
    memory = MemoryTier(1200)
    memory.put("a", ENTRY)
    memory.put("b", ENTRY)
    memory.put("b", Entry(np.zeros(1200, np.uint8)))
    assert [key for key in "ab" if memory.get(key)] == ["a"]


def test_the_stand_in_keeps_to_its_cap():
    tier = RedisTier(StandIn(max_bytes=300).send)
    for key in "abc":
        tier.put({key: ENTRY})
        tier.get(["a"])
    assert list(tier.get("abc")) == ["a", "c"]


def test_a_dead_redis_is_a_miss_and_is_used_again_when_it_returns():
    server = fakeredis.FakeServer()
    tier = RedisTier(partial(pipelined, fakeredis.FakeRedis(server=server, retry=None)))
    tier.put({"a": ENTRY})
    server.connected = False
    assert (tier.get(["a"]), tier.up, tier.errors) == ({}, False, 1)
    server.connected = True
    wait_for(lambda: tier.get(["a"]))
