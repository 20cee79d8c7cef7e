"""`Pool.table` does what the command does, here and on a server."""

import logging
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from prefill_pool.api import Pool, RequestError, SetupError
from prefill_pool.cli.main import app
from tests.support.samples import assert_same, chat, drawing, image, write_pictures
from tests.support.server import KEY, ThreadServer

TOML = """
question = [
    {name = "kind", text = "{title}?", choices = ["cat", "dog"]},
    {text = "Round?", schema = {type = "boolean"}},
]
"""
COLUMNS = {"title": ["x", "y", "z"], "price": [1.5, None, 3.0], "photo": ["photos/a.png", "photos/b.png", "lost.png"]}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    with ThreadServer(tiny_model, tmp_path_factory.mktemp("server") / "state") as server:
        yield server


@pytest.fixture(scope="module", params=["here", "on a server"])
def pool(request, tiny_model, server):
    here = {"model": str(tiny_model), "precision": "f32", "in_process": True}
    with Pool(**here if request.param == "here" else {"server": server.url, "api_key": KEY}) as pool:
        yield pool


@pytest.fixture(autouse=True)
def among_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(write_pictures(tmp_path, "photos/a.png", "photos/b.png"))
    monkeypatch.setattr(logging.getLogger("prefill_pool"), "handlers", [])
    Path("q.toml").write_text(TOML)
    pq.write_table(pa.table(COLUMNS), "m.parquet")


def assert_equal(table, wanted):
    assert table.schema == wanted.schema
    assert table.to_pylist() == [pytest.approx(row, abs=1e-3) for row in wanted.to_pylist()]


@pytest.mark.parametrize(
    ("arguments", "source", "questions", "options"),
    [
        ("photos Red? Say --max-tokens 2 --system Hi", "photos", ["Red?", "Say"], {"max_tokens": 2, "system": "Hi"}),
        (
            "photos Red? --choices a,b --scores --agree 0.9",
            "photos",
            "Red?",
            {"choices": ["a", "b"], "scores": True, "agree": 0.9},
        ),
        ("m.parquet --questions q.toml --wide", Path("m.parquet"), "q.toml", {"wide": True}),
    ],
    ids=["free text", "choices", "manifest"],
)
def test_a_table_equals_the_commands(pool, tiny_model, arguments, source, questions, options):
    flags = ["-o", "command.parquet", "--model", str(tiny_model), "--precision", "f32"]
    CliRunner().invoke(app, ["ask", *arguments.split(), *flags], catch_exceptions=False)
    assert_equal(pool.table(source, questions, **options), wanted := pq.read_table("command.parquet"))
    assert_equal(pool.table(source, questions, output="own.parquet", **options), wanted)
    assert_equal(pq.read_table("own.parquet"), wanted)


def test_a_data_frame_is_a_manifest_and_pandas_keeps_its_index(pool):
    wanted = pool.table("m.parquet", "q.toml", wide=True).to_pylist()
    for frame in (pa.table(COLUMNS), pl.DataFrame(COLUMNS), pd.DataFrame(COLUMNS)):
        assert pool.table(frame, "q.toml", wide=True).to_pylist() == [pytest.approx(row, abs=1e-3) for row in wanted]
    frame = pd.DataFrame(COLUMNS | {"photo": [Path("photos/a.png").read_bytes()] * 3}, pd.RangeIndex(7, 10, name="sku"))
    labelled = pool.table(frame, {"name": "kind", "text": "{title}?", "choices": ["cat", "dog"]}, wide=True).to_pandas()
    pd.testing.assert_frame_equal(labelled[[*frame]], frame)
    assert labelled["kind"][7] == wanted[0]["kind"]
    for source, cause in [(pd.DataFrame({"photo": [drawing(0)]}), "cannot be read as an Arrow"), (5, "of type int")]:
        with pytest.raises(SetupError, match=cause):
            pool.table(source, "What?")


def test_single_requests_and_streams_take_local_media(pool, alone):
    assert_same([pool.answer(chat(image("photos/a.png")))], alone(chat(image(0))))
    with pytest.raises(RequestError, match=r"lost\.png"):
        pool.answer(chat(image("lost.png")))

    def one_file_written_anew():
        for seed in range(2):
            drawing(seed).save("frame.png")
            yield "frame.png"

    wanted = pool.table("photos", "Which?", choices=["cat", "dog"])["probability"].to_pylist()
    answers = pool.ask(one_file_written_anew(), "Which?", choices=["cat", "dog"])
    assert [answer.probability for answer in answers] == pytest.approx(wanted, abs=1e-3)


def test_a_server_has_its_own_settings_and_must_be_there(server):
    with pytest.raises(SetupError, match="workers does not go with"):
        Pool(server=server.url, api_key=KEY, workers=2)
    with pytest.raises(SetupError, match="401"):
        Pool(server=server.url, api_key="wrong")
