"""`embed`, `search` and the embedding model's route, with the engine in this process."""

import json
import logging
import re
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import openai
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from typer.testing import CliRunner

from prefill_pool.api import Pool, RequestError, SetupError
from prefill_pool.cli.main import app
from prefill_pool.storage.origins import FileOrigin
from tests.support.clips import LOSSLESS, clip_bytes, footage
from tests.support.samples import drawing, file_bytes, image, read_rows, read_table, write_pictures
from tests.support.server import KEY, ThreadServer
from tests.support.tiny_siglip import WIDTH, write_tiny_siglip

NAMES = [f"{number}.png" for number in range(7)]


@pytest.fixture(scope="module")
def pool(tiny_model, tiny_siglip):
    with Pool(model=str(tiny_model), embedding_model=str(tiny_siglip), precision="f32", in_process=True) as pool:
        yield pool


@pytest.fixture(scope="module")
def vectors_of(pool, tiny_siglip):
    """Each by a request of its own, with nothing from any cache."""

    def vector_of(given):
        body = {"model": str(tiny_siglip), "input": [given], "cache_salt": "alone"}
        return pool.answer(body, "/v1/embeddings")["data"][0]["embedding"]

    return lambda *inputs: np.array([vector_of(it if isinstance(it, str) else image(it)) for it in inputs])


@pytest.fixture(autouse=True)
def among_photos(tmp_path, monkeypatch, tiny_siglip):
    """The main model is missing, since these commands must never load it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("prefill_pool.storage.reader.is_settled", lambda *_: True)
    monkeypatch.setattr("prefill_pool.jobs.vectors._MAX_ROWS_AT_ONCE", 3)
    monkeypatch.setattr(logging.getLogger("prefill_pool"), "handlers", [])
    settings = {
        "MODEL": "/missing",
        "EMBEDDING_MODEL": tiny_siglip,
        "PRECISION": "f32",
        "CACHE_DIR": tmp_path / "cache",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"PREFILL_POOL_{name}", str(value))
    write_pictures(Path("photos"), *NAMES)


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def ranking(rows):
    return [(row["file"], pytest.approx(float(row["score"]), abs=1e-4)) for row in rows]


def assert_embedded(table, wanted):
    np.testing.assert_allclose(table["embedding"].to_pylist(), wanted, atol=1e-5)


def test_embed_keeps_a_manifests_columns_and_gives_a_bad_row_an_error_and_no_vector(vectors_of):
    Path("m.csv").write_text("sku,photo\n007,photos/1.png\n8,lost.png\n9,photos/0.png\n")
    assert "1 failed" in command("embed", "m.csv", "-o", "out.parquet", status=1)
    table = pq.read_table("out.parquet")
    assert table.column_names == ["sku", "photo", "embedding", "error"] and table["sku"][0].as_py() == "007"
    assert table.schema.field("embedding").type == pa.list_(pa.float32(), WIDTH)
    assert_embedded(table.take([0, 2]), wanted := vectors_of(1, 0))
    assert table["embedding"][1].as_py() is None and "lost.png" in table["error"][1].as_py()
    command("embed", "m.csv", "-o", "out.jsonl", status=1)
    command("embed", "m.csv", "-o", "out.csv", status=1)
    for vector in read_rows(Path("out.jsonl"))[0]["embedding"], json.loads(read_table(Path("out.csv"))[0]["embedding"]):
        np.testing.assert_allclose(vector, wanted[0], atol=1e-5)


@pytest.mark.parametrize("query", [["A Cat"], ["--like", "photos/4.png"]])
def test_search_ranks_by_the_cosine_into_every_sink(query, vectors_of, pool):
    scores = vectors_of(*range(7)) @ vectors_of("a cat" if len(query) == 1 else 4)[0]
    wanted = [(NAMES[place], scores[place]) for place in np.argsort(-scores)[:4]]
    for ending in ("csv", "jsonl", "parquet", "html"):
        command("search", "photos", *query, "--top", 4, "-o", f"out.{ending}")
    for rows in read_table(Path("out.csv")), read_rows(Path("out.jsonl")), pq.read_table("out.parquet").to_pylist():
        assert ranking(rows) == wanted
    for text in Path("out.html").read_text(), command("search", "photos", *query, "--top", 4):
        shown = re.findall(r'(?:^| |"file": ")(\d\.png)', text.replace("like 4.png", ""), re.MULTILINE)
        assert list(dict.fromkeys(shown)) == [name for name, _ in wanted]
    given = {"text": "A Cat"} if len(query) == 1 else {"like": drawing(4)}
    assert ranking(pool.search("photos", top=4, **given).to_pylist()) == wanted


def test_a_second_search_reads_only_what_has_changed(monkeypatch):
    def search(output, *flags):
        read.clear()
        said = command("search", "photos", "a cat", "-o", output, *flags)
        return said, ranking(read_table(Path(output)))

    def note(origin, *arguments, original=FileOrigin.read):
        read.append(origin)
        return original(origin, *arguments)

    read = []
    monkeypatch.setattr(FileOrigin, "read", note)
    drawing(8).save("photos/pages.tif", save_all=True, append_images=[drawing(9)])
    assert "9 read, 0 unchanged" in search("out.csv")[0]
    assert "0 read, 9 unchanged" in search("out.csv")[0] and not read
    drawing(20).save("photos/2.png")
    said, rows = search("out.csv")
    assert "1 read, 8 unchanged" in said and rows == search("fresh.csv", "--cache-dir", "other")[1]


def test_another_models_vectors_and_damaged_ones_are_never_used(vectors_of):
    command("embed", "photos", "-o", "other.parquet", "--embedding-model", write_tiny_siglip(Path("other"), seed=1))
    for damage in ("SELECT 1", "UPDATE vectors SET value = zeroblob(length(value))", None):
        if damage:
            with sqlite3.connect("cache/vectors.sqlite") as database:
                database.execute(damage)
            database.close()
        else:
            Path("cache/vectors.sqlite").write_text("no database")
        assert "7 read" in command("embed", "photos", "-o", "out.parquet")
        assert_embedded(pq.read_table("out.parquet"), vectors_of(*range(7)))


def test_a_file_that_is_gone_or_broken_is_left_out_and_named():
    Path("m.csv").write_text("\n".join(["photo", *(f"photos/{name}" for name in NAMES)]))
    command("search", "m.csv", "a cat")
    Path("photos/0.png").unlink()
    Path("photos/1.png").write_text("no picture")
    said = command("search", "m.csv", "a cat", "-o", "out.csv", status=1)
    assert "2 failed" in said and "0.png" in said
    assert sorted(row["photo"] for row in read_table(Path("out.csv"))) == [f"photos/{name}" for name in NAMES[2:]]


def test_the_table_of_embed_is_a_source(pool):
    shutil.copytree("photos", "elsewhere/deep")
    command("embed", "elsewhere/deep", "-o", "vectors.parquet")
    found = pool.search("vectors.parquet", "a cat")
    assert found["score"].to_pylist() == pytest.approx(pool.search("photos", "a cat")["score"].to_pylist(), abs=1e-5)


def test_a_video_has_the_mean_of_its_frames_and_bytes_in_a_frame_need_no_file(pool, vectors_of):
    [frame] = footage(1)
    Path("still.mkv").write_bytes(clip_bytes([frame] * 3, **LOSSLESS))
    assert_embedded(pool.embed("still.mkv"), vectors_of(Image.fromarray(np.asarray(frame))))
    assert_embedded(pool.embed(pa.table({"image": [file_bytes(drawing(3))]})), vectors_of(3))


def test_a_server_gives_the_same_and_serves_openais_client(tiny_model, tiny_siglip, vectors_of, tmp_path):
    with ThreadServer(tiny_model, tmp_path / "state") as server, Pool(server=server.url, api_key=KEY) as there:
        assert_embedded(there.embed("photos"), vectors_of(*range(7)))
        assert "0 read, 7 unchanged" in command("search", "photos", "a cat")
        assert there.search("photos", like="photos/3.png", top=1)["file"].to_pylist() == ["3.png"]
        response = server.openai.embeddings.create(model=tiny_siglip.name, input=["a cat", "a dog"])
        np.testing.assert_allclose([it.embedding for it in response.data], vectors_of("a cat", "a dog"), atol=1e-5)
        with pytest.raises(openai.APIStatusError):  # Its operator has allowed no folder.
            server.openai.embeddings.create(model=tiny_siglip.name, input=[image(tmp_path / "photos/0.png")])


def test_workers_of_either_kind_encode_a_picture_once(new_pool, tiny_model, tiny_siglip, vectors_of):
    with new_pool(model=str(tiny_model)) as pool:
        assert_embedded(pool.embed("photos"), vectors_of(*range(7)))
        shutil.copytree("photos", "copies")
        assert pool.search("copies", like="photos/5.png", top=1)["file"].to_pylist() == ["5.png"]
        assert pool.search("copies", "a cat").num_rows == 7 and pool.stats()["tiles"]["encoded"] == 7


def test_mistakes_are_named(pool, tiny_model, tiny_siglip):
    assert "or else --like" in command("search", "photos", status=2)
    assert "or else --like" in command("search", "photos", "a cat", "--like", "photos/0.png", status=2)
    assert "in quotes" in command("search", "photos", "a", "cat", status=2)
    assert "lost.png" in command("search", "photos", "--like", "lost.png", status=2)
    assert "24 tokens" in command("search", "photos", "word " * 10, status=2)
    assert ".parquet" in command("embed", "photos", "-o", "out.html", status=2)
    assert "SigLIP" in command("embed", "photos", "-o", "out.csv", "--embedding-model", tiny_model, status=2)
    with pytest.raises(SetupError, match="at least 1"):
        pool.search("photos", "a cat", top=0)
    with pytest.raises(RequestError, match="no token ids"):
        pool.answer({"model": str(tiny_siglip), "input": [[1, 2]], "own_token_ids": True}, "/v1/embeddings")
