import os

import numpy as np
import pytest

from prefill_pool.engine.devices import Device
from tests.support.processes import wait_for
from tests.support.random_qwen import write_qwen3_vl
from tests.support.rig import Rig
from tests.support.samples import cached_tokens, chat, choose, encoded, image, numbers
from tests.support.tiny_model import write_tiny_model

BODY = choose(image(1), "Which of these is it, would you say?", choices=["A", "B", "C"])


@pytest.mark.parametrize("write", [write_tiny_model, write_qwen3_vl])
def test_int8_weights_answer_nearly_alike_and_share_no_entry(write, tmp_path):
    stored = Rig(write(tmp_path), kv_cache_bytes="16MB")
    exact = stored.answer(BODY)
    rounded = Rig(tmp_path, stored.redis, weights="int8", kv_cache_bytes="16MB").answer(BODY)
    assert (encoded(rounded), cached_tokens(rounded)) == (encoded(exact), 0)
    assert 1e-4 < np.abs(np.subtract(numbers(exact), numbers(rounded))).max() < 0.3


def test_an_encoder_in_another_precision_shares_neither_embeddings_nor_kv(new_rig, rig):
    first = rig.answer(BODY)
    other = new_rig(rig.redis, encoder=Device("CPU", "f16")).answer(BODY)
    assert (encoded(other), cached_tokens(other)) == (encoded(first), 0)
    np.testing.assert_allclose(numbers(other), numbers(first), atol=0.1)


def test_weights_written_to_while_in_use_give_no_answer(tmp_path):
    rig = Rig(write_tiny_model(tmp_path))
    rig.answer(cached := chat(image(77), "Before?"))
    rig.engine.kv.flush()
    rig.redis.flushall()
    os.utime(tmp_path / "model.safetensors", (1, 1))
    answers = rig.start(BODY, chat("Hi"), cached)
    wait_for(lambda: rig.step() or all(answer.done() for answer in answers))  # No step may raise.
    assert [answer.exception().code for answer in answers] == ["model_changed"] * 3
    assert not rig.redis.keys("prefill-pool:tile*") + rig.redis.keys("prefill-pool:kv:*")
