import bz2
import gzip
import lzma
import random
import struct
import tarfile
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import inflate64
import pytest
from cachetools import LRUCache

from prefill_pool.configs.errors import RequestError
from prefill_pool.data.sources.folder import find_media
from prefill_pool.storage import archive_index, archives, limits, member_links, zips
from prefill_pool.storage.archives import member_names
from prefill_pool.storage.buckets import StorageError
from prefill_pool.storage.reader import ALLOW_ALL, MediaPolicy, MediaReader
from tests.support.archive_bytes import tar_bytes, zip_bytes

NAMES = ["b.jpg", "a/b c.jpg", "größe/写真.png", "long/" * 30 + "x.jpg", "100%41.jpg", "a#page=2", "../up", "end "]
MEMBERS = {name: name.encode() * 37 * place for place, name in enumerate(NAMES)}


def zip64_bytes(members):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 2)
        return zip_bytes(members)


def deflate64_bytes(members):
    def compressor(_method, _level):
        deflater = inflate64.Deflater()
        return SimpleNamespace(compress=deflater.deflate, flush=deflater.flush)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zipfile, "_check_compression", lambda _: None)
        patch.setattr(zipfile, "_get_compressor", compressor)
        return zip_bytes(members, 9)


PACKERS = {
    "ustar": partial(tar_bytes, format=tarfile.USTAR_FORMAT),
    "gnu": partial(tar_bytes, format=tarfile.GNU_FORMAT),
    "pax": tar_bytes,
    "stored": partial(zip_bytes, method=zipfile.ZIP_STORED),
    "deflate": partial(zip_bytes, comment=b"PK\5\6 is the mark of a zip's end record"),
    "deflate64": deflate64_bytes,
    "bzip2": partial(zip_bytes, method=zipfile.ZIP_BZIP2),
    "lzma": partial(zip_bytes, method=zipfile.ZIP_LZMA),
    "zip64": zip64_bytes,
    "self-extracting": lambda members: b"#!/bin/sh\n" * 99 + zip_bytes(members),
}


class Shelf:
    def __init__(self, folder):
        self.path, self.reader = folder / "x", MediaReader(ALLOW_ALL, folder)

    def put(self, data):
        self.path.write_bytes(data)
        self.job = self.reader.for_job()

    def names(self):
        return list(member_names(str(self.path)))

    def read(self, name):
        return self.job.read(f"x#member={name}")

    def contents(self):
        return [(name, self.read(name)) for name in self.names()]

    def fault(self, name):
        with pytest.raises(RequestError) as caught:
            self.read(name)
        assert caught.value.status == 400 and f"x#member={name}: " in caught.value.message
        return caught.value.message


@pytest.fixture
def shelf(tmp_path):
    return Shelf(tmp_path)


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
    wanted = {file.name: shelf.job.read(file.url) for file in find_media(tmp_path / "unpacked")}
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


def test_a_cut_or_damaged_tar_gives_what_it_still_has_and_then_says_so(shelf):
    whole = tar_bytes({name: name.encode() * 600 for name in "abc"})  # each takes 1536 bytes
    cuts = [whole[:size] for size in (1536, 1600, 2048, 2100, 3072, 4608)]
    for data in [*cuts, whole[:1540] + b"!" + whole[1541:], whole[:1536] + bytes(512) + whole[2048:]]:
        shelf.put(data)
        names = member_names(str(shelf.path))
        assert next(names) == "a" and shelf.read("a") == b"a" * 600
        with pytest.raises(StorageError, match=f"{shelf.path}: the archive is (cut short|damaged at byte)"):
            list(names)
        assert "no such member" not in shelf.fault("d")
    shelf.put(whole[:2100])
    assert "cut short" in shelf.fault("b")


@pytest.mark.parametrize(
    "data, cause",
    [
        (gzip.compress(tar_bytes(MEMBERS)), "as a whole with gzip.*decompress it to a plain .tar"),
        (bz2.compress(tar_bytes(MEMBERS)), "as a whole with bzip2"),
        (lzma.compress(tar_bytes(MEMBERS)), "as a whole with xz"),
        (zip_bytes(MEMBERS)[:-30], "cut short"),
        (zip_bytes(MEMBERS)[:100] + zip_bytes(MEMBERS)[200:], "damaged or cut short"),
        (b"!" + tar_bytes({"inner.zip": zip_bytes(MEMBERS)})[1:], "damaged at byte 0"),
        (b"<html>Not found</html>", "no zip or tar archive"),
        (b"", "empty file"),
    ],
    ids=range(8),
)
def test_what_cannot_be_read_in_place_is_refused_with_its_reason(shelf, data, cause):
    shelf.put(data)
    for read in (shelf.names, partial(shelf.read, "b.jpg")):
        with pytest.raises(RequestError, match=cause):
            read()


@pytest.mark.parametrize(
    "place, value, cause",
    [
        (8, b"\1", "it is encrypted"),
        (10, b"\x62", "compressed with PPMd"),
        (16, b"crc!", "its checksum is wrong"),
        (20, b"\1", "damaged"),
        (24, struct.pack("<L", 10), "more than the 10 bytes that its header says"),
        (24, struct.pack("<L", 1 << 29), "the limit of 256 MiB for a compressed member"),
        (42, b"\1", "its header is missing"),
        (42, b"\xff\xff\xff", "outside the archive"),
    ],
)
def test_a_bad_member_of_a_zip_fails_alone(shelf, place, value, cause):
    data = bytearray(zip_bytes({"bad": bytes(1000), "good": b"good"}))
    start = data.index(b"PK\1\2") + place
    data[start : start + len(value)] = value
    shelf.put(data)
    assert shelf.names() == ["bad", "good"] and cause in shelf.fault("bad") and shelf.read("good") == b"good"


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["deflate", "deflate64", "bzip2", "lzma"])
def test_a_member_that_lies_about_its_size_is_not_inflated(shelf, kind, monkeypatch):
    monkeypatch.setattr(zips, "_DEFLATE64_PIECE_BYTES", 8)
    data = bytearray(PACKERS[kind]({"bomb": bytes(4 << 20)}))
    struct.pack_into("<L", data, data.index(b"PK\1\2") + 24, 1000)
    shelf.put(data)
    assert peak_bytes(lambda: shelf.fault("bomb")) < 1 << 20


def test_reading_deflate64_leaves_nothing_in_memory(shelf):
    shelf.put(deflate64_bytes({"a": (data := random.Random(0).randbytes(100_000))}))
    assert peak_bytes(lambda: all(shelf.read("a") == data for _ in range(30))) < 2_000_000


@pytest.mark.parametrize("kind", ["pax", "stored"])
def test_a_member_past_the_limit_fails_alone(shelf, monkeypatch, kind):
    monkeypatch.setattr(limits, "MAX_MEDIA_BYTES", 100)
    shelf.put(PACKERS[kind]({"large": bytes(101), "small": bytes(100)}))
    assert "larger than the limit" in shelf.fault("large") and shelf.read("small") == bytes(100)


@pytest.mark.parametrize("kind", ["ustar", "stored"])
def test_memory_does_not_hold_the_members(shelf, kind):
    shelf.put(PACKERS[kind]((f"{number:090}", b"") for number in range(6000)))
    assert peak_bytes(lambda: sum(1 for _ in member_names(str(shelf.path)))) < 700_000  # the names alone take more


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


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        marks = [
            place for mark in (b"PK\1\2", b"PK\6\6", b"PK\5\6", b"ustar", b" path=") if (place := data.find(mark)) > 0
        ]
        place = chance.choice([*marks, chance.randrange(len(data) + 1)]) + chance.choice([0, 0, -133, -101, -3])
        place = max(0, place + chance.choice([0, chance.randrange(60)]))
        new = chance.choice([b"", b"\xff" * 8, b"\x80" + b"\xff" * 11, b"7" * 11, bytes(4), chance.randbytes(2)])
        new = chance.choice([new, new, bytes([chance.choice(b"0125SLKxg")])])
        data[place : chance.choice([place + len(new)] * 12 + [place, place + 30, len(data)])] = new
    return data


def with_valid_checksums(data):
    """Or else hardly any change to a tar's header would reach the code that reads it."""
    for start in range(0, len(data) - 511, 512):
        if data[start + 257 : start + 262] == b"ustar":
            data[start + 148 : start + 156] = b" " * 8
            data[start + 148 : start + 155] = b"%06o\0" % sum(data[start : start + 512])
    return data


@pytest.mark.parametrize("rounds", [60, pytest.param(4000, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("kind", PACKERS)
def test_mutated_archives_are_read_or_refused(shelf, kind, rounds):
    whole, chance, outcomes = PACKERS[kind](MEMBERS), random.Random(kind), set()
    for _ in range(rounds):
        shelf.put(data := with_valid_checksums(mutated(whole, chance)))
        names = []
        try:
            names.extend(member_names(str(shelf.path)))
        except StorageError:
            outcomes.add("refused")
        assert len(names) == len({*names})
        for name in names:
            try:
                member = shelf.read(name)
            except RequestError as error:
                assert error.status == 400
            else:
                outcomes.add("read")
                assert member in (data if b"ustar" in whole else MEMBERS.values())  # only a zip has checksums
    assert outcomes == {"read", "refused"}
