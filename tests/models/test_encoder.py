import os

import numpy as np
import pytest

from prefill_pool.configs.errors import RequestError
from prefill_pool.engine.devices import Device
from prefill_pool.engine.encoder import Encoder
from prefill_pool.models.registry import load_model
from tests.support.samples import drawing
from tests.support.tiny_model import write_tiny_model

TILE = np.array(drawing(0, (32, 32)))


def test_the_encoder_compiles_once_for_its_first_tile_and_equals_a_warm_one(tiny_model):
    compiled = []

    class Watched(Device):
        def compile(self, graph, **extra):
            compiled.append(graph)
            return super().compile(graph, **extra)

    model = load_model(str(tiny_model))
    late, warm = Encoder(model, Watched("CPU", "f32")), Encoder(model, Watched("CPU", "f32"))
    assert not compiled
    warm.warm_up()
    assert len(compiled) == 1
    for _ in range(2):
        assert np.array_equal(late.encode(TILE), warm.encode(TILE))
    assert len(compiled) == 2


def test_weights_cut_before_the_first_tile_are_an_error_and_not_a_crash(tmp_path):
    weights = write_tiny_model(tmp_path) / "model.safetensors"
    os.utime(weights, ns=(0, 0))
    encoder = Encoder(load_model(str(tmp_path)), Device("CPU", "f32"))
    weights.write_bytes(b"")
    with pytest.raises(RequestError, match="written to while in use"):
        encoder.encode(TILE)
