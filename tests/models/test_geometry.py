"""The 2.2B SmolVLMs have a tile of 384 pixels, patches of 14, and so 27 x 27 patches that leave six pixels over."""

import json

import numpy as np
import openvino.opset13 as op
import pytest
from safetensors.numpy import load_file, save_file

from prefill_pool.engine.devices import Device
from prefill_pool.engine.encoder import Encoder
from prefill_pool.models import siglip
from prefill_pool.models.layers import floats, integers
from prefill_pool.models.registry import load_model
from tests.support.checkpoints import RandomTensors, write_json_files
from tests.support.rig import Rig
from tests.support.samples import assert_same, chat, image
from tests.support.tiny_model import VISION_WIDTH, WIDTH, write_tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tensors = write_tiny_model(tmp_path_factory.mktemp("geometry")), RandomTensors(22)
    tensors.add("model.vision_model.embeddings.patch_embedding.weight", VISION_WIDTH, 3, 14, 14)
    tensors.add("model.vision_model.embeddings.position_embedding.weight", 27 * 27, VISION_WIDTH)
    tensors.add("model.connector.modality_projection.proj.weight", WIDTH, 9 * VISION_WIDTH)
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"scale_factor": 3}
    config["vision_config"] |= {"image_size": 384, "patch_size": 14}
    pictures = {"size": {"longest_edge": 768}, "max_image_size": {"longest_edge": 384}}
    write_json_files(folder, {"config.json": config, "preprocessor_config.json": pictures})
    return folder


def convolve_patches(layers, config, pixels):
    """As transformers does it."""
    planes = op.unsqueeze(op.transpose(pixels, integers([2, 0, 1])), integers(0))
    kernel = floats(layers.tensor("patch_embedding.weight"))
    grid = op.convolution(planes, kernel, [config.patch_size] * 2, [0, 0], [0, 0], [1, 1])
    rows = op.transpose(op.reshape(grid, integers([1, config.hidden_size, -1]), False), integers([0, 2, 1]))
    return op.add(rows, floats(layers.tensor("position_embedding.weight") + layers.tensor("patch_embedding.bias")))


@pytest.mark.usefixtures("unsaturated_int8")
@pytest.mark.parametrize(("precision", "tolerance"), [("f32", 1e-4), ("int8-f32", 0.1)])
def test_a_tile_that_is_no_multiple_of_its_patch_embeds_as_by_a_convolution(model, monkeypatch, precision, tolerance):
    tile = np.random.default_rng(0).integers(0, 256, (384, 384, 3), np.uint8)
    got = Encoder(load_model(str(model)), Device("CPU", precision, threads=1)).encode(tile)
    monkeypatch.setattr(siglip, "_embed_patches", convolve_patches)
    wanted = Encoder(load_model(str(model)), Device("CPU", "f32", threads=1)).encode(tile)
    assert got.shape == (81, WIDTH) and np.linalg.norm(got - wanted) < tolerance * np.linalg.norm(wanted)


def test_such_a_model_answers_as_with_a_convolution(model, monkeypatch):
    got = Rig(model).answer(body := chat(image(1), "What is it?"))
    monkeypatch.setattr(siglip, "_embed_patches", convolve_patches)
    assert_same([got], [Rig(model).answer(body)])
    assert got["prefill_pool"]["items"][0]["tiles"] == 5
