"""`convert`, with the tiny model. Where DocTags matter, they replace its saved answers."""

import json
import re
import zipfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from prefill_pool.cli.main import app
from prefill_pool.configs.errors import SetupError
from prefill_pool.configs.settings import load_settings
from prefill_pool.data.doctags import formats
from prefill_pool.data.sinks.documents import DocumentFolder
from prefill_pool.jobs.convert import _with_room_for_pages
from prefill_pool.pipeline.backends.pool import Session
from prefill_pool.pipeline.journal import Journal
from prefill_pool.storage import buckets
from tests.support.s3 import S3Server, isolated
from tests.support.samples import drawing, file_bytes, read_rows, write_pictures

ROWS = Path("out/.convert/rows.jsonl")


@pytest.fixture(autouse=True)
def in_a_place_of_its_own(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PREFILL_POOL_MODEL", str(tiny_model))
    monkeypatch.setenv("PREFILL_POOL_PRECISION", "f32")
    monkeypatch.setenv("PREFILL_POOL_KV_CACHE_BYTES", "8MB")
    Path("in").mkdir()


def write_document(path, *seeds):
    first, *others = (drawing(seed) for seed in seeds)
    first.save(path, save_all=True, append_images=others)


def convert(*arguments):
    result = CliRunner().invoke(app, ["convert", "-o", "out", "--max-tokens", "4", *arguments])
    return result.exit_code, result.output


def files():
    paths = (path.relative_to("out") for path in Path("out").rglob("*") if path.is_file())
    return sorted(str(path) for path in paths if path.parts[0] != ".convert")


def answer_with_headings():
    """Each page now says which it is."""
    rows = read_rows(ROWS)
    for row in (row for row in rows if not row["error"]):
        name = json.loads(row["custom_id"])[0]
        content = f"<doctag><title><loc_1><loc_2><loc_30><loc_40>{name}</title></doctag>"
        row["response"]["body"]["choices"][0].update(message={"content": content}, finish_reason="stop")
    ROWS.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_only_pages_that_are_new_or_edited_are_read_whatever_the_format_and_the_pages_before():
    write_document("in/a.pdf", 1, 2, 3)
    write_document("in/a.tif", 4, 5)
    write_pictures(Path("in"), "deep/b.png")
    status, said = convert("in", "--pages", "2", "--to", "doctags")
    assert status == 1 and "3 pages read in" in said and "a.pdf#page=2 was cut at the token limit" in said, said
    assert "3 pages read, 1 kept" in convert("in", "--pages", "1,3", "--to", "doctags")[1]
    answer_with_headings()

    status, said = convert("in")
    assert status == 0 and "0 pages read, 6 kept" in said, said
    assert [name for name in files() if name.endswith(".md")] == ["a.pdf.md", "a.tif.md", "deep/b.png.md"]
    assert Path("out/a.tif.md").read_text() == "# a.tif#page=1\n\n# a.tif#page=2\n"
    assert convert("in/a.pdf", "--pages", "2-3", "--to", "json")[0] == 0
    texts = json.loads(Path("out/a.pdf.pages-2-3.json").read_text())["texts"]
    assert [(it["text"], it["prov"][0]["page_no"]) for it in texts] == [("a.pdf#page=2", 2), ("a.pdf#page=3", 3)]

    write_document("in/a.pdf", 1, 9, 3)
    assert "1 page read, 5 kept" in convert("in", "--stats", "stats.json")[1]
    assert json.loads(Path("stats.json").read_text())["tiles"]["encoded"] == 5
    markdown = Path("out/a.pdf.md").read_text()
    assert re.findall(r"a\.pdf#page=\d|Page \d was cut", markdown) == ["a.pdf#page=1", "Page 2 was cut", "a.pdf#page=3"]


def test_some_pages_never_replace_the_whole_document():
    write_document("in/a.pdf", 1, 2, 3)
    convert("in", "--to", "doctags")
    whole = Path("out/a.pdf.doctags").read_text()
    convert("in", "--to", "doctags", "--pages", "2")
    convert("in/a.pdf#page=1", "--to", "doctags")
    assert files() == ["a.pdf.doctags", "a.pdf.pages-1.doctags", "a.pdf.pages-2.doctags"]
    assert Path("out/a.pdf.doctags").read_text() == whole and whole.count("<page_break>") == 2


LOOP = ("One two three again", "repetition")


@pytest.mark.parametrize(
    "retries, last_line, status",
    [
        ([("One two three again four", "stop")], "One two three again four", 0),
        ([LOOP, ("One two three again five", "stop")], "One two three again five", 0),
        ([("One", "stop"), LOOP], "[Page 2 was stopped in a loop]", 1),
    ],
    ids=["sampling", "penalty", "ends early"],
)
def test_only_a_page_that_loops_is_retried_and_each_retry_is_saved(monkeypatch, retries, last_line, status):
    write_document("in/a.pdf", 1, 2)
    answers, asked, write = [LOOP, *retries], [], Journal.record

    def write_scripted(journal, outcome, backend):
        if outcome.fate != "answered":
            return write(journal, outcome, backend)
        row = outcome.reply
        is_second = "page=2" in row["custom_id"]
        text, reason = answers.pop(0) if is_second else ("Fine", "stop")
        reply = {"message": {"content": f"<doctag><text>{text}</text>"}, "finish_reason": reason}
        row["response"]["body"]["choices"][0].update(reply)
        asked.append(row["fingerprint"])
        return write(journal, outcome, backend)

    monkeypatch.setattr(Journal, "record", write_scripted)
    for _ in range(2):
        got, said = convert("in", "--stats", "stats.json")
        assert got == status and ("page=2 was read to its end" in said) == (not status), said
        lines = Path("out/a.pdf.md").read_text().splitlines()
        assert lines[0] == "Fine" and lines[2].startswith("One two three again") and lines[-1] == last_line
        assert len(asked) == len(set(asked)) == 2 + len(retries)


def test_the_saved_pages_are_private_and_a_file_keeps_its_mode():
    write_pictures(Path("in"), "a.png")
    convert("in")
    (file := Path("out/a.png.md")).chmod(0o600)
    answer_with_headings()
    convert("in")
    assert file.read_text() == "# a.png\n"
    assert (file.stat().st_mode & 0o777, ROWS.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_a_page_or_a_document_that_fails_does_so_alone_and_by_name():
    write_document("in/a.pdf", 1, 2)
    Path("in/bad.pdf").write_text("%PDF-1.7 and no more")
    status, said = convert("in/a.pdf#page=7", "in/bad.pdf", "in/a.pdf#page=1", "--to", "doctags")
    assert status == 1 and "in/a.pdf#page=7 could not be read" in said and "in/bad.pdf could not be read" in said, said
    assert files() == ["a.pdf.pages-1,7.doctags"]
    first, second = Path("out/a.pdf.pages-1,7.doctags").read_text().split("<page_break>")
    assert "Page 1 was cut" in first and "[Page 7 could not be read" in second


def test_nothing_is_written_outside_the_folder_or_over_what_a_person_wrote(tmp_path):
    with zipfile.ZipFile("in/s.zip", "w") as archive:
        for name in ("a.png", "/a.png", "edited.png", "linked/a.png", f"{tmp_path}/a.png"):
            archive.writestr(name, file_bytes(drawing(1)))
    for folder in ("out/s.zip", "elsewhere"):
        Path(folder).mkdir(parents=True)
    Path("out/s.zip/linked").symlink_to(tmp_path / "elsewhere")
    Path("out/s.zip/edited.png.doctags").write_text("Mine")
    status, said = convert("in/s.zip", "--to", "doctags")
    assert status == 1 and "was edited" in said and "through a link" in said and "3 files in out" in said, said
    assert Path("out/s.zip/edited.png.doctags").read_text() == "Mine"
    assert all(path.is_relative_to("out") for path in Path().rglob("*.doctags"))


def test_a_document_never_replaces_the_file_of_another_with_its_name_but_may_move():
    write_pictures(Path("in"), "x/a.png", "y/a.png")
    convert("in/x/a.png", "--to", "doctags")
    answer_with_headings()
    assert convert("in/x/a.png")[0] == 0
    text = Path("out/a.png.md").read_text()
    assert "x/a.png: convert both in one command" in "".join(convert("in/y/a.png")[1].splitlines())
    assert Path("out/a.png.md").read_text() == text
    Path("in/x/a.png").unlink()
    convert("in/y/a.png")
    assert Path("out/a.png.md").read_text() != text


def test_a_file_is_written_as_soon_as_its_pages_are_read(monkeypatch):
    write_pictures(Path("in"), "a.png", "b.png")
    events = []

    def noting(write, event):
        return lambda *arguments: events.append(event) or write(*arguments)

    monkeypatch.setattr("prefill_pool.pipeline.backends.pool._REQUESTS_A_WORKER", 0.5)  # One page at a time.
    monkeypatch.setattr(Journal, "record", noting(Journal.record, "page"))
    monkeypatch.setattr(DocumentFolder, "write", noting(DocumentFolder.write, "file"))
    convert("in", "--to", "doctags")
    assert events == ["page", "file", "page", "file"]


def test_mistakes_are_found_before_any_work(monkeypatch):
    write_pictures(Path("in"), "a.png")
    Path("list.csv").write_text("file\nin/a.png\n")
    monkeypatch.setattr(formats, "find_spec", lambda _: None)
    mistakes = {"prefill-pool[docling]": ["in"], "md, json": ["in", "--to", "pdf"]}
    for cause, arguments in (mistakes | {"no manifest": ["list.csv", "--to", "doctags"]}).items():
        status, said = convert(*arguments)
        assert status == 2 and cause in said and not Path("out").exists()


def test_the_model_is_granite_unless_the_user_names_one(monkeypatch, tiny_model):
    def refuse(settings, *_):
        raise SetupError(settings.model)

    write_pictures(Path("in"), "a.png")
    monkeypatch.setattr(Session, "start", refuse)
    assert str(tiny_model) in convert("in")[1]
    monkeypatch.delenv("PREFILL_POOL_MODEL")
    Path("own.toml").write_text('model = "HuggingFaceTB/SmolVLM-500M-Instruct"')
    assert "ibm-granite/granite-docling-258M" in convert("in")[1]
    assert "HuggingFaceTB/SmolVLM-500M-Instruct" in convert("in", "--config", "own.toml")[1]


@pytest.mark.thorough
@isolated
def test_documents_go_from_a_bucket_to_a_prefix_as_from_a_folder_to_a_folder(tmp_path, monkeypatch):
    write_document("in/a.pdf", 1, 2)
    convert("in", "--to", "doctags")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with S3Server(tmp_path / "store") as server:
        server.use(monkeypatch)
        buckets.upload(Path("in/a.pdf"), f"{server.bucket}/in/a.pdf")
        arguments = f"{server.bucket}/in", "-o", f"{server.bucket}/text/", "--to", "doctags"
        assert "1 page read in" in convert(*arguments, "--pages", "2")[1]
        assert "1 page read, 1 kept" in convert(*arguments)[1]
        url, _ = sorted(buckets.list_objects(f"{server.bucket}/text/"))
        buckets.download(url, tmp_path / "got")
    assert url.endswith("/text/a.pdf.doctags") and Path("got").read_text() == Path("out/a.pdf.doctags").read_text()


@pytest.mark.parametrize("flags", [{}, {"workers": 2}])
def test_an_engine_has_kv_for_five_of_granites_pages_at_once_unless_the_user_sets_its_size(monkeypatch, flags):
    assert _with_room_for_pages(True, load_settings(**flags)).kv_cache_bytes == 8 * 10**6
    monkeypatch.delenv("PREFILL_POOL_KV_CACHE_BYTES")
    settings = _with_room_for_pages(True, load_settings(**flags))
    token_bytes = 2 * 30 * 3 * 64 * 4  # keys and values, layers, heads, their size, and f32
    assert settings.kv_cache_bytes >= 5 * 8192 * token_bytes and settings.leaves_workers_open == (not flags)
