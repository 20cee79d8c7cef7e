"""Pages and members go through every form of `ask`, and answer as the same pictures do in a folder."""

import json
import logging
import math
import os
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

from prefill_pool.cli.main import app
from prefill_pool.data.sources import documents
from prefill_pool.storage.reader import Unreadable
from tests.support.documents import tiff
from tests.support.packed import write_archive
from tests.support.samples import drawing, file_bytes, read_rows
from tests.support.server import Server

QUESTION = ["Red?", "--choices", "yes,no"]
NAMES = ["x.zip#member=a.png", *(f"x.zip#member=fax.tif#page={page}" for page in (1, 2, 3))]


@pytest.fixture(autouse=True)
def among_sources(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    for name, value in {"MODEL": tiny_model, "PRECISION": "f32", "DETAIL": "low"}.items():
        monkeypatch.setenv(f"PREFILL_POOL_{name}", str(value))
    monkeypatch.setattr(logging.getLogger("prefill_pool"), "handlers", [])  # The commands set their own.
    Path("folder").mkdir()
    for number in range(4):
        drawing(number).save(f"folder/{number}.png")
    write_archive("x.zip", {"a.png": file_bytes(drawing(0)), "fax.tif": tiff(*map(drawing, (1, 2, 3)))})


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == status, result.output


def ask(source, *flags, output="out.jsonl", status=0):
    command("ask", source, *QUESTION, "--scores", "-o", output, *flags, status=status)
    return read_rows(Path(output))


def odds(rows):
    return [math.log(row["p_yes"] / row["p_no"]) for row in rows]


def assert_equal(rows, names, wanted):
    assert [row["file"] for row in rows] == names
    assert odds(rows) == pytest.approx(odds(wanted), abs=1e-3)


def test_pages_and_members_answer_as_files_do_here_and_on_a_server(tiny_model, tmp_path):
    wanted = ask("folder", output="folder.jsonl")
    assert len({round(it, 1) for it in odds(wanted)}) == 4
    assert_equal(ask("x.zip", "--pages", "2-"), [NAMES[0], *NAMES[2:]], [wanted[0], *wanted[2:]])
    command("ask", "x.zip", *QUESTION, "-o", "out.jsonl", "--dry-run", "--stats", "stats.json")
    assert json.loads(Path("stats.json").read_text())["requests"] == 1
    with Server(tiny_model, tmp_path / "state", in_process=True) as server:
        assert_equal(ask("x.zip", *server.flags, output="server.jsonl"), NAMES, wanted)


def test_agree_the_gallery_and_an_export_take_pages_and_members():
    assert [row["file"] for row in ask("x.zip", "--agree", "0.9", "--detail", "high") if row["answer"]] == NAMES
    thumbnails, tensors = [], []
    for source in ("x.zip", "folder"):
        command("ask", source, *QUESTION, "-o", page := Path(f"{source}.html"))
        thumbnails.append([text.partition('"')[0] for text in page.read_text().split("data:image/webp")[1:]])
        command("cache", "export", source, "-o", "out.safetensors")
        tensors.append(sorted(tensor.tobytes() for tensor in load_file("out.safetensors").values()))
    assert thumbnails[0] == thumbnails[1] and len(set(thumbnails[0])) == 4
    assert tensors[0] == tensors[1]


def test_a_file_whose_pages_cannot_be_counted_is_never_answered_by_its_first(monkeypatch):
    Path("scans").mkdir()
    Path("scans/bad.pdf").write_bytes(b"%PDF-1.7")
    Path("scans/fax.tif").write_bytes(tiff(drawing(1), drawing(2)))
    Path("scans/one.tif").write_bytes(tiff(drawing(1)))
    bad, *_, one = ask("scans", status=1)
    assert bad["error"].startswith("cannot read bad.pdf") and one["answer"]

    def stumble(_, name):
        raise Unreadable(f"cannot read {name}: Stale file handle")

    monkeypatch.setattr(documents, "page_count", stumble)
    Path("scans/one.tif").unlink()
    Path("scans/one.tif").symlink_to("unmounted")
    assert ask("scans", status=1)[-1] == one
    _, fax, _ = ask("scans", status=1, output="new.jsonl")
    assert (fax["answer"], fax["error"]) == (None, "cannot read fax.tif: Stale file handle")


def test_a_subfolder_that_cannot_be_read_is_a_failed_row(monkeypatch):
    def scandir(path, real=os.scandir):  # No mode would keep root out.
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", str(path))
        return real(path)

    Path("folder/locked").mkdir()
    Path("folder/share").symlink_to("unmounted")
    monkeypatch.setattr(os, "scandir", scandir)
    *pictures, locked, share = ask("folder", status=1)
    assert [row["error"] for row in pictures] == [None] * 4
    assert (locked["file"], locked["error"]) == ("locked", "cannot read locked: Permission denied")
    assert share["error"] == "cannot read share: No such file or directory"


def test_an_encoding_reaches_a_manifest_and_the_archive_that_it_names():
    Path("y.zip").write_bytes(Path("x.zip").read_bytes().replace(b"a.png", b"\xe9.png"))
    Path("m.csv").write_text("title;photo\nCr\u00e8me;y.zip#member=\u00e9.png\n", "cp1252")
    [row] = ask("m.csv", "--encoding", "cp1252")
    assert row["title"] == "Cr\u00e8me" and row["answer"]
