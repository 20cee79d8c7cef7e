"""`--agree` and `agree=`, with the engine in this process."""

import json
import logging
import pickle
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from prefill_pool.api import Pool, SetupError
from prefill_pool.cli.main import app
from prefill_pool.data.questions import Question
from prefill_pool.jobs.agreement.guarantee import Guarantee
from tests.support.clips import clip_bytes, footage
from tests.support.jobs import ask_here, pictured
from tests.support.samples import drawing, read_rows, read_table, write_pictures
from tests.support.server import ThreadServer
from tests.support.tiny_model import write_tiny_model

NAMES = [f"{number:02}.png" for number in range(56)]
ASKED = ["Which?", "--choices", "a,b", "--agree", "0.5"]


@pytest.fixture(scope="module", autouse=True)
def a_choice_may_be_lost():
    """To show that none is, so small a job would have to check every row."""
    with mock.patch("prefill_pool.jobs.agreement.guarantee._NEGLIGIBLE_SHARE", 1):
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its pictures take 1, 5 and 10 tiles."""
    folder = write_tiny_model(tmp_path_factory.mktemp("model"), takes_video=True)
    config = folder / "preprocessor_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"size": {"longest_edge": 96}}))
    return folder


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("photos"), *NAMES)


@pytest.fixture(scope="module")
def pool(model):
    with Pool(model=str(model), precision="f32", in_process=True) as pool:
        yield pool


@pytest.fixture(scope="module")
def expected(pool, photos):
    return list(pool.ask(photos, "Which?", choices=["a", "b"], agree=0.5))


@pytest.fixture(autouse=True)
def in_a_place_of_its_own(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("prefill_pool"), "handlers", [])
    for name, value in {"MODEL": model, "PRECISION": "f32", "IN_PROCESS": 1, "CACHE_DIR": tmp_path / "cache"}.items():
        monkeypatch.setenv(f"PREFILL_POOL_{name}", str(value))


def ask(*arguments, status=0):
    result = CliRunner().invoke(app, ["ask", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def assert_table(rows, answers):
    assert [(row["file"], row["answer"], row["detail"]) for row in rows] == [
        (answer.file, answer.answer, answer.detail) for answer in answers
    ]


def test_each_answer_is_that_of_a_plain_request_at_its_detail(pool, photos, expected):
    assert {"low", "high"} <= {answer.detail for answer in expected}
    for answer in expected:
        body = Question(text="Which?", choices=["a", "b"]).body(pictured(str(photos / answer.file)), answer.detail)
        scores = {it["choice"]: it["prob"] for it in pool.answer(body)["choices"][0]["choice_logprobs"]}
        assert answer.scores == pytest.approx(scores, abs=1e-3)
    assert pickle.loads(pickle.dumps(expected[0])).detail == expected[0].detail


def test_the_command_answers_as_a_program_does_and_a_stopped_run_asks_only_the_rest(photos, expected):
    def stop_in_the_third_round(progress):
        seen.append(progress)
        if sum(not each.left for each in seen) == 2 and progress.answered == 3:
            raise KeyboardInterrupt

    seen, question = [], Question(text="Which?", choices=["a", "b"])
    with pytest.raises(KeyboardInterrupt):
        ask_here(photos, [question], "out.csv", None, stop_in_the_third_round, guarantee=Guarantee(0.5, [{}]))
    said = ask(photos, *ASKED, "-o", "out.csv", "--stats", "stats.json")
    assert_table(read_table(Path("out.csv")), expected)
    stats = json.loads(Path("stats.json").read_text())
    saved = [row for rows in Path(".out.csv.ask").glob("rows*") for row in read_rows(rows)]
    assert stats["requests"]["completed"] == len(saved) - len(seen) > 0
    report = stats["agreement"]
    assert report["taken"] == sum(row["response"]["body"]["prefill_pool"]["items"][0]["tiles"] for row in saved)
    assert report["at_full_detail"] == 10 * len(NAMES) and report["bounds"][0] >= 0.5
    assert f"{report['at_full_detail'] - report['taken']} tiles saved" in said and "With 95% confidence" in said
    assert f"0 answered, {len(NAMES)} kept" in ask(photos, *ASKED, "-o", "out.csv")
    assert f"{report['items']['high']} kept" in ask(photos, *ASKED[:3], "-o", "out.csv")


def test_a_server_gives_the_same_table_and_is_not_asked_again(model, photos, expected, tmp_path):
    with ThreadServer(model, tmp_path / "state") as server:
        ask(photos, *ASKED, "-o", "out.jsonl", "--stats", "stats.json", *server.flags)
        assert_table(read_rows(Path("out.jsonl")), expected)
        completed = json.loads(Path("stats.json").read_text())["requests"]["completed"]
        assert "0 answered" in ask(photos, *ASKED, "-o", "out.jsonl", *server.flags)
        assert server.stats()["requests"]["completed"] == completed


def test_a_manifests_questions_share_each_rows_detail_and_a_bad_row_and_a_video_go_to_full(photos):
    Path("clip.mkv").write_bytes(clip_bytes(footage(2)))
    media = [*(photos / name for name in NAMES[:40]), "lost.png", "clip.mkv"]
    Path("m.csv").write_text("\n".join(["sku,photo", *(f"{sku},{name}" for sku, name in enumerate(media))]))
    said = ask("m.csv", "{sku}?", *ASKED[:-1], "0.5", "--wide", "--scores", "-o", "out.parquet", status=1)
    *rows, lost, clip = pq.read_table("out.parquet").to_pylist()
    assert list(clip)[5:11] == ["q1", "q1_probability", "q1_p_a", "q1_p_b", "q1_detail", "q2"]
    assert all(row["q1_detail"] == row["q2_detail"] for row in rows) and "low" in {row["q1_detail"] for row in rows}
    assert (lost["q1_detail"], clip["q1_detail"]) == (None, "high") and "lost.png" in lost["error"]
    assert "82 answered, 2 failed" in said and "Videos are answered at full detail" in said


def test_a_small_job_and_a_question_without_choices_run_at_full_detail_and_say_so(pool, photos, caplog):
    [answer] = pool.ask([("id", drawing(0))], "Say", max_tokens=1, agree=0.9)
    assert (answer.file, answer.detail) == ("id", "high") and "'Say' has no choices" in caplog.text
    said = ask(photos, *ASKED, "--limit", 2, "-o", "out.html")
    assert "too small to gain" in said and Path("out.html").read_text().count('"detail": "high"') == 2
    assert "%) [high detail]" in ask(photos / NAMES[0], *ASKED)


def test_a_dry_run_counts_full_detail_and_says_why(photos):
    said = ask(photos / NAMES[0], *ASKED, "--dry-run")
    assert "tiles     10," in said and "too small to gain" in said


def test_what_cannot_go_with_it_is_refused(pool, photos):
    assert "needs --agree" in ask(photos, *ASKED[:3], "--recall", "a=0.9", status=2)
    for recall, message in {"x=0.9": "none of the questions' choices", "a=90": "such as 0.9", "a": "Yes=0.9"}.items():
        assert message in ask(photos, *ASKED, "--recall", recall, status=2)
    for share in ("0", "95", "nan"):
        assert "such as 0.95" in ask(photos, *ASKED[:-1], share, status=2)
    with pytest.raises(SetupError, match=r"list\(media\)"):
        pool.ask(iter([]), "Which?", choices=["a", "b"], agree=0.9)
    assert list(pool.ask([], "Which?", choices=["a", "b"], agree=0.9)) == []
