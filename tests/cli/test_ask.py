"""`ask` and `cache`, in processes of their own."""

import json
import subprocess
import sys

import diskcache
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.processes import cli
from tests.support.samples import chat, drawing, image, read_table, write_pictures


@pytest.fixture(autouse=True)
def in_a_place_of_its_own(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PREFILL_POOL_MODEL", str(tiny_model))
    monkeypatch.setenv("PREFILL_POOL_PRECISION", "f32")
    monkeypatch.setenv("COLUMNS", "200")
    write_pictures(tmp_path / "photos", "a.png", "sub/b.png", "z.png")


def succeed(*arguments):
    result = cli(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def test_ask_resumes_and_a_new_question_in_a_new_process_encodes_nothing(tmp_path, alone, tiny_model):
    first = ["ask", "photos", "Which?", "Whose?", "--choices", "cat,dog", "-o", "first.csv"]
    succeed(*first, "--limit", 3)
    assert [row["file"] for row in read_table(tmp_path / "first.csv")] == ["a.png", "a.png", "sub/b.png"]
    drawing(9).save(tmp_path / "photos/a.png")
    assert "5 answered, 1 kept" in succeed(*first)
    assert [row["question"] for row in read_table(tmp_path / "first.csv")] == ["Which?", "Whose?"] * 3

    succeed("ask", "photos", "What else?", "--max-tokens", 3, "-o", "second.csv", "--stats", "stats.json")
    tiles = json.loads((tmp_path / "stats.json").read_text())["tiles"]
    assert (tiles["encoded"], tiles["disk_hits"]) == (0, 15)
    wanted = alone(*(chat(image(seed), "What else?") for seed in (9, 1, 2)))
    answers = [row["answer"].removeprefix("'") for row in read_table(tmp_path / "second.csv")]
    assert answers == [response["choices"][0]["message"]["content"].strip() for response in wanted]

    assert [str(tiny_model), "(f32)", "tile", "20"] in [
        row.split()[:4] for row in succeed("cache", "info").splitlines()
    ]
    assert "15 tiles, 0 encoded" in succeed("cache", "export", "photos", "-o", "all.safetensors")


LAUNCH_SPY = """
import sys, types
from prefill_pool.cli.main import app
sys.modules["ray"] = None  # importing it fails
sys.modules["prefill_pool.workers.client"] = types.SimpleNamespace(launch_pool=lambda *_: sys.exit(77))
app()
"""


@pytest.mark.parametrize(
    ("pictures", "flags", "takes_ray"), [(50, [], False), (51, [], True), (1, ["--no-in-process"], True)]
)
def test_ask_needs_no_ray_for_up_to_50_still_pictures(tmp_path, pictures, flags, takes_ray):
    folder = write_pictures(tmp_path / "many", *(f"{number}.png" for number in range(pictures)))
    (folder / "live photo.mov").write_text("It fails, since the model takes no video")
    arguments = ["ask", folder, "Which?", "--choices", "cat,dog", "--detail", "low", "-o", "a.csv", *flags]
    result = subprocess.run([sys.executable, "-c", LAUNCH_SPY, *arguments], capture_output=True, text=True)
    assert result.returncode == (77 if takes_ray else 1), result.stderr
    assert takes_ray or len(read_table(tmp_path / "a.csv")) == pictures + 1


def test_an_export_holds_what_a_worker_encodes_and_workers_reuse_it(tmp_path, new_rig):
    assert "10 tiles, 10 encoded" in succeed("cache", "export", "photos/a.png", "photos/sub", "-o", "e.safetensors")
    exported = load_file(tmp_path / "e.safetensors")
    assert exported.keys() == {"photos/a.png", "photos/sub/b.png"}
    cold, warm = new_rig(), new_rig(cache_dir=tmp_path / "cache/prefill-pool")
    [item] = cold.answer(chat(image(0)))["prefill_pool"]["items"]
    keys = cold.engine.tiles.store.get_tile_keys(cold.engine.tiles.producer.item_key("", item["hash"]))
    tiles = [cold.engine.tiles.store.get([key])[key].entry.tensor for key in keys]
    np.testing.assert_allclose(exported["photos/a.png"], np.concatenate(tiles), atol=1e-5)
    warm.answer(chat(image(0)))
    assert warm.media_reads == 0


def test_a_small_export_needs_no_ray():
    arguments = ["cache", "export", "photos", "-o", "e.safetensors"]
    assert subprocess.run([sys.executable, "-c", LAUNCH_SPY, *arguments]).returncode == 0


def test_clear_removes_only_our_entries_from_the_places_named(tmp_path, redis_server, new_rig):
    places = ["--redis", redis_server.url, "--cache-dir", "shared"]
    for place in (places, []):
        succeed("cache", "export", "photos/a.png", "-o", "e.safetensors", *place)
    rig = new_rig(redis=redis_server.client)
    rig.answer(chat(image(0), "Enough words to fill a block. " * 9))
    rig.engine.kv.flush()
    redis_server.client.set("theirs", 1)
    diskcache.Cache(tmp_path / "shared").set("tile:theirs", 1)
    tile_bytes = sum(map(redis_server.client.strlen, redis_server.client.keys("*:tile:*")))
    listed = succeed("cache", "info", *places)
    assert listed.count(f"{tile_bytes:,}") == 2 and listed.count(" kv ") == 1
    succeed("cache", "clear", *places)
    assert succeed("cache", "info", *places).count("empty") == 2 and "empty" not in succeed("cache", "info")
    assert redis_server.client.keys() == [b"theirs"] and list(diskcache.Cache(tmp_path / "shared")) == ["tile:theirs"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ask", "absent", "Q", "-o", "a.csv"], "no folder or file absent"),
        (["ask", "photos", "Q", "-o", "a.csv", "--stats", "a.csv"], "a file of its own"),
        (["cache", "export", "photos", "-o", "photos/a.png"], "must end in .safetensors"),
        (["cache", "export", "photos", "-o", "shards", "--shard-size", "big"], "a size such as"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause):
    result = cli(*arguments)
    assert result.returncode == 2 and cause in result.stderr and result.stderr.count("\n") == 1, result.stderr
