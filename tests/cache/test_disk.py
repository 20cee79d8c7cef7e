"""What the cache folder keeps when it, or its disk, is full."""

import itertools
import stat
import subprocess
import sys
import time
from types import SimpleNamespace

import diskcache
import numpy as np
import pytest

from prefill_pool.cache import disk
from prefill_pool.cache.disk import DiskTier
from prefill_pool.cache.schema.entry import Entry, pack
from prefill_pool.configs.settings import Settings
from prefill_pool.jobs.backends import with_user_cache
from tests.support.disk import SmallDisk
from tests.support.processes import COMMAND
from tests.support.samples import write_pictures

ENTRY = Entry(np.zeros(40_000, np.uint8))
CAP = 100 * 41_000


def key(number):
    return f"tile:0123abcd:{number:064x}"


def hits(numbers, *tiers):
    """Makes one pass, in which the tiers take turns as workers do."""
    count = 0
    for number, tier in zip(numbers, itertools.cycle(tiers)):
        if tier.get(key(number)):
            count += 1
        else:
            tier.put(key(number), ENTRY)
            assert tier.peek(key(number))
    return count


@pytest.mark.parametrize("workers", [1, 2])
def test_each_pass_over_more_than_fits_finds_most_of_what_fits_even_with_new_files_in_front(tmp_path, workers):
    passes = [range(20, 174), range(20, 174), range(20, 174), range(15, 174)]
    found = [hits(numbers, *(DiskTier(tmp_path, CAP) for _ in range(workers))) for numbers in passes]
    assert found[0] == 0 and min(found[1:]) >= 78
    assert sum(size for _, size in DiskTier(tmp_path, CAP).sizes()) <= CAP


def test_a_process_that_lives_on_keeps_as_much_and_comes_to_hold_new_work(tmp_path, monkeypatch):
    tier = DiskTier(tmp_path, CAP)
    assert min([hits(range(154), tier) for _ in range(3)][1:]) >= 78
    assert [hits(range(200, 260), tier) for _ in range(3)][-1] == 60
    monkeypatch.setattr(disk, "time", SimpleNamespace(time=lambda: time.time() + 3600))
    assert [hits(range(300, 380), tier) for _ in range(2)] == [0, 80]


def test_an_earlier_releases_folder_opens_whole_and_gives_way_to_new_work(tmp_path):
    with diskcache.Cache(tmp_path, eviction_policy="least-recently-used") as earlier:
        for number in range(95):
            earlier.set(key(number), pack(key(number), ENTRY))
    assert hits(range(95), DiskTier(tmp_path, CAP)) == 95
    assert [hits(range(100, 190), DiskTier(tmp_path, CAP)) for _ in range(2)] == [0, 90]


def test_a_new_cache_folder_and_the_default_one_are_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "prefill-pool").mkdir(0o755)
    for folder in (DiskTier(tmp_path / "new", CAP).path, with_user_cache(Settings()).cache_dir):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_damaged_index_is_a_counted_miss(tmp_path):
    (tmp_path / "cache.db").write_bytes(b"not an index" * 100)
    tier = DiskTier(tmp_path, CAP)
    tier.put(key(0), ENTRY)
    assert (tier.get(key(0)), tier.errors) == (None, 2)


def test_clearing_takes_files_that_were_cut_short_and_leaves_another_programs_entries(tmp_path):
    (tier := DiskTier(tmp_path, CAP)).put(key(0), ENTRY)
    with diskcache.Cache(tmp_path) as other:
        other.set("theirs", bytes(40_000))
        other.disk.store(bytes(40_000), read=False)
        assert tier.clear() > 40_000 and list(other) == ["theirs"] and other["theirs"]
    assert len(list(tmp_path.rglob("*.val"))) == 1


FILL = """
import sys, numpy as np
from prefill_pool.cache.disk import DiskTier
from prefill_pool.cache.schema.entry import Entry
tier = DiskTier(sys.argv[1], 10**9)
for number in range(int(sys.argv[2])):
    tier.put(f"tile:0123abcd:{number:064x}", Entry(np.zeros(40_000, np.uint8)))
print(tier.errors)
"""


@pytest.mark.namespaces
def test_a_cache_leaves_room_on_its_disk_and_one_that_cannot_be_made_is_done_without(tmp_path):
    with SmallDisk(tmp_path / "disk", "8m") as small:
        fill = [*small.prefix, sys.executable, "-c", FILL]
        with small.full():
            assert int(subprocess.check_output([*fill, tmp_path / "disk/cache", "3"])) == 3
        assert 0 < int(subprocess.check_output([*fill, tmp_path / "disk/cache", "250"])) < 250
        (small.view / "answers.csv").write_bytes(bytes(20_000))


@pytest.mark.namespaces
def test_on_a_full_disk_ask_uses_what_is_cached_and_the_cache_can_be_cleared(tmp_path, tiny_model):
    def succeed(*arguments):
        command = [*small.prefix, COMMAND, *arguments, "--cache-dir", tmp_path / "disk"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    photos = write_pictures(tmp_path / "photos", "a.png", "b.png")
    question = ["Which?", "--choices", "cat,dog", "--model", tiny_model, "--precision", "f32"]
    with SmallDisk(tmp_path / "disk", "8m") as small:
        succeed("ask", photos / "a.png", *question)
        with small.full():
            assert "10 tiles, 5 encoded" in succeed("ask", photos, *question)
            assert "freed 0" not in succeed("cache", "clear")
            assert "empty" in succeed("cache", "info")
