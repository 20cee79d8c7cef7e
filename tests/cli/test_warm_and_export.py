"""`cache warm` and `cache export`, in this process."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

from prefill_pool.cli.main import app
from prefill_pool.data.sinks import tensors as tensor_file
from prefill_pool.data.sinks.tensors import INDEX_NAME, Shards
from prefill_pool.jobs import encode
from prefill_pool.jobs import warm as warming
from tests.support.random_qwen import write_qwen3_vl
from tests.support.samples import drawing, write_pictures
from tests.support.server import ThreadServer

GOOD = ["photos/a.png", "photos/sub/b.png", "photos/z.png"]


@pytest.fixture(autouse=True)
def in_a_place_of_its_own(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PREFILL_POOL_MODEL", str(tiny_model))
    monkeypatch.setenv("PREFILL_POOL_PRECISION", "f32")
    write_pictures(tmp_path, *GOOD)


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def add_bad_files():
    Path("photos/empty.png").touch()
    Path("photos/cut.png").write_bytes(Path(GOOD[0]).read_bytes()[:200])


def as_bytes(tensors):
    return {name: (tensor.dtype, tensor.shape, tensor.tobytes()) for name, tensor in tensors.items()}


def read_shards(folder):
    places = json.loads(Path(folder, INDEX_NAME).read_text())["weight_map"]
    return {name: load_file(Path(folder, shard))[name] for name, shard in places.items()}


def test_warm_names_bad_files_and_leaves_ask_nothing_to_encode():
    add_bad_files()
    said = command("cache", "warm", "photos", "--stats", "stats.json", status=1)
    assert "cut.png" in said and "empty.png" in said and "15 tiles, 15 encoded" in said and "holds 3 of 3" in said
    stats = json.loads(Path("stats.json").read_text())
    assert (stats["requests"]["completed"], stats["requests"]["failed"], stats["tiles"]["encoded"]) == (3, 2, 15)
    assert "15 tiles, 0 encoded" in command("ask", *GOOD, "Which?", "--choices", "cat,dog")


def test_a_rerun_encodes_just_what_redis_has_lost(redis_server):
    warm = ["cache", "warm", "photos", "--redis", redis_server.url]
    assert "Redis holds 3 of 3" in command(*warm)
    redis_server.client.delete(*redis_server.client.keys("*:tile:*")[:2])
    assert "15 tiles, 2 encoded" in command(*warm)


def test_a_redis_that_refuses_is_never_called_warm(redis_server, monkeypatch):
    def fill_redis_first(*arguments):
        redis_server.client.config_set("maxmemory-policy", "noeviction", "maxmemory", 1)
        return encode.encode(*arguments)

    monkeypatch.setattr(warming, "encode", fill_redis_first)
    monkeypatch.setattr(encode, "_CACHE_WAITS_S", (0,))
    assert "not warm: Redis did not keep" in command("cache", "warm", "photos", "--redis", redis_server.url, status=2)


def test_a_cache_that_is_too_small_is_never_called_warm(monkeypatch):
    write_pictures(Path("many"), *(f"{number}.png" for number in range(50)))
    monkeypatch.setenv("PREFILL_POOL_DISK_CACHE_BYTES", "300KB")
    said = command("cache", "warm", "many", status=1)
    assert "These items need about" in said and "Not warm" in said and "PREFILL_POOL_DISK_CACHE_BYTES" in said


def test_a_server_is_warmed(tiny_model, tmp_path):
    add_bad_files()
    with ThreadServer(tiny_model, tmp_path / "state") as server:
        said = command("cache", "warm", "photos", *server.flags, "--stats", "stats.json", status=1)
        assert "cut.png" in said and "empty.png" in said and "holds 3 of" in said
        assert json.loads(Path("stats.json").read_text())["tiles"]["encoded"] == 15
        assert "15 tiles, 0 encoded" in command("ask", *GOOD, "Which?", "--choices", "cat,dog", *server.flags)


def test_a_server_that_keeps_nothing_is_never_called_warm(tiny_model, tmp_path):
    with ThreadServer(tiny_model, tmp_path / "state", memory_cache_bytes=0) as server:
        assert "Not warm: the pool holds 0 of" in command("cache", "warm", "photos", *server.flags, status=1)


def test_shards_hold_what_one_file_does_and_replace_only_our_own_files():
    add_bad_files()
    assert "3 exported, 2 failed" in command("cache", "export", "photos", "-o", "one.safetensors", status=1)
    assert sorted(whole := load_file("one.safetensors")) == GOOD
    cap = Path("one.safetensors").stat().st_size - 1
    command("cache", "export", *GOOD, "-o", "shards", "--shard-size", cap)
    assert as_bytes(read_shards("shards")) == as_bytes(whole)
    assert [shard.stat().st_size <= cap for shard in Path("shards").glob("*.safetensors")] == [True, True]

    Path("shards/model-00001.safetensors").write_text("theirs")
    command("cache", "export", GOOD[2], "-o", "shards")
    assert "nothing was written" in command("cache", "export", "photos/empty.png", "-o", "shards", status=2)
    assert as_bytes(read_shards("shards")) == as_bytes({GOOD[2]: whole[GOOD[2]]})
    assert len(list(Path("shards").iterdir())) == 3 and Path("shards/model-00001.safetensors").read_text() == "theirs"

    Path("shards", INDEX_NAME).write_text("{}")
    assert "name another folder" in command("cache", "export", *GOOD, "-o", "shards", status=2)
    assert Path("shards", INDEX_NAME).read_text() == "{}"


@pytest.mark.parametrize("output", ["one.safetensors", "shards"])
def test_an_export_stays_whole_while_some_of_its_pictures_are_away(output):
    def tensors():
        return as_bytes(read_shards(output) if output == "shards" else load_file(output))

    Path("m.csv").write_text("\n".join(["photo", *GOOD]))
    command("cache", "export", "m.csv", "-o", output)
    before = tensors()
    Path(GOOD[0]).unlink()
    assert f"left as it is, since it has 1 items that fail now, such as {GOOD[0]}" in command(
        "cache", "export", "m.csv", "-o", output, status=2
    )
    assert tensors() == before and len(before) == 3


def test_an_unfinished_export_keeps_others_out_and_leaves_no_shard():
    shards = Shards(Path("shards"), {}, 1)
    for name in "abc":
        shards.add({name: np.zeros((1, 2), np.float32)})
    assert "another export" in command("cache", "export", *GOOD, "-o", "shards", status=2)
    assert len(list(Path("shards").iterdir())) == 2
    shards.close()
    assert not list(Path("shards").iterdir())


@pytest.mark.parametrize("limit", [100, 300])  # One is known at the start, and the other is met on the way.
def test_names_past_the_limit_of_a_header_need_shards(monkeypatch, tiny_model, limit):
    room = len(str(tiny_model)) if limit > 100 else 0
    monkeypatch.setattr(tensor_file, "MAX_HEADER_BYTES", limit + room)
    Path("out.safetensors").write_text("earlier")
    assert "give a folder" in command("cache", "export", "photos", "-o", "out.safetensors", status=2)
    assert Path("out.safetensors").read_text() == "earlier"
    if room:
        command("cache", "export", "photos", "-o", "shards")
        assert list(read_shards("shards")) == GOOD


def test_the_last_row_with_a_name_has_it_and_another_picture_under_it_is_reported():
    rows = [("x.png", GOOD[0]), ("y.png", GOOD[1]), ("x.png", GOOD[2]), ("y.png", GOOD[1]), ("__metadata__", GOOD[0])]
    photos = [{"path": name, "bytes": Path(file).read_bytes()} for name, file in rows]
    pq.write_table(pa.table({"photo": photos}), "rows.parquet")
    said = command("cache", "export", "rows.parquet", "--media-column", "photo", "-o", "rows.safetensors", status=1)
    assert "2 exported, 2 failed" in said and "x.png: a later row" in said
    command("cache", "export", "photos", "-o", "files.safetensors")
    files = load_file("files.safetensors")
    assert as_bytes(load_file("rows.safetensors")) == as_bytes({"x.png": files[GOOD[2]], "y.png": files[GOOD[1]]})


def test_pages_are_chosen():
    drawing(0).save("scan.tif", save_all=True, append_images=[drawing(1), drawing(2)])
    assert "10 tiles, 10 encoded" in command("cache", "warm", "scan.tif", "--pages", "2-3")
    assert "5 tiles, 0 encoded" in command("cache", "export", "scan.tif", "--pages", 3, "-o", "page.safetensors")
    assert list(load_file("page.safetensors")) == ["scan.tif#page=3"]


def test_a_qwen_export_has_what_its_decoder_needs(tmp_path):
    command("cache", "export", GOOD[0], "-o", "e.safetensors", "--model", write_qwen3_vl(tmp_path / "qwen"))
    tensors = {name.removeprefix(GOOD[0]): tensor for name, tensor in load_file("e.safetensors").items()}
    assert tensors.keys() == {"", ":deepstack", ":image_grid_thw"}
    assert tensors[":deepstack"].shape[1:] == tensors[""].shape
    assert tensors[":image_grid_thw"].dtype == np.int64 and tensors[":image_grid_thw"].prod() == 4 * len(tensors[""])
