import numpy as np
from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st

from prefill_pool.cache.schema.keys import Producer, digest, item_digest

fields = st.lists(st.binary(max_size=3), max_size=4)


@given(fields, fields)
def test_fields_cannot_run_into_each_other(some, others):
    assert (digest(*some) == digest(*others)) == (some == others)


def test_a_digest_is_blake3_over_length_delimited_fields():
    assert digest("ab", b"c") == blake3(b"\2\0\0\0\0\0\0\0ab\1\0\0\0\0\0\0\0c").hexdigest()


def test_the_same_bytes_at_another_shape_get_another_key():
    producer, pixels = Producer.of("v", "l", "f32", "f32"), np.zeros(48, np.uint8)
    assert producer.tile_key("", pixels.reshape(2, 8, 3)) != producer.tile_key("", pixels.reshape(4, 4, 3))


def test_keys_are_those_that_users_caches_hold():
    producer = Producer.of("v", "l", "f32", "f32")
    item = item_digest(b"file", {"split": True, "longest_edge": 64})
    assert producer.item_key("salt", item) == (
        "item:fc563658:ceec4fba677ed6a9833912c36a17dca3c6275ff0e58e881847108dd666fa278e"
    )
    assert producer.tile_key("salt", np.zeros((2, 2, 3), np.uint8)) == (
        "tile:fc563658:2d8e254cc602e4ab13f2f8dcd0f9898df0caea0240e55deb95749d0c0c30d24f"
    )
    assert producer.block_keys("salt", range(9), [(item, 3, 6)], 4)[1] == (
        "kv:42bb35d4:0077cd779413918ce9420f977583725a247d9da708e1f6bb56ef9cfe87ae53ee"
    )
