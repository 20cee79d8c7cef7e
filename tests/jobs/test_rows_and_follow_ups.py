"""Samples, several pictures, segments, examples and follow-ups: each equals its request alone, here and on a server."""

import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from prefill_pool.api import AskStage, Pool, SetupError
from prefill_pool.cli.main import app
from prefill_pool.storage.video_files import VideoFile
from tests.support.clips import LOSSLESS, clip_bytes, footage, video
from tests.support.documents import numbered_pdf
from tests.support.samples import drawing, file_bytes, image, read_table, write_pictures
from tests.support.server import KEY, ThreadServer
from tests.support.tiny_model import write_tiny_model

NAMES = [f"{number}.png" for number in range(8)]
SAY = {"name": "say", "text": "Say", "max_tokens": 3}
FLAG = {"name": "flag", "text": "Is it?", "schema": {"type": "boolean"}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_tiny_model(tmp_path_factory.mktemp("video"), takes_video=True))


@pytest.fixture(scope="module")
def here(model):
    with Pool(model=model, precision="f32", detail="low", in_process=True) as pool:
        yield pool


@pytest.fixture(scope="module", params=["here", "server"])
def pool(request, here, model, tmp_path_factory):
    if request.param == "here":
        yield here
        return
    server = ThreadServer(model, tmp_path_factory.mktemp("state"))
    with server, Pool(server=server.url, api_key=KEY, detail="low") as pool:
        yield pool


@pytest.fixture(autouse=True)
def among_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(write_pictures(tmp_path, *(f"photos/{name}" for name in NAMES)))
    monkeypatch.setattr("prefill_pool.storage.reader.is_settled", lambda *_: True)


@pytest.fixture
def said(here):
    """The answer to a chat of these turns, with nothing from any cache."""

    def said(*turns):
        parts = [[{"type": "text", "text": it} if isinstance(it, str) else it for it in turn] for turn in turns]
        messages = [{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(parts)]
        body = {"messages": messages, "max_tokens": 3, "cache_salt": os.urandom(8).hex()}
        return here.answer(body)["choices"][0]["message"]["content"].strip()

    return said


def photo(name):
    return image(Path("photos", name))


def run(pool, *arguments, **options):
    """The rows, and the last progress."""
    shown = []
    return pool.table(*arguments, on_progress=shown.append, **options).to_pylist(), shown[-1]


def test_a_sample_is_seeded_lies_within_a_larger_one_and_the_full_job_reuses_it(pool):
    small, large = (pool.table("photos", SAY, sample=count, output="a.csv")["file"].to_pylist() for count in (3, 5))
    assert len(small) == 3 and set(small) < set(large) and large == sorted(large) != NAMES[:5]
    rows, progress = run(pool, "photos", SAY, output="a.csv")
    assert (len(rows), progress.kept, progress.answered) == (8, 5, 3)
    assert len(pool.table("photos", SAY, sample=99)) == 8


def test_several_pictures_come_in_order_from_columns_or_a_list(pool, said):
    wanted = [said([photo(one), photo(other), "Say"]) for one, other in (NAMES[:2], NAMES[1::-1])]
    assert wanted[0] != wanted[1]
    Path("photos/m.csv").write_text("before,after\n0.png,1.png\n1.png,0.png\n2.png,\n3.png,lost.png")
    with pytest.raises(SetupError, match="repeat that for several pictures"):
        pool.table("photos/m.csv", SAY)
    rows, _ = run(pool, "photos/m.csv", SAY, media_column=["before", "after"], output="pairs.csv")
    assert [row["answer"] for row in rows] == [*wanted, None, None] and rows[0]["file"] == "0.png + 1.png"
    assert rows[2]["error"] == "its after is empty" and rows[3]["error"].startswith("cannot read lost.png:")
    assert pool.table("pairs.csv", SAY, wide=True)["say"].to_pylist()[:2] == wanted

    structs = [[{"bytes": Path("photos", name).read_bytes(), "path": None} for name in NAMES[:2]]]
    pq.write_table(pa.table({"tags": [["x", "y"]], "views": structs}), "m.parquet")
    Path("photos/lists.csv").write_text("""views\n"[""0.png"", ""1.png""]"\n"['0.png', '1.png']"\n['0.png' '1.png']""")
    assert pool.table(["m.parquet", "photos/lists.csv"], SAY)["answer"].to_pylist() == wanted[:1] * 4


def test_a_long_video_gives_a_row_a_segment_and_a_rerun_reads_nothing(pool, said, monkeypatch):
    frames = footage(30)
    Path("clips").mkdir()
    Path("clips/long.mkv").write_bytes(clip_bytes(frames, **LOSSLESS))
    Path("clips/short.mkv").write_bytes(clip_bytes(frames[:12], **LOSSLESS))
    rows, _ = run(pool, "clips", SAY, wide=True, output="a.csv")
    names = ["long.mkv#t=0,12", "long.mkv#t=12,24", "long.mkv#t=24,30", "short.mkv"]
    times = [(0, 12), (12, 24), (24, 30), (0, 12)]
    assert [(row["file"], (row["start_s"], row["end_s"])) for row in rows] == list(zip(names, times, strict=True))
    assert [row["say"] for row in rows] == [said([video(frames[start:end]), "Say"]) for start, end in times]

    others, progress = run(pool, "clips/long.mkv#t=5,25", SAY, every=10)
    assert [row["file"] for row in others] == ["long.mkv#t=5,15", "long.mkv#t=15,25"]
    assert (progress.tiles, progress.tiles_encoded) == (20, 0)
    assert pool.table("a.csv", SAY | {"name": "again"}, wide=True)["again"].to_pylist() == [it["say"] for it in rows]
    streamed = pool.ask([("id", "clips/long.mkv")], "Say", max_tokens=3)
    assert [(it.file, it.answer) for it in streamed] == [(f"id{it['file'][8:]}", it["say"]) for it in rows[:3]]

    monkeypatch.delattr(VideoFile, "opened")
    again, progress = run(pool, "clips", SAY, wide=True, output="a.csv")
    assert again == rows and progress.kept == 4


def test_a_manifests_video_is_cut_too_but_not_among_other_pictures(here):
    Path("long.mkv").write_bytes(data := clip_bytes(footage(13), **LOSSLESS))
    rows, _ = run(here, pa.table({"sku": ["7", "8"], "clip": [data, file_bytes(drawing(0))]}), SAY, wide=True)
    assert [(it["sku"], it["start_s"], it["error"]) for it in rows] == [
        ("7", 0, None),
        ("7", 12, None),
        ("8", None, None),
    ]
    [mixed] = here.table(pa.table({"media": [["photos/0.png", "long.mkv"]]}), SAY).to_pylist()
    assert "long.mkv is longer than 12 s" in mixed["error"]
    with pytest.raises(SetupError, match="--every"):
        here.table("long.mkv", SAY, every=0)


def test_pages_gain_their_document_and_number(here):
    Path("photos/a.pdf").write_bytes(numbered_pdf(2))
    Path("photos/b.pdf").write_bytes(numbered_pdf(1))
    rows, _ = run(here, "photos", SAY, wide=True)
    assert [(it["document"], it["page"]) for it in rows[-4:]] == [
        (None, None),
        ("a.pdf", 1),
        ("a.pdf", 2),
        ("b.pdf", 1),
    ]


def test_examples_are_earlier_turns_and_are_prefilled_once(pool, said):
    Path("photos/q.toml").write_text(
        '[[question]]\ntext = "Say"\nmax_tokens = 3\n[[question.example]]\nmedia = "0.png"\nanswer = "One"\n'
        '[[question.example]]\nmedia = ["1.png", "2.png"]\ntext = "And?"\nanswer = "Two"'
    )
    shown = [photo("0.png"), "Say"], ["One"], [photo("1.png"), photo("2.png"), "And?"], ["Two"]
    before = pool.stats()["prompt_tokens"]
    rows, _ = run(pool, "photos", Path("photos/q.toml"), output="a.csv")
    total, computed = (pool.stats()["prompt_tokens"][name] - before[name] for name in ("total", "computed"))
    assert [row["answer"] for row in rows] == [said(*shown, [photo(name), "Say"]) for name in NAMES]
    assert computed < total / 2
    drawing(99).save("photos/2.png")
    assert run(pool, "photos", Path("photos/q.toml"), output="a.csv")[1].answered == 8


def test_a_follow_up_is_asked_only_where_it_applies_and_takes_in_the_earlier_answer(pool, said):
    Path("photos/broken.png").write_text("no picture")
    first = {row["file"]: row["answer"] for row in pool.table("photos", SAY).to_pylist()}
    more = {"name": "more", "text": "Why {say}? {{say}}", "max_tokens": 3, "when": {"say": first["0.png"]}}
    questions = [SAY, more, {"name": "last", "text": "{more}?", "max_tokens": 1}]
    part, _ = run(pool, "photos", questions, output="a.csv", limit=4)
    assert 4 <= len(part) < 27
    (broken, *rows), progress = run(pool, "photos", questions, wide=True, output="a.csv")
    broken, *rows = sorted([broken, *rows], key=lambda row: row["file"] != "broken.png")
    asked = [row for row in rows if row["say"] == first["0.png"]]
    assert 0 < len(asked) < 8 and [row for row in rows if row["more"] is not None] == asked
    assert [row for row in rows if row["last"] is not None] == asked and not any(row["error"] for row in rows)
    text = f"Why {first['0.png'].removesuffix('.')}? {{say}}"
    assert [row["more"] for row in asked] == [said([photo(row["file"]), text]) for row in asked]
    assert broken["error"].startswith("cannot read broken.png") and (progress.left, progress.failed) == (0, 3)
    long, progress = run(pool, "photos", questions, output="a.csv")
    assert (progress.answered, progress.kept) == (0, 8 + 2 * len(asked)) and long[1]["question"] == text


def test_a_follow_up_finds_its_pictures_kv_though_the_job_is_far_larger_than_the_kv(model):
    write_pictures(Path("many"), *(f"{number}.png" for number in range(60)))
    with Pool(model=model, precision="f32", in_process=True, kv_cache_bytes="2MiB") as pool:
        pool.table("many", [SAY, {"text": "{say}?", "max_tokens": 1}])
        tokens = pool.stats()["prompt_tokens"]
    assert tokens["total"] > 3 * 4096 and tokens["hit_rate"] > 0.4  # It holds 4,096 tokens.


def test_a_stage_takes_follow_ups_and_lists(model, said):
    questions = [SAY, {"name": "never", "text": "Why?", "when": {"say": "not this"}}]
    stage = AskStage("views", questions, pool=None, model=model, precision="f32", detail="low", in_process=True)
    [row] = stage(pa.table({"views": [[str(Path("photos", name).absolute()) for name in NAMES[:2]]]})).to_pylist()
    stage._pool.close()
    assert (row["say"], row["never"]) == (said([photo("0.png"), photo("1.png"), "Say"]), None)


@pytest.mark.parametrize(
    "questions, cause",
    [
        ([{"text": "a", "when": {"flag": True}}, FLAG], "no question comes before it"),
        ([SAY, {"text": "{flag}"}, FLAG], "the questions before it are 'say'"),
        ([{"text": "a", "choices": ["Yes", "No"]}, {"text": "b", "when": {"q1": "Ja"}}], "none of the choices of q1"),
        ([{"text": "a", "threshold": 0.3}], "exactly two choices"),
        ([{"text": "a", "example": [{"media": "lost.png", "answer": "b"}]}], "there is no file lost.png"),
        ([SAY, {"text": "{say}", "example": [{"media": "photos/0.png", "answer": "b"}]}], "its own text"),
        ([{"text": "a", "choices": ["c", "d"], "example": [{"media": "photos/0.png", "answer": "b"}]}], "not one of"),
    ],
)
def test_a_question_that_cannot_work_is_refused(here, questions, cause):
    with pytest.raises(SetupError, match=cause):
        here.table("photos", questions)


def test_the_command_takes_it_all_and_a_dry_run_counts_every_follow_up(model):
    Path("photos/a.pdf").write_bytes(numbered_pdf(3))
    flags = ["--model", model, "--precision", "f32", "--detail", "low", "--max-tokens", "2", "--stats", "stats.json"]
    arguments = ["ask", "photos", "Say", "Why {q1}?", *flags, "--sample", "4", "-o", "a.csv"]
    assert CliRunner().invoke(app, [*arguments, "--dry-run"]).exit_code == 0
    assert json.loads(Path("stats.json").read_text())["requests"] == 8
    result = CliRunner().invoke(app, [*arguments, "--per", "document", "--truth", "folder"])
    assert result.exit_code == 0, result.output
    assert [row["folder"] for row in read_table(Path("a.csv"))] == ["photos"] * 4
    assert json.loads(Path("stats.json").read_text())["evaluation"]["q2"]["rows"] == 4
