"""Archives that are damaged, too large or made to do harm."""

import bz2
import gzip
import lzma
import random
import struct
import tracemalloc
from functools import partial

import pytest

from prefill_pool.configs.errors import RequestError
from prefill_pool.storage import content, zips
from prefill_pool.storage.archives import member_names
from prefill_pool.storage.stores import StorageError
from tests.support.archive_bytes import tar_bytes, zip_bytes
from tests.support.shelf import MEMBERS, PACKERS, deflate64_bytes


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
    monkeypatch.setattr(content, "MAX_MEDIA_BYTES", 100)
    shelf.put(PACKERS[kind]({"large": bytes(101), "small": bytes(100)}))
    assert "larger than the limit" in shelf.fault("large") and shelf.read("small") == bytes(100)


@pytest.mark.parametrize("kind", ["ustar", "stored"])
def test_memory_does_not_hold_the_members(shelf, kind):
    shelf.put(PACKERS[kind]((f"{number:090}", b"") for number in range(6000)))
    assert peak_bytes(lambda: sum(1 for _ in member_names(str(shelf.path)))) < 700_000  # the names alone take more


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
