"""Running again, where one kind of source or request has a case of its own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from prefill_pool.api import Pool
from prefill_pool.data.sources import documents
from prefill_pool.storage.scratch import scratch_folder
from tests.support.documents import tiff
from tests.support.samples import batch_line, chat, drawing, read_bodies, read_table, words, write_pictures
from tests.support.site import serving

ASKED = {"choices": ["cat", "dog"], "output": "out.csv"}


@pytest.fixture(scope="module")
def pool(tiny_model):
    with Pool(model=str(tiny_model), precision="f32", in_process=True, detail="low") as pool:
        yield pool


@pytest.fixture(autouse=True)
def among_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(write_pictures(tmp_path, "photos/a.png", "photos/-b.png", "photos/sub/c.png"))
    monkeypatch.setattr("prefill_pool.storage.reader.is_settled", lambda *_: True)


def run(pool, source, question="Which?", **options):
    """How many answers were new, and the table."""
    seen = []
    table = pool.table(source, question, **ASKED | options, on_progress=seen.append)
    return seen[-1].answered, table.to_pylist()


def test_a_job_keeps_its_manifest_as_it_first_read_it(pool):
    def insert_a_column(_):
        Path("m.csv").write_text("photo,new,sku\nphotos/a.png,x,1\nphotos/-b.png,x,2\n")

    Path("m.csv").write_text("photo,sku\nphotos/a.png,1\nphotos/-b.png,2\n")
    pool.table("m.csv", "{sku}?", **ASKED, on_progress=insert_a_column)
    assert [(row["sku"], row["question"]) for row in read_table(Path("out.csv"))] == [("1", "1?"), ("2", "2?")]


def test_a_renewed_signature_keeps_its_answer_even_after_it_has_expired(pool):
    with serving(Path("photos").absolute()) as site:
        for signature, new in [("one", 2), ("two", 0)]:
            urls = (f"{site}/{name}?X-Amz-Signature={signature}" for name in ("a.png", "-b.png"))
            Path("m.csv").write_text("\n".join(["photo", *urls]))
            answered, table = run(pool, "m.csv")
            assert answered == new
        Path("photos/a.png").unlink()
        assert run(pool, "m.csv") == (0, table)


def test_a_documents_pages_are_counted_only_when_it_has_changed_and_outlast_its_absence(pool, monkeypatch):
    def pages():
        answered, table = run(pool, "scans")
        return answered, [row["file"].partition("=")[2] for row in table if not row["error"]]

    Path("scans").mkdir()
    Path("scans/fax.tif").symlink_to("../fax.tif")
    for count, new in [(2, 2), (3, 1)]:
        Path("fax.tif").write_bytes(tiff(*map(drawing, range(count))))
        assert pages() == (new, list("123"[:count]))
    monkeypatch.setattr(documents, "page_count", lambda *_: pytest.fail("it was opened"))
    assert pages() == (0, ["1", "2", "3"])
    Path("fax.tif").unlink()
    assert pages() == (0, ["1", "2", "3"])


def test_a_new_row_starts_before_the_saved_ones_are_looked_at(pool, monkeypatch):
    rows = [f"{number},photos/a.png" for number in range(3)]
    Path("m.csv").write_text("\n".join(["sku,photo", *rows]))
    run(pool, "m.csv", "{sku}?")
    Path("m.csv").write_text("\n".join(["sku,photo", *rows, "new,photos/a.png"]))
    monkeypatch.setattr("prefill_pool.pipeline.backends.pool._REQUESTS_A_WORKER", 0.5)  # One at a time.
    seen = []
    pool.table("m.csv", "{sku}?", **ASKED, on_progress=seen.append)
    assert [(progress.answered, progress.kept) for progress in seen] == [(1, 0), (1, 1), (1, 2), (1, 3)]


def test_equal_lines_that_sample_never_share_an_answer(pool):
    def texts(*ids):
        Path("in").write_text("\n".join(batch_line(it, chat("Hi", temperature=2, max_tokens=12)) for it in ids))
        return pool.run("in", "out").progress.answered, {tuple(words(body)) for body in read_bodies(Path("out"))}

    _, first = texts("a", "b")
    answered, renamed = texts("x", "y", "z")
    assert answered == 1 and first < renamed and len(renamed) == 3
    assert texts("x", "y", "z", "more")[0] == 1


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("source", ["photos", ["photos/sub", "photos/a.png"], "lists/m.csv"], ids=str)
def test_an_output_is_a_manifest_wherever_it_lies(pool, source, ending):
    Path("lists").mkdir()
    Path("lists/m.csv").write_text("sku,photo\n7,../photos/a.png\n")
    for wide in (False, True):
        _, first = run(pool, source, output=(output := f"results/{wide}.{ending}"), wide=wide)
        _, second = run(pool, output, output=None, wide=True)
        chances = [row["q2_probability" if wide else "q1_probability"] for row in second]
        assert chances == pytest.approx([row["q1_probability" if wide else "probability"] for row in first], abs=1e-3)


def test_a_name_that_fits_the_folders_of_two_manifests_fails_its_row(pool):
    for shop in ("north", "south"):
        write_pictures(Path(shop), "a.png", f"{shop}.png")
        Path(shop, "m.csv").write_text(f"photo\na.png\n{shop}.png\n")
    run(pool, ["north/m.csv", "south/m.csv"], wide=True)
    _, table = run(pool, "out.csv", output=None, wide=True)
    assert ["is in both" in (row["ask_error"] or "") for row in table] == [True, False] * 2 and table[1]["q2"]


def test_the_next_job_removes_the_scratch_folder_of_a_killed_one_and_not_of_a_live_one(pool, tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    script = "import os; from prefill_pool.storage.scratch import *\nwith scratch_folder(): os.kill(os.getpid(), 9)"
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with scratch_folder() as live:
        subprocess.run([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(folder)})
        assert len(list(folder.iterdir())) == 2
        run(pool, "photos")
        assert list(folder.iterdir()) == [live]
