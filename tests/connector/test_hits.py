"""The connector's side in vLLM's scheduler, against entries that the engine wrote."""

import json
import shutil
import threading
from typing import get_args

import fakeredis
import numpy as np
import pytest
import redis
from ml_dtypes import bfloat16
from safetensors.numpy import load_file, save_file

from prefill_pool.cache import store
from prefill_pool.cache.schema.description import ENCODER_TENSORS
from prefill_pool.cache.schema.keys import NAMESPACE, kind_and_producer
from prefill_pool.configs.settings import Precision
from prefill_pool.kernels.library import usable_builds
from prefill_pool.media.pictures import Picture
from prefill_pool.models.layout import Tiling
from prefill_pool.models.registry import load_model
from prefill_pool_vllm import embeddings, served
from tests.connector.stand_ins import TOKENS, Engine, vllm_config
from tests.support.odd_pictures import png_chunk, with_chunks
from tests.support.profiles import CYAN_PRINTS_RED, SRGB, SWAPPED
from tests.support.samples import chat, drawing, file_bytes, image
from tests.support.tiny_model import write_tiny_model


def empty_redis():
    return fakeredis.FakeRedis(server=fakeredis.FakeServer())


@pytest.fixture(scope="module")
def pool(new_rig):
    rig = new_rig()
    rig.together(chat(image(1)), chat(image(2)), chat(image(3), cache_salt="ours"))
    return rig


@pytest.fixture
def filled(pool):
    client = empty_redis()
    client.mset({key: pool.redis.get(key) for key in pool.redis.keys("*") if pool.redis.type(key) == b"string"})
    return client


@pytest.fixture
def engine(tiny_model, filled):
    return Engine(tiny_model, filled)


def test_a_hit_is_what_the_encoder_makes_of_that_picture(pool, engine):
    for seed in (1, 2):
        tiles = pool.model.family.tiles(Picture(file_bytes(drawing(seed)), ""), Tiling(True, 64))
        wanted = np.concatenate([pool.engine.tiles.encoder.encode(tile) for tile in tiles])
        np.testing.assert_array_equal(engine.load(engine.uuid(seed)), wanted)
    assert engine.load(engine.uuid(4)) is None


def test_what_the_pool_decodes_otherwise_than_pillow_is_a_miss(new_rig, tiny_model):
    png, jpeg = file_bytes(drawing(1)), file_bytes(drawing(1), "JPEG")
    alike = [file_bytes(drawing(1), format, icc_profile=SRGB) for format in ("JPEG", "PNG", "WEBP")] + [
        jpeg + bytes(99)
    ]
    unlike = [file_bytes(drawing(1), format, icc_profile=SWAPPED) for format in ("JPEG", "PNG", "WEBP")]
    unlike += [
        file_bytes(drawing(1).convert("CMYK"), "JPEG", icc_profile=CYAN_PRINTS_RED),
        with_chunks(png, png_chunk(b"cICP", bytes([12, 13, 0, 1]))),
        with_chunks(png, png_chunk(b"gAMA", (100_000).to_bytes(4))),
        jpeg[:-2] + bytes(99),
    ]
    (rig := new_rig()).together(*(chat(image(file), max_tokens=1) for file in alike + unlike))
    engine = Engine(tiny_model, rig.redis)
    assert [engine.has(engine.uuid(file)) for file in alike + unlike] == [True] * len(alike) + [False] * len(unlike)


def test_shards_of_any_type_and_a_hub_id_give_the_pools_digest(tiny_model, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_model, tmp_path / "copy")
    tensors = {name: tensor.astype(bfloat16) for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.vision_model.position_ids"] = np.arange(4)
    shard_of = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    monkeypatch.setattr(served, "snapshot_download", lambda *_, **__: folder)
    traits = served.Served(vllm_config("some/model")).acceptable_traits()[0]
    assert traits["the digest of the encoder's weights"] == load_model(str(folder)).weights.digest(
        ENCODER_TENSORS, None
    )


def test_every_precision_of_a_pool_can_be_asked_for():
    assert get_args(served.Precision) == get_args(Precision)


def test_salts_do_not_meet(engine):
    ours = engine.uuid(3, cache_salt="ours")
    assert engine.has(ours, "ours") and not engine.has(ours) and not engine.has(ours, "theirs")
    assert engine.uuid(3) != ours and not engine.has(engine.uuid(3))
    assert not engine.has(engine.uuid(1, cache_salt="ours"), "ours")


def test_only_the_middlewares_uuid_is_a_hit(engine, filled):
    ticket = engine.uuid(1)
    assert engine.has(ticket) and engine.has(f"uuid:{ticket}")
    item_keys = [key.decode().removeprefix(NAMESPACE) for key in filled.keys("*:item:*")]
    for other in [ticket[:-64] + "0" * 64, ticket[:-64] + engine.uuid(2)[-64:], f"lora:{ticket}", "", *item_keys]:
        assert engine.load(other) is None


def test_another_number_of_tokens_is_a_miss_even_after_a_hit(engine):
    assert engine.has(engine.uuid(1))
    assert engine.load(engine.uuid(1), tokens=TOKENS - 16) is None


@pytest.mark.parametrize("harm", [lambda value: None, lambda value: value[:-1] + bytes([value[-1] ^ 1])])
def test_the_loss_of_any_entry_costs_one_hit(engine, filled, harm):
    tickets = [(engine.uuid(1), None), (engine.uuid(2), None), (engine.uuid(3, cache_salt="ours"), "ours")]
    keys = filled.keys("*:item:*") + filled.keys("*:tile:*")
    assert len(keys) == 18
    for key in keys:
        value = filled.getdel(key)
        if harmed := harm(value):
            filled.set(key, harmed)
        assert sum(engine.load(ticket, salt=salt) is None for ticket, salt in tickets) == 1
        filled.set(key, value)


def test_a_hit_outlives_redis_while_it_waits_for_room_and_no_longer(engine, filled):
    ticket = engine.uuid(1)
    assert engine.has(ticket)
    filled.flushall()
    for _ in range(3):
        assert engine.loads.end_step() == {} and engine.has(ticket)
    assert len(engine.load(ticket)) == TOKENS
    assert engine.load(ticket) is None


def test_a_hit_that_is_no_longer_asked_for_is_let_go(engine, filled):
    assert engine.has(engine.uuid(1))
    filled.flushall()
    assert engine.loads.end_step() == engine.loads.end_step() == {}
    assert not engine.has(engine.uuid(1))


@pytest.mark.parametrize("fault", ["dead", "frozen"])
def test_a_lost_redis_is_waited_for_once(tiny_model, filled, monkeypatch, fault):
    monkeypatch.setattr(embeddings, "PATIENCE_S", 0.2)
    engine, lookups, thaw = Engine(tiny_model, filled), [], threading.Event()

    def get(keys):
        lookups.extend(key for key in keys if key.startswith("item:"))
        thaw.wait(20 if fault == "frozen" else 0)
        raise redis.ConnectionError

    engine.reader.get = get
    assert [engine.load(engine.uuid(1)) for _ in range(5)] == [None] * 5 and len(lookups) == 1
    thaw.set()


def test_a_pool_that_comes_later_is_found_and_then_remembered(tiny_model, filled, monkeypatch):
    monkeypatch.setattr(embeddings, "SEARCH_INTERVAL_S", 0)
    labels = {key: filled.getdel(key) for key in filled.keys("*:label:encoder:*")}
    assert [kind_and_producer(key.decode().removeprefix(NAMESPACE)) for key in labels] == [("label", "")] * 2
    engine = Engine(tiny_model, filled, dtype="torch.bfloat16")
    assert engine.load(engine.uuid(1)) is None
    filled.mset(labels)
    assert engine.load(engine.uuid(1)) is not None
    filled.delete(*labels)
    assert engine.load(engine.uuid(2)) is not None


def test_a_pool_at_work_publishes_again_what_redis_lost(new_rig, tiny_model, monkeypatch):
    monkeypatch.setattr(store, "_REPUBLISH_INTERVAL_S", 0)
    rig = new_rig()
    rig.redis.flushall()
    rig.answer(chat(image(1)))
    engine = Engine(tiny_model, rig.redis)
    assert engine.has(engine.uuid(1))


def test_int8_weights_serve_only_where_they_are_asked_for(new_rig, tiny_model, filled):
    new_rig(filled, weights="int8").answer(chat(image(4)))
    plain, int8 = Engine(tiny_model, filled), Engine(tiny_model, filled, options={"weights": "int8"})
    assert [plain.has(plain.uuid(seed)) for seed in (1, 4)] == [True, False]
    assert [int8.has(int8.uuid(seed)) for seed in (1, 4)] == [False, True]


@pytest.mark.skipif(not usable_builds(), reason="needs our kernels")
def test_a_pool_in_int16_serves_by_default(new_rig, tiny_model, engine):
    (rig := new_rig(precision="int16")).answer(chat(image(1)))
    beside = Engine(tiny_model, rig.redis)
    np.testing.assert_allclose(beside.load(beside.uuid(1)), engine.load(engine.uuid(1)), atol=0.02)


def test_other_weights_are_refused(tmp_path, filled):
    with pytest.raises(ValueError, match=r"serves: the digest of the encoder's weights is [^;]*$"):
        Engine(write_tiny_model(tmp_path, seed=1), filled)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"image_mean": [0, 0, 0]}, r"preprocessing.image_mean is \[0.4,0.5,0.6\] in the pool and \[0,0,0\] here"),
        ({"do_image_splitting": False}, "tiling.split is true in the pool and false here"),
    ],
)
def test_other_preprocessing_is_refused(tiny_model, tmp_path, filled, change, named):
    file = shutil.copytree(tiny_model, tmp_path / "copy") / "preprocessor_config.json"
    Engine(file.parent, filled)
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ValueError, match=named):
        Engine(file.parent, filled)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"options": {"precisions": ["bf16"]}}, 'precision is "f32" in the pool and "bf16" here'),
        ({"options": {"url": ""}}, r"url\s+Extra inputs"),
        ({"role": "ec_both"}, "ec_consumer"),
        ({"model_type": "qwen3_vl"}, "not qwen3_vl"),
        ({"processor_options": {"do_image_splitting": False}}, "--mm-processor-kwargs"),
        ({"quantization": "fp8"}, "--quantization"),
    ],
)
def test_what_cannot_be_served_is_refused(tiny_model, filled, config, named):
    with pytest.raises(ValueError, match=named):
        Engine(tiny_model, filled, **config)
