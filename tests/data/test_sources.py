"""Documents and archives as sources: their names, and the bytes that each name leads to."""

import os
import tarfile
from pathlib import Path

import pytest

from prefill_pool.configs.errors import SetupError
from prefill_pool.data.sources import documents
from prefill_pool.data.sources.find import split_arguments
from prefill_pool.storage.reader import ALLOW_ALL, MediaReader
from tests.support.archive_bytes import tar_bytes, zip_bytes
from tests.support.jobs import find
from tests.support.packed import document, write_archive
from tests.support.samples import drawing, file_bytes

ODD_NAMES = ["a b.png", "a%20b.png", "100%20#?.png", "caf\u00e9/x.png", "x.tar#member=y.png", "b.pdf#page=2.png"]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_folder(name, files):
    for path, data in files.items():
        Path(name, path).parent.mkdir(parents=True, exist_ok=True)
        Path(name, path).write_bytes(data)
    return name


def names(*sources, pages=None):
    return [row.name for row in find(sources, pages=pages)]


def leases(sources):
    return [MediaReader(ALLOW_ALL, Path("/nowhere")).lease(row.url) for row in sources]


@pytest.fixture(scope="module")
def mixed():
    files = {"a.png": file_bytes(drawing(0)), "bad.pdf": b"%PDF-1.7 and no more", "book.PDF": document(3, "PDF")}
    return files | {"fax.tif": document(2, "TIFF"), "note.pdf": document(1, "PDF"), "scan.tif": document(1, "TIFF")}


@pytest.mark.parametrize("source", ["in", "in.tar", "in.zip"])
def test_a_document_gives_an_item_a_page_and_a_bad_one_fails_alone(mixed, source):
    (write_folder if source == "in" else write_archive)(source, mixed)
    start = "" if source == "in" else f"{source}#member="
    items = list(find([source]))
    assert " ".join(row.name.removeprefix(start) for row in items) == (
        "a.png bad.pdf book.PDF#page=1 book.PDF#page=2 book.PDF#page=3 fax.tif#page=1 fax.tif#page=2 note.pdf scan.tif"
    )
    [bad] = [row for row in items if row.fault]
    assert f"cannot read {start}bad.pdf" in bad.fault
    items.remove(bad)
    wanted = [(mixed[row.document.removeprefix(start)], row.page) for row in items]
    assert [(lease.content.data, lease.page) for lease in leases(items)] == wanted
    chosen = [name.removeprefix(start) for name in names(source, pages="3,7")]
    assert chosen == ["a.png", "bad.pdf", "book.PDF#page=3", "scan.tif"]


def test_pages_are_counted_once_however_many_passes_follow(mixed, monkeypatch):
    counted = []
    monkeypatch.setattr(documents, "page_count", lambda _, name: counted.append(name) or 2)
    sources = find([write_folder("in", mixed)])
    assert list(sources) == list(sources) and sources.is_small_job(["image"])
    assert sorted(counted) == [*mixed][1:]


@pytest.mark.parametrize("archive", ["x.tar", "X.ZIP"])
def test_members_keep_their_names_and_only_media_count(archive, caplog):
    pictures = {name: name.encode() for name in [*ODD_NAMES, "./dot.png"]}
    litter = ["__MACOSX/a.png", "a/._b.png", ".git/c.png", "@eaDir/d.png", "0.json", "1.json", "0.txt"]
    write_archive(archive, dict.fromkeys(litter, b"-") | pictures)
    assert names(archive) == [f"{archive}#member={it}" for it in [*ODD_NAMES, "dot.png"]]
    assert [lease.content.data for lease in leases(find([archive]))] == [*pictures.values()]
    assert "2 .json, 1 .txt" in caplog.text


def test_a_member_whose_name_is_not_utf8_is_read():
    write_archive("x.tar", {os.fsdecode(b"caf\xe9.png"): b"one"})
    assert [lease.content.data for lease in leases(find(["x.tar"]))] == [b"one"]


def test_a_source_or_a_cell_may_name_a_page_or_a_member_and_a_real_file_wins(mixed):
    write_archive("x.tar", mixed)
    write_folder(".", mixed | {"fax.tif#page=1": b"really so named"})
    parts = ["book.PDF#page=2", "x.tar#member=a.png", "x.tar#member=fax.tif#page=2", "fax.tif#page=1"]
    wanted = [(mixed["book.PDF"], 2), (mixed["a.png"], None), (mixed["fax.tif"], 2), (b"really so named", None)]
    assert split_arguments(parts[0], [*parts[1:], "Is page=2?"]) == (parts, ["Is page=2?"])
    Path("m.csv").write_text("\n".join(["scan", *parts]))
    for sources in (find(parts), find(["m.csv"])):
        assert [(row.name, row.page) for row in sources] == [*zip(parts, [2, None, 2, None], strict=True)]
        assert [(lease.content.data, lease.page) for lease in leases(sources)] == wanted
    assert names("x.tar#member=fax.tif") == ["x.tar#member=fax.tif#page=1", "x.tar#member=fax.tif#page=2"]


def test_a_manifest_keeps_a_row_an_item_and_prefers_its_pictures(mixed):
    write_folder(".", mixed | {"m.csv": b"scan\nbook.PDF", "both.csv": b"sheet,photo\nsheets/a.pdf,a.png"})
    assert (names("m.csv"), names("both.csv")) == (["book.PDF"], ["a.png"])


def test_a_damaged_archive_is_one_failed_item():
    write_folder(".", {"bad.zip": b"not a zip"})
    bad, good = find(["bad.zip", write_archive("good.tar", {"a.png": b"-"})])
    assert "bad.zip" in bad.fault and not good.fault


@pytest.mark.parametrize(
    ("sources", "pages", "cause"),
    [
        (["shards"], None, "only if you name it"),
        (["shards/labels.tar"], None, "holds no pictures"),
        (["absent.tar#member=a.png"], None, "no folder or file absent.tar"),
        (["x.tar.gz"], None, "decompress"),
        (["shards/{labels,absent}.tar"], None, "no folder or file shards/absent.tar"),
        (["{0..99999999999}.tar"], None, "more than 100,000 names"),
        (["{a,b}" * 40], None, "more than 100,000 names"),
        (["fax.tif"], "3", "no document has"),
        (["m.csv"], "1", "name their own pages"),
    ],
)
def test_a_source_that_gives_nothing_says_why(mixed, sources, pages, cause):
    write_folder(".", mixed | {"x.tar.gz": b"-", "m.csv": b"photo\na.png", "shards/m.csv": b"photo\na.png"})
    write_archive("shards/labels.tar", {"a.json": b"{}"})
    with pytest.raises(SetupError, match=cause):
        names(*sources, pages=pages)


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_names_in_a_code_page_are_read_with_its_encoding(kind):
    name = "\u5199\u771f/\u8868.png"  # In cp932, the last character ends in the byte of a backslash.
    raw = name.encode("cp932")
    zipped = zip_bytes({"X" * len(raw): b"one"}).replace(b"X" * len(raw), raw)
    write_folder(".", {"x.zip": zipped, "x.tar": tar_bytes({os.fsdecode(raw): b"one"}, tarfile.GNU_FORMAT)})
    Path("m.csv").write_text(f"photo\nx.{kind}#member={name}")
    for source in (f"x.{kind}", "m.csv"):
        [row] = find([source], encoding="cp932")
        assert (row.name, leases([row])[0].content.data) == (f"x.{kind}#member={name}", b"one")
    with pytest.raises(SetupError, match="not in UTF-8: give --encoding"):
        names("x.zip")


def test_a_folder_gives_its_loose_media_and_its_archives_members():
    write_folder("in", {"cover.png": b"-", "s/0.tar": tar_bytes({"a.png": b"-"}), "z.zip": zip_bytes({"b.png": b"-"})})
    assert names("in") == ["cover.png", "s/0.tar#member=a.png", "z.zip#member=b.png"]


@pytest.mark.parametrize("source", ["in", "in.tar"])
def test_media_that_cannot_be_read_are_failed_items_and_captions_are_none(source):
    causes = {"a.CR2": "convert it", "b.mov": "takes no video", "c.tar.gz": "decompress", "d.wmv": "convert it"}
    causes |= {"e.zip": "within an archive"} if source == "in.tar" else {}
    (write_folder if source == "in" else write_archive)(source, dict.fromkeys([*causes, "f.png", "f.txt"], b"-"))
    *failed, picture = (row.for_model(["image"]) for row in find([source]))
    assert all(cause in row.fault for row, cause in zip(failed, causes.values(), strict=True)) and not picture.fault


def test_braces_stand_for_what_a_shell_makes_of_them_and_a_real_file_wins():
    write_folder("s", {f"{name}.tar": tar_bytes({"a.png": b"-"}) for name in ("009", "010", "011", "{1,2}")})
    assert names("s/{009..010}.tar") == names("s/{009,010}.tar") == names("s/009.tar", "s/010.tar")
    assert names("s/{1,2}.tar") == ["{1,2}.tar#member=a.png"]
    assert split_arguments("s", ["s/{009..010}.tar", "{s,t}?"]) == (["s", "s/{009..010}.tar"], ["{s,t}?"])
