"""A resume while media cannot be read."""

import pytest

from prefill_pool.api import Pool
from tests.releases.rewriting import as_first_release as as_released
from tests.support.random_qwen import write_qwen3_vl
from tests.support.samples import assert_same, chat, choose, drawing, image, read_bodies, read_rows, write_batch

BODIES = [
    chat(image("a.png"), "What?"),
    choose(image("b.png", detail="low"), "Which?", choices=["cat", "dog"]),
    chat(image("a.png"), image("b.png"), "And these?"),
]


def open_pool(model, **settings):
    return Pool(model=str(model), precision="f32", in_process=True, **settings)


@pytest.fixture(scope="module")
def pool(tiny_model):
    with open_pool(tiny_model) as pool:
        yield pool


@pytest.fixture
def files(tmp_path):
    drawing(1).save(tmp_path / "a.png")
    drawing(2, (30, 90)).save(tmp_path / "b.png")
    return write_batch(tmp_path / "in", BODIES), tmp_path / "out"


@pytest.fixture(params=["today's rows", "released rows"])
def answered(request, pool, files):
    pool.run(*files)
    if request.param == "released rows":
        as_released(files[1])
    return files[1].read_bytes()


def test_rows_stay_until_a_later_resume_can_check_them(pool, files, answered, tmp_path, alone, caplog):
    for name in ("a.png", "b.png"):
        (tmp_path / name).rename(tmp_path / f"{name}.away")
    result = pool.run(*files)
    assert (result.progress.kept, result.progress.unverified, result.stats["requests"]["failed"]) == (3, 3, 0)
    assert files[1].read_bytes() == answered and not (tmp_path / "out.removed").exists()
    [notice] = result.stats["notices"]
    assert notice.startswith("3 earlier answers are kept unverified") and notice in caplog.text
    (tmp_path / "b.png.away").rename(tmp_path / "b.png")
    drawing(3).save(tmp_path / "a.png")
    progress = pool.run(*files).progress
    assert (progress.kept, progress.unverified, progress.answered) == (1, 0, 2)
    assert_same(read_bodies(files[1])[:1], alone(chat(image(3), "What?")))


@pytest.mark.parametrize(
    "edited",
    [
        chat(image("a.png"), "Whom?"),
        chat(image("a.png"), "What?", max_tokens=4),
        chat(image("a.png", detail="low"), "What?"),
        chat(image("a.png"), image("a.png"), "What?"),
    ],
)
def test_an_edited_line_does_not_keep_its_answer(pool, files, answered, tmp_path, edited):
    (tmp_path / "a.png").unlink()
    write_batch(files[0], [edited, *BODIES[1:]])
    assert pool.run(*files).progress.unverified == 1
    assert [bool(row["error"]) for row in read_rows(files[1])] == [True, False, False]


def test_a_line_whose_other_picture_has_changed_does_not_keep_its_answer(pool, files, answered, tmp_path):
    (tmp_path / "a.png").unlink()
    drawing(3, (30, 90)).save(tmp_path / "b.png")
    pool.run(*files)
    assert [bool(row["error"]) for row in read_rows(files[1])] == [False, False, True]


def test_a_file_that_is_read_but_broken_does_not_keep_its_answer(pool, files, answered, tmp_path):
    (tmp_path / "a.png").write_text("no picture")
    assert pool.run(*files).progress.failed == 2


def test_another_model_keeps_no_answer_but_its_own(pool, files, tmp_path):
    outputs = {name: tmp_path / name for name in ("today's", "released", "own")}
    with open_pool(write_qwen3_vl(tmp_path / "qwen")) as other:
        for name, output in outputs.items():
            (other if name == "own" else pool).run(files[0], output)
        as_released(outputs["released"])
        as_released(outputs["own"])
        (tmp_path / "b.png").unlink()
        assert [other.run(files[0], output).progress.unverified for output in outputs.values()] == [0, 0, 2]


def test_a_new_name_keeps_an_answer_only_once_it_has_led_to_the_same_bytes(pool, files, tmp_path):
    pool.run(*files)
    (tmp_path / "a.png").rename(tmp_path / "moved.png")
    write_batch(files[0], [chat(image("moved.png"), "What?")])
    assert pool.run(*files).progress.kept == 1
    (tmp_path / "moved.png").unlink()
    assert pool.run(*files).progress.unverified == 1
    write_batch(files[0], [chat(image("another.png"), "What?")])
    assert pool.run(*files).progress.failed == 1
