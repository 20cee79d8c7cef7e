"""`--agree` with a probe, on pictures of two kinds that the tiny model tells apart."""

import json
import logging
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from prefill_pool.api import Pool
from prefill_pool.cli.main import app
from tests.support.samples import read_rows
from tests.support.server import ThreadServer

PHOTOS = 320
ASKED = ["Which?", "--choices", "a,d", "--agree", "0.8"]


@pytest.fixture(scope="module", autouse=True)
def no_sentence_is_followed():
    """The tiny model would begin one for every picture, which takes ten times as long."""
    with mock.patch("prefill_pool.engine.classifier._UNEXPLAINED", 2):
        yield


@pytest.fixture(scope="module")
def pool(tiny_model, tiny_siglip):
    settings = {"precision": "f32", "in_process": True, "detail": "low"}
    with Pool(model=str(tiny_model), embedding_model=str(tiny_siglip), **settings) as pool:
        yield pool


@pytest.fixture(scope="module")
def photos(pool, tmp_path_factory):
    """Noisy fields of the two colours about which the model's answers differ most."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("photos")
    colours = random.integers(20, 236, (40, 3))
    answers = pool.ask([Image.new("RGB", (8, 8), tuple(it)) for it in colours], "Which?", choices=["a", "d"])
    two = colours[np.argsort([answer.scores["a"] / answer.scores["d"] for answer in answers])[[0, -1]]]
    for number in range(PHOTOS):
        pixels = two[int(number % 5 == 0)] + random.integers(-9, 9, (8, 8, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number:03}.png")
    return folder


@pytest.fixture(scope="module")
def expected(pool, photos):
    return pool.table(photos, "Which?", choices=["a", "d"], agree=0.8).to_pylist()


@pytest.fixture(autouse=True)
def in_a_place_of_its_own(tmp_path, monkeypatch, tiny_model, tiny_siglip):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("prefill_pool.storage.reader.is_settled", lambda *_: True)
    monkeypatch.setattr(logging.getLogger("prefill_pool"), "handlers", [])
    settings = {"MODEL": tiny_model, "EMBEDDING_MODEL": tiny_siglip, "PRECISION": "f32", "DETAIL": "low"}
    for name, value in (settings | {"IN_PROCESS": 1, "CACHE_DIR": tmp_path / "cache"}).items():
        monkeypatch.setenv(f"PREFILL_POOL_{name}", str(value))


def ask(*arguments):
    result = CliRunner().invoke(app, ["ask", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return " ".join(result.output.split())


def outline(rows):
    return [(row["file"], row["answer"], row["detail"]) for row in rows]


def test_the_probe_answers_most_rows_as_the_model_would(pool, photos, expected):
    plain = pool.table(photos, "Which?", choices=["a", "d"]).to_pylist()
    assert {row["answer"] for row in plain} == {"a", "d"} and {row["detail"] for row in expected} == {"probe", "low"}
    assert sum(row["detail"] == "probe" for row in expected) > PHOTOS / 2
    assert [row["answer"] for row in expected] == [row["answer"] for row in plain]


def test_a_stopped_job_ends_the_same_and_a_rerun_or_a_new_question_embeds_nothing(pool, photos, expected):
    def stop(progress):
        seen.append(progress)
        if len(seen) > 150:
            raise KeyboardInterrupt

    def stats_of(*arguments):
        said = ask(photos, *arguments, "--stats", "stats.json")
        return said, json.loads(Path("stats.json").read_text())

    seen = []
    with pytest.raises(KeyboardInterrupt):
        pool.table(photos, "Which?", choices=["a", "d"], agree=0.8, output="out.jsonl", on_progress=stop)
    said, stats = stats_of(*ASKED, "-o", "out.jsonl")
    assert outline(read_rows(Path("out.jsonl"))) == outline(expected)
    assert f"{stats['agreement']['items']['probe']} by the probe" in said and "a: 64 given, at most" in said
    _, stats = stats_of(*ASKED, "-o", "out.jsonl")
    assert outline(read_rows(Path("out.jsonl"))) == outline(expected) and not stats["tiles"]["encoded"]
    assert stats_of("Which??", *ASKED[1:], "-o", "other.html")[1]["agreement"]["embedded"] == 0


@pytest.mark.thorough
def test_a_server_gives_the_same_table(tiny_model, photos, expected, tmp_path):
    with ThreadServer(tiny_model, tmp_path / "state") as server:
        ask(photos, *ASKED, "-o", "out.jsonl", *server.flags)
    assert outline(read_rows(Path("out.jsonl"))) == outline(expected)


def test_a_recall_is_proved_for_its_choice(photos):
    ask(photos, *ASKED, "--recall", "A=0.9", "-o", "out.csv", "--stats", "stats.json")
    assert json.loads(Path("stats.json").read_text())["agreement"]["choices"][0]["a"]["recall"] >= 0.9


def test_a_dry_run_counts_the_vectors_that_are_missing(photos):
    assert f"{PHOTOS} embeddings" in ask(photos, *ASKED, "--dry-run")
    ask(photos, *ASKED, "-o", "out.csv")
    assert f"{PHOTOS} embeddings" not in ask(photos, *ASKED, "--dry-run")


def test_without_the_embedding_model_the_model_answers_all(photos):
    said = ask(photos, *ASKED, "--limit", 300, "--embedding-model", "/missing", "-o", "out.jsonl")
    assert "There is no probe" in said and {row["detail"] for row in read_rows(Path("out.jsonl"))} == {"low"}
