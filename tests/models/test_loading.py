import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from prefill_pool.configs.errors import SetupError
from prefill_pool.media.pictures import Picture
from prefill_pool.models.checkpoint import Checkpoint
from prefill_pool.models.layout import Tiling
from prefill_pool.models.registry import load_model
from tests.support.samples import drawing, file_bytes
from tests.support.tiny_model import write_tiny_model


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda config: config.update(model_type="llava"), "'llava'"),
        (lambda config: config["text_config"].update(rope_scaling={"factor": 8}), "rope_scaling"),
    ],
)
def test_an_unsupported_model_is_told_the_supported_ones(tmp_path, change, cause):
    edit_config(write_tiny_model(tmp_path), change)
    with pytest.raises(SetupError, match=f"{cause}.*SmolVLM-500M-Instruct"):
        load_model(str(tmp_path))


def test_cut_weights_are_named(tmp_path):
    weights = write_tiny_model(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(SetupError, match=r"model\.safetensors"):
        load_model(str(tmp_path))


def test_each_digest_follows_its_own_half_of_the_model_however_it_is_sharded(tmp_path, tiny_model):
    weights = write_tiny_model(tmp_path) / "model.safetensors"
    tensors = load_file(weights)
    weights.unlink()
    shard_of = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    edit_config(tmp_path, lambda config: config["text_config"].update(rope_theta=5.0))
    before, after = load_model(str(tiny_model)).id, load_model(str(tmp_path)).id
    assert before.vision_digest == after.vision_digest and before.language_digest != after.language_digest


@given(st.integers(1, 700), st.integers(1, 700), st.booleans(), st.integers(1, 192))
def test_the_layout_from_the_header_has_a_place_for_each_tile(tiny_model, width, height, split, edge):
    model, tiling = load_model(str(tiny_model)), Tiling(split, edge)
    picture = Picture(file_bytes(drawing(0, (width, height))), "x")
    tiles = model.family.tiles(picture, tiling)
    pieces = model.tokenizer.special_pattern.split(model.family.layout(picture, tiling).text)
    assert [tile.shape for tile in tiles] == [(32, 32, 3)] * pieces.count("<image>")
    assert not "".join(pieces[::2]).strip()


def test_a_download_is_shown_and_files_that_are_here_are_not(tmp_path, monkeypatch, caplog):
    def hub(name, tqdm_class, **_):
        with tqdm_class(total=500_000_000, unit="B") as bar:
            bar.update(120_000_000 if name == "some/new" else 0)
        return tmp_path

    monkeypatch.setattr("prefill_pool.models.hub.snapshot_download", hub)
    monkeypatch.setattr("prefill_pool.models.hub._DownloadNotices._next_at_s", 0)
    for name, notices in [("some/old", []), ("some/new", ["Downloading the model: 120 of 500 MB"])]:
        Checkpoint.fetch(name, ["*"])
        assert caplog.messages == notices
