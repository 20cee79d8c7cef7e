import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from cachetools import LRUCache

from prefill_pool.configs.errors import RequestError
from prefill_pool.data.sources.folder import Walk
from prefill_pool.storage import archive_index, archives
from prefill_pool.storage import archive_index as member_links
from prefill_pool.storage.archives import member_names
from prefill_pool.storage.reader import MediaPolicy, MediaReader
from prefill_pool.storage.stores import StorageError
from tests.support.archive_bytes import tar_bytes, zip_bytes
from tests.support.shelf import MEMBERS, NAMES, PACKERS


@pytest.fixture
def indexings(monkeypatch):
    walks, walk = [], archives._members
    monkeypatch.setattr(archives, "_members", lambda *given: walks.append(1) or walk(*given))
    return walks


@pytest.mark.parametrize("kind", PACKERS)
@pytest.mark.parametrize("prefix", ["", "./"])
def test_members_come_as_they_were_packed(shelf, kind, prefix):
    shelf.put(PACKERS[kind]([(f"{prefix}a/", b""), *((prefix + name, data) for name, data in MEMBERS.items())]))
    assert shelf.contents() == list(MEMBERS.items())
    assert list(member_names(shelf.path.as_uri())) == NAMES
    assert shelf.read("./a/b c.jpg") == shelf.job.read(f"{shelf.path.as_uri()}#member=a/b%20c.jpg") == MEMBERS[NAMES[1]]
    assert "no such member" in shelf.fault("absent") and "not a file" in shelf.fault("a/")
    assert list(shelf.path.parent.iterdir()) == [shelf.path]
    shelf.put(PACKERS[kind]({}))
    assert shelf.names() == []


@pytest.mark.parametrize("pack", [tar_bytes, zip_bytes])
def test_the_last_member_of_a_name_has_it_and_earlier_ones_are_numbered(shelf, pack):
    shelf.put(pack([("a.png", b"1"), ("d/", b""), ("./a.png", b"2"), ("a~3.png", b"3"), ("d/", b""), ("a.png", b"4")]))
    assert shelf.contents() == [("a~1.png", b"1"), ("a~3~3.png", b"2"), ("a~3.png", b"3"), ("a.png", b"4")]


def test_a_hard_link_has_the_bytes_that_its_target_had_then(shelf):
    long, hard = "n" * 200, tarfile.LNKTYPE
    members = [(long, b"old"), ("link", (hard, f"./{long}")), (long, b"new"), (long, (hard, long))]
    for format in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        shelf.put(tar_bytes(members, format))
        assert shelf.contents() == [(f"{long}~1", b"old"), ("link", b"old"), (long, b"new")]
    shelf.put(tar_bytes({"link": (hard, "gone")}))
    assert shelf.names() == ["link"] and "the archive lacks" in shelf.fault("link")


def links(targets):
    return {name: (tarfile.SYMTYPE, target) for name, target in targets.items()}


@pytest.mark.parametrize("pack", [tar_bytes, zip_bytes])
def test_symbolic_links_give_the_files_that_the_unpacked_folder_has(shelf, tmp_path, pack):
    targets = {"first.png": "b/next.png", "b/next.png": "./../c/a.png", "c": "d/e/", "through.png": "c/../f.png"}
    targets |= {"d/e/up": "..", "d/e/top": "../..", "b/g": "../g", "g/b": "../b"}
    members = links(targets) | {"d/e/a.png": b"a", "d/f.png": b"f", "g/h.png": b"h"}
    shelf.put(pack(members))
    for name, data in members.items():
        (path := tmp_path / "unpacked" / name).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(targets[name]) if name in targets else path.write_bytes(data)
    wanted = {file.name: shelf.job.read(file.url) for file in Walk().folder(tmp_path / "unpacked")}
    assert dict(shelf.contents()) == wanted and len(wanted) == 9


@pytest.mark.parametrize("pack", [tar_bytes, zip_bytes])
def test_a_symbolic_link_that_leads_to_no_member_fails_alone(shelf, tmp_path, pack):
    (tmp_path / "beside").write_bytes(b"no member")
    targets = {"gone": "absent", "out": "../a", "beside": "./beside", "far": str(tmp_path / "beside"), "root": "/a"}
    shelf.put(pack(links(targets) | {"a": b"a"}))
    assert shelf.names() == [*targets, "a"] and shelf.read("a") == b"a"
    assert all(f"symbolic link to {target}, which" in shelf.fault(name) for name, target in targets.items())


def test_links_that_multiply_are_refused_and_the_files_are_still_read(shelf, monkeypatch):
    monkeypatch.setattr(member_links, "_BASE_STEPS", 1000)
    targets = {f"{level}/{side}": f"../{level + 1}" for level in range(30) for side in "ab"}
    shelf.put(tar_bytes(links(targets) | {"30/a": b"a"}))
    with pytest.raises(StorageError, match="too many names"):
        shelf.names()
    assert shelf.read("30/a") == b"a"


def test_a_member_is_found_by_any_spelling_that_only_it_has(shelf):
    composed, decomposed = "caf\u00e9", "cafe\u0301"
    shelf.put(zip_bytes({f"a\\{decomposed}": b"1", f"b/{composed}": b"2", composed: b"3", decomposed: b"4"}))
    assert shelf.names()[0] == f"a/{decomposed}"
    spellings = [f"a/{composed}", f"b\\{decomposed}", composed, decomposed]
    assert [shelf.read(name) for name in spellings] == [b"1", b"2", b"3", b"4"]


def test_names_that_are_not_marked_as_utf8_are_read(shelf):
    shelf.put(zip_bytes({"AA": b"1", "B": b"2"}).replace(b"AA", "ö".encode()).replace(b"B", b"\x81"))
    assert [shelf.read(name) for name in ("ö", "ü", "Б#encoding=cp866")] == [b"1", b"2", b"2"]
    assert "--encoding" in shelf.fault("Б") and "is no encoding" in shelf.fault("Б#encoding=zlib")
    shelf.put(tar_bytes({"caf\udce9": b"1"}, tarfile.GNU_FORMAT))
    assert shelf.contents() == [("caf\udce9", b"1")]


def test_joined_tars_are_read_to_their_end(shelf):
    shelf.put(tar_bytes({"a": b"1"}) + tar_bytes({"b": b"2"}))
    assert shelf.contents() == [("a", b"1"), ("b", b"2")]


def test_an_archive_is_indexed_once_and_anew_when_it_changed(shelf, indexings):
    members = {str(number): b"%d" % number for number in range(50)}
    shelf.put(tar_bytes(members))
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(shelf.read, members)) == list(members.values()) and len(indexings) == 1
    held = shelf.reader.lease("x#member=1")
    shelf.path.write_bytes(tar_bytes({"1": b"n"}))
    assert (held.content.data, shelf.reader.read("x#member=1")) == (b"1", b"n")


def test_a_settled_archive_is_indexed_once_for_all_requests(shelf, indexings, monkeypatch):
    monkeypatch.setattr(archives, "is_settled", lambda *_: True)
    shelf.put(zip_bytes(MEMBERS))
    assert [shelf.reader.read(f"x#member={name}") for name in shelf.names()] == list(MEMBERS.values())
    assert len(indexings) == 1


def test_an_archive_that_is_rewritten_between_index_and_read_is_indexed_again(shelf, monkeypatch):
    shelf.put(tar_bytes({"a": b"old a", "b": b"old b"}))
    find, rewrites = archive_index.ArchiveIndex.find, [tar_bytes({"b": b"new b", "a": b"new a", "c": bytes(9999)})]

    def find_and_rewrite(index, name):
        if rewrites:
            shelf.path.write_bytes(rewrites.pop())
        return find(index, name)

    monkeypatch.setattr(archive_index.ArchiveIndex, "find", find_and_rewrite)
    assert shelf.read("a") == b"new a"


def test_old_indexes_are_dropped_but_not_while_they_are_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_known", LRUCache(2))
    monkeypatch.setattr(archive_index, "_PAGE_ROWS", 2)
    rows = "SELECT count(*) FROM members"
    for number in range(20):
        (tmp_path / str(number)).write_bytes(tar_bytes(MEMBERS))
    first = next(listing := member_names(str(tmp_path / "0")))
    rows_before = archive_index._connection().execute(rows).fetchone()[0]
    assert all(list(member_names(str(tmp_path / str(number)))) == NAMES for number in range(1, 20))
    assert archive_index._connection().execute(rows).fetchone()[0] <= rows_before + 3 * len(NAMES)
    assert [first, *listing] == NAMES


def test_members_and_pages_obey_the_policy_of_their_file(tmp_path):
    (allowed := tmp_path / "in").mkdir()
    (allowed / "b").write_bytes(b"beside it")
    (allowed / "link.tar").symlink_to(tmp_path / "x.tar")
    for folder in (tmp_path, allowed):
        (folder / "x.tar").write_bytes(tar_bytes({"a/../b": b"member"}))
    reader = MediaReader(MediaPolicy(folders=(allowed,), hosts=()), allowed)
    assert reader.read("x.tar#member=a/../b#page=1") == b"member"
    for url in ("../x.tar#member=a/../b", "../x.tar#member=a/../in/b", "link.tar#member=a", "../x.tar#page=1"):
        with pytest.raises(RequestError, match="media_folders does not allow"):
            reader.read(url)
