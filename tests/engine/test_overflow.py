"""f16 ends at 65,504, which the activations of published models pass."""

from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from prefill_pool.configs.errors import RequestError
from prefill_pool.engine.devices import Device
from prefill_pool.engine.encoder import Encoder
from prefill_pool.models.registry import load_model
from tests.support.samples import drawing
from tests.support.tiny_model import write_tiny_model

SCALE = "ACTIVATIONS_SCALE_FACTOR"


@pytest.mark.parametrize(
    ("precision", "listed", "scale"), [("f16", {SCALE: "RW"}, 8), ("f32", {SCALE: "RW"}, None), ("f16", {}, None)]
)
def test_activations_are_scaled_in_f16_by_a_device_that_can(monkeypatch, precision, listed, scale):
    core = SimpleNamespace(get_property=lambda *_: listed, compile_model=lambda graph, name, properties: properties)
    monkeypatch.setattr("openvino.Core", lambda: core)
    assert Device("GPU.0", precision).compile(None).get(SCALE) == scale


@pytest.mark.filterwarnings("ignore:overflow")
def test_an_embedding_past_the_range_of_f16_is_an_error_where_f32_has_it(tmp_path):
    tensors = load_file(weights := write_tiny_model(tmp_path) / "model.safetensors")
    tensors["model.connector.modality_projection.proj.weight"] *= 1e5
    save_file(tensors, weights)
    model, tile = load_model(str(tmp_path)), np.array(drawing(0, (32, 32)))
    assert np.abs(Encoder(model, Device("CPU", "f32")).encode(tile)).max() > 65504
    with pytest.raises(RequestError, match="not finite"):
        Encoder(model, Device("CPU", "f16")).encode(tile)
