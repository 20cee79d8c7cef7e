"""Folders and questions, as people have and type them."""

import os

import pytest

from prefill_pool.api import Pool
from prefill_pool.configs.errors import SetupError
from prefill_pool.configs.settings import Settings
from prefill_pool.data.questions import Question, gather_questions, split_choices
from prefill_pool.jobs.backends import with_user_cache
from tests.support.jobs import find
from tests.support.samples import chat, drawing, image, write_pictures

TOML = '[[question]]\ntext = "Café?"\nchoices = ["yes", 2]\n\n[[question]]\ntext = "Why?"\nmax_tokens = 9\n'


def find_media(folder):
    return list(find([folder]))


def names(files):
    return [file.name for file in files]


def test_a_walk_finds_media_in_subfolders_and_nothing_hidden(tmp_path, caplog):
    folder = write_pictures(tmp_path / ".in", "b.JPG", "a/c.png", "a/._c.png", ".git/d.png", "e.txt", "f.MOV")
    (folder / "linked").symlink_to(write_pictures(tmp_path / "elsewhere", "g.heic"))
    (folder / "a" / "up").symlink_to(tmp_path)
    (folder / "linked" / "back").symlink_to(folder)
    assert names(files := find_media(folder)) == ["a/c.png", "b.JPG", "f.MOV", "linked/g.heic"]
    assert [file.name for file in files if "takes no video" in str(file.for_model(["image"]).fault)] == ["f.MOV"]
    assert "1 .txt" in caplog.text


def test_cameras_own_endings_are_taken_and_synologys_thumbnails_are_not(tmp_path):
    write_pictures(tmp_path, "a.MPO", "b.HIF", "@eaDir/a.MPO/SYNOPHOTO_THUMB_M.jpg", "trip/@eaDir/c.jpg", "trip/c.jpg")
    assert names(find_media(tmp_path)) == ["a.MPO", "b.HIF", "trip/c.jpg"]


@pytest.mark.parametrize("name", ["data:a.png", "100%20 #?.png", "line\nbreak.png", os.fsdecode(b"caf\xe9.png")])
def test_any_file_name_leads_to_its_file(tmp_path, rig, name):
    [file] = find_media(write_pictures(tmp_path, name))
    assert rig.reader.read(file.url) == (tmp_path / name).read_bytes()
    assert file.name.encode().endswith(b".png")


def test_a_folder_without_media_is_refused(tmp_path):
    for folder, cause in [(tmp_path, "holds no pictures"), (tmp_path / "absent", "no folder or file")]:
        with pytest.raises(SetupError, match=cause):
            find_media(folder)


@pytest.mark.parametrize("saved", [TOML, "\ufeff" + TOML, TOML.replace("\n", "\r\n")])
def test_a_file_gives_each_question_its_own_choices(tmp_path, saved):
    (path := tmp_path / "q.toml").write_bytes(saved.encode())
    assert gather_questions(["Who?", "Who? ", path], choices=["a", "b"]) == [
        Question(text="Who?", choices=("a", "b")),
        Question(text="Café?", choices=("yes", "2")),
        Question(text="Why?", max_tokens=9),
    ]


def test_a_choice_in_quotes_may_hold_a_comma():
    assert split_choices('red, "green, or blue",grey') == ["red", "green, or blue", "grey"]


@pytest.mark.parametrize(
    ("texts", "choices", "saved", "cause"),
    [
        ([], None, None, "no question"),
        ([" "], None, None, "text"),
        (["Q"], "a,b,a", None, "'a' is there twice"),
        (["Q"], "a,,b", None, "choices.1"),
        (["Q"], "a b", None, "at least 2"),
        (["Q"], "", None, "at least 2"),
        ([], "a,b", TOML, "need a QUESTION"),
        ([], None, TOML.replace("choices", "choice"), "question.0.choice: unknown"),
        ([], None, TOML.replace('"Why?"', "Why?"), "line 6"),
    ],
)
def test_a_bad_question_is_named(tmp_path, texts, choices, saved, cause):
    (path := tmp_path / "q.toml").write_text(saved or "")
    with pytest.raises(SetupError, match=cause):
        gather_questions([*texts, *[path] * bool(saved)], choices=None if choices is None else split_choices(choices))


def test_the_default_cache_gives_way_to_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    default = with_user_cache(Settings())
    assert (default.cache_dir, default.disk_cache_bytes) == (tmp_path / "prefill-pool", 10**10)
    assert with_user_cache(Settings(disk_cache_bytes=5)).disk_cache_bytes == 5
    assert with_user_cache(own := Settings(cache_dir="mine")) == own


def try_out(folder, model, **settings):
    with Pool(model=str(model), precision="f32", in_process=True, **settings) as pool:
        pool.table(folder, "Q", max_tokens=1, limit=1)


def test_the_warning_comes_when_the_embeddings_would_pass_the_cap(tmp_path, rig, tiny_model, caplog):
    photos = write_pictures(tmp_path / "photos", *(f"{index}.png" for index in range(70)))
    rig.answer(chat(image(0)))
    tiles = rig.engine.tiles.store.get(key.decode().partition(":")[2] for key in rig.redis.keys("*:tile:*"))
    needed = 70 * sum(hit.entry.tensor.nbytes for hit in tiles.values())
    for cap, warnings in [(needed, 0), (needed - 1, 1)]:
        try_out(photos, tiny_model, cache_dir=tmp_path / "cache", disk_cache_bytes=cap)
        assert caplog.text.count("will encode them again") == warnings


@pytest.mark.parametrize(("edge", "detail", "warned"), [(28, "high", True), (28, "low", False), (900, "high", False)])
def test_small_pictures_that_cost_many_tiles_get_a_hint(tmp_path, tiny_model, caplog, edge, detail, warned):
    drawing(1, (edge, edge)).save(tmp_path / "a.png")
    try_out(tmp_path, tiny_model, detail=detail)
    assert ("--detail low" in caplog.text) == warned
