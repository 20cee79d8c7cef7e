"""A pool in `auto` uses other precisions' tiles, and no pool at a named precision can tell."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import generate_latest

from prefill_pool.configs.errors import SetupError
from prefill_pool.configs.settings import Settings
from prefill_pool.engine.devices import Device
from prefill_pool.kernels.library import usable_builds
from prefill_pool.pipeline.backends import notices
from prefill_pool.pipeline.backends.pool import Session
from prefill_pool.pipeline.requests import Request
from prefill_pool.server.metrics import Metrics
from tests.support.samples import assert_same, cached_tokens, chat, encode, encoded, image, tensor_of, url_of

needs_kernels = pytest.mark.skipif(not usable_builds(), reason="needs our kernels")
BODY = chat(image(1), "What is it?", max_tokens=1)


@pytest.fixture
def new_auto(new_rig, monkeypatch):
    def new(redis):
        with monkeypatch.context() as patch:
            patch.setattr("tests.support.rig.Device", lambda name, _, threads: Device(name, "int16", threads))
            return new_rig(redis, precision="auto")

    return new


def tile_keys(rig):
    return set(rig.redis.keys("*:tile:*"))


@needs_kernels
def test_what_auto_makes_of_borrowed_tiles_reaches_no_named_precision(rig, new_rig, new_auto, monkeypatch):
    wanted, stored = rig.answer(BODY), tile_keys(rig)
    auto, named = new_auto(rig.redis), new_rig(rig.redis, precision="int16")
    assert_same([auto.answer(BODY)], [wanted], tolerance=0.05)
    assert tile_keys(rig) == stored and auto.media_reads == 0
    counted = f'other_precisions_total{{kind="tiles"}} {float(encoded(wanted))}'
    assert counted in generate_latest(Metrics(auto.pool.snapshot())).decode()
    exact = named.answer(BODY)
    assert (encoded(exact), cached_tokens(exact)) == (encoded(wanted), 0)

    def keeps(reader, writer):
        reply = {"fingerprint": writer.prepare(BODY).fingerprint, "response": {"body": wanted}}
        return bool(reader.pipeline.answered_at(Request(1, "id", url_of(BODY), BODY), reader.prepare(BODY), reply))

    assert keeps(auto, rig) and keeps(auto, named) and not keeps(named, auto) and not keeps(rig, auto)

    monkeypatch.setattr("prefill_pool.workers.client.join_pool", lambda _: contextlib.nullcontext(auto.pool))
    with pytest.raises(SetupError, match="precision is 'int16', but the pool 'p' has 'auto'"):
        Session.join(Settings(pool="p", precision="int16"), contextlib.ExitStack())


@needs_kernels
def test_only_the_tile_that_a_lender_lost_is_encoded_and_only_once(rig, new_auto):
    [wanted] = rig.answer(body := encode(image(1)))["data"]
    rig.redis.delete(tile_keys(rig).pop())
    first, second = new_auto(rig.redis), new_auto(rig.redis)
    responses = [first.answer(body), second.answer(body)]
    assert list(map(encoded, responses)) == [1, 0] and first.counts["misses.lost"] == 1
    assert first.counts["other_precisions.tiles"] == second.counts["other_precisions.tiles"] > 0
    one, other = (tensor_of(response["data"][0]) for response in responses)
    np.testing.assert_array_equal(one, other)
    np.testing.assert_allclose(one, tensor_of(wanted), atol=0.02)


def test_an_installation_without_kernels_says_so_once_and_refuses_int16(monkeypatch):
    said = []
    monkeypatch.setattr(notices, "usable_builds", dict)
    monkeypatch.setattr(notices, "log", SimpleNamespace(warning=lambda *parts: said.append(parts)))
    notices._warn_once.cache_clear()
    for settings in (Settings(precision="f32"), Settings(device="GPU"), Settings(address="127.0.0.1:1")):
        notices.check_kernels(settings)
    assert not said
    for precision in ("auto", "int8"):
        notices.check_kernels(Settings(precision=precision, in_process=True))
    assert len(said) == 1
    with pytest.raises(SetupError, match="C compiler"):
        Session.launch(Settings(precision="int16", in_process=True), contextlib.ExitStack())
