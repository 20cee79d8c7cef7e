"""Each kind of miss is provoked, and found named in the counts and in the summary."""

import random
import re
from collections import Counter
from functools import partial

import fakeredis
import pytest
import redis
from prometheus_client import generate_latest

from prefill_pool.api import Pool, run
from prefill_pool.cache import record
from prefill_pool.cache.disk import DiskTier
from prefill_pool.cache.inventory import clear, holdings
from prefill_pool.cache.redis_tier import RedisTier, pipelined
from prefill_pool.cli.display import print_reuse
from prefill_pool.pipeline.progress import Progress
from prefill_pool.server.metrics import Metrics
from prefill_pool.workers.advice import without_detail_advice
from tests.support.samples import chat, image, write_batch
from tests.support.tiny_model import write_tiny_model

TILES, PICTURE_TOKENS = 5, 91  # of one picture
NO_REUSE = {"prefix_cache": False, "memory_cache_bytes": 0}


def stats_of(rig, *bodies):
    """Of these requests alone, each answered by itself."""
    start, before = rig.pool.snapshot(), rig.counts.copy()
    for body in bodies:
        rig.answer(body)
    return rig.pool.snapshot().since(start, rig.counts - before, 1).document()


def misses(stats):
    assert sum(stats["misses"].values()) == stats["tiles"]["encoded"]
    return +Counter(stats["misses"])


def unshared(stats):
    return stats["prompt_tokens"]["text_before_picture"]


def pictures(count):
    return [chat(image(seed), max_tokens=1) for seed in range(count)]


@pytest.fixture
def summary(capsys):
    def printed(stats):
        print_reuse(Progress(0), stats)
        return capsys.readouterr().err

    return printed


@pytest.fixture
def run_on_disk(tiny_model, tmp_path):
    """Each call has a pool of its own, and shares only the cache folder."""

    def stats(bodies, **settings):
        (tmp_path / "out").unlink(missing_ok=True)
        usual = {"model": str(tiny_model), "precision": "f32", "in_process": True, "cache_dir": tmp_path / "cache"}
        return run(write_batch(tmp_path / "in", bodies), tmp_path / "out", **usual | settings).stats

    return stats


def test_new_pictures_need_no_advice(rig, summary):
    stats = stats_of(rig, *pictures(2))
    assert (misses(stats), stats["advice"], summary(stats)) == ({"new": 2 * TILES}, [], "")
    assert stats["saved"] == {"encoding_s": 0, "prefill_s": 0}


def test_other_weights_are_named_by_a_pool_that_shares_only_the_disk(run_on_disk, summary):
    run_on_disk(pictures(1))
    stats = run_on_disk(pictures(2), weights="int8")
    assert misses(stats) == {"other_settings": TILES, "new": TILES}
    assert "cached with weights 'stored', and are now wanted with weights 'int8'" in summary(stats)


def test_another_detail_or_model_is_named_but_never_across_salts(rig, new_rig, tiny_model, tmp_path, summary):
    rig.answer(chat(image(1)))
    low = stats_of(rig, chat(image(1, detail="low")), chat(image(1, detail="low"), cache_salt="theirs"))
    assert misses(low) == {"other_settings": 1, "new": 1}
    assert "cached with detail 'high', and are now wanted with detail 'low'" in summary(low)
    for name, named in [("other", "model 'other':"), (tiny_model.name, rf"model '{tiny_model.name} \(\w{{8}}\)':")]:
        (tmp_path / name).mkdir()
        other = type(rig)(write_tiny_model(tmp_path / name, seed=1), redis=rig.redis)
        rig.answer(body := chat(image(1), cache_salt=name))
        assert re.search(f"cached with model '{tiny_model.name}.* wanted with {named}", summary(stats_of(other, body)))


@pytest.mark.parametrize("setting", ["memory_cache_bytes", "disk_cache_bytes"])
def test_the_room_that_is_advised_keeps_what_was_lost(tiny_model, tmp_path, summary, setting):
    def second_pass(size_bytes):
        settings = NO_REUSE | {setting: size_bytes, "model": str(tiny_model), "precision": "f32", "in_process": True}
        if setting == "disk_cache_bytes":
            settings["cache_dir"] = tmp_path / str(size_bytes)
        with Pool(**settings) as pool:
            for body in pictures(6) * 2:
                pool.answer(body)
            return pool.stats()

    stats = second_pass(60_000)
    assert misses(stats) == {"new": 6 * TILES, "lost": 6 * TILES}
    more_bytes = int(1000 * float(re.search(f"raise {setting} by (.+) kB", summary(stats))[1]))
    assert more_bytes < 2 * 6 * TILES * 4096
    assert misses(second_pass(60_000 + more_bytes)) == {"new": 6 * TILES}


def test_tiles_that_are_gone_from_a_real_redis_count_as_lost(new_rig, redis_server):
    client = redis_server.client
    new_rig(redis=client, **NO_REUSE).together(*pictures(1))
    client.delete(*client.keys("*:tile:*"), *client.keys("*:item:*"))
    stats = stats_of(new_rig(redis=client, **NO_REUSE), *pictures(1))
    assert misses(stats) == {"lost": TILES} and "raise private_redis_bytes by" in stats["advice"][0]


def test_a_record_with_a_gap_says_that_it_cannot_tell(rig, new_rig, summary):
    rig.answer(chat(image(1)))
    rig.redis.delete(*rig.redis.keys("*:tile:*"), *rig.redis.keys("*:record:page:*"))
    stats = stats_of(new_rig(redis=rig.redis, **NO_REUSE), chat(image(1)))
    assert misses(stats) == {"unknown": TILES} and summary(stats) == "Misses: 5 unknown\n"


def test_a_full_page_drops_its_oldest_rows(monkeypatch):
    monkeypatch.setattr(record, "ROWS_A_PAGE", 3)
    shared = RedisTier(partial(pipelined, fakeredis.FakeRedis(server=fakeredis.FakeServer())))
    writers = [record.Record(record.RecordTiers(shared, None)) for _ in range(2)]
    variant, files = record.Variant(*"abcdef"), [f"{number}00" for number in range(1, 6)]
    for number, file in enumerate(files):
        assert writers[number % 2].history(file) == ({}, False) or number > 3
        writers[number % 2].add(file, variant, 10)
    histories = [record.Record(record.RecordTiers(shared, None)).history(file) for file in files]
    assert [history.bytes_since.get(variant) for history in histories] == [None, None, 30, 20, 10]
    assert histories[0].has_gaps


def test_a_redis_that_is_down_is_named(new_rig, summary):
    def refuse(commands):
        raise redis.ConnectionError

    stats = stats_of(new_rig(transport=refuse), chat(image(1)))
    assert misses(stats) == {"cache_down": TILES} and "Redis was down" in summary(stats)


def test_a_tile_that_another_worker_encoded_brings_its_cause(rig, new_rig):
    new_rig(redis=rig.redis, weights="int8").answer(chat(image(1)))
    prepared, helper = rig.prepare(chat(image(1))), new_rig(redis=rig.redis)
    helper.engine.help_with(prepared.tasks[0], prepared.media.__getitem__, 0)
    helper.step_until(lambda: helper.engine.tiles.encoded == TILES)
    rig.finish([rig.pipeline.submit(prepared)])
    assert rig.engine.tiles.encoded == 0 and misses(rig.pool.snapshot().document()) == {"other_settings": TILES}


def test_a_question_before_its_picture_is_counted_on_any_worker(rig, new_rig, summary):
    stats = stats_of(rig, chat("Who?", image(1)), chat("What?", image(1)))
    assert unshared(stats) == PICTURE_TOKENS and "put the picture first" in summary(stats)
    assert unshared(stats_of(new_rig(redis=rig.redis), chat("Where?", image(1)))) == PICTURE_TOKENS
    assert b"text_before_picture_tokens_total 91.0" in generate_latest(Metrics(rig.pool.snapshot()))


def test_text_that_changed_nothing_is_not_blamed(new_rig):
    rig = new_rig(redis_kv_bytes=0, kv_cache_bytes=150_000)  # holds KV of about two prompts
    same_text = [chat("Be brief.", image(seed), question) for question in ("Who?", "What?") for seed in range(4)]
    others = [chat("Other.", image(0), cache_salt="theirs"), chat(image(1), "The picture is first now.")]
    stats = stats_of(rig, *same_text, *others)
    assert (unshared(stats), stats["advice"]) == (0, []) and stats["prompt_tokens"]["hit_rate"] < 0.2
    assert unshared(stats_of(new_rig(prefix_cache=False), chat("Who?", image(1)), chat("What?", image(1)))) == 0


def test_a_warm_pool_prices_its_hits_as_the_cold_one_measured_or_not_at_all(rig, new_rig, summary):
    cold = stats_of(rig, body := chat(image(1), "Who is it, and what do they want?"), body)
    warm = stats_of(new_rig(redis=rig.redis), body)
    assert warm["tiles"]["prefix_hits"] == TILES
    assert all(0 < cold["saved"][name] == pytest.approx(warm["saved"][name], rel=0.15) for name in warm["saved"])
    assert re.fullmatch("The caches saved .* of encoding and .* of prefill.\n", summary(warm))
    rig.redis.delete(*rig.redis.keys("*:record:*"))
    assert stats_of(new_rig(redis=rig.redis), body)["saved"] == {"encoding_s": None, "prefill_s": None}


def test_a_hit_asks_nothing_of_the_record(rig, new_rig):
    def watched(commands):
        sent.extend(command[1] for command in commands)
        return pipelined(rig.redis, commands)

    sent = []
    rig.answer(chat(image(1)))
    other = new_rig(transport=watched)
    sent.clear()
    assert stats_of(other, chat(image(1)))["tiles"]["hit_rate"] == 1
    assert sent and not [key for key in sent if "record" in key]


def test_the_record_is_listed_and_cleared_with_the_cache(run_on_disk, tmp_path):
    run_on_disk(pictures(1))
    tier = DiskTier(tmp_path / "cache", 10**9)
    assert [row.entries for row in holdings(tier) if row.kind == "record"] == [4]  # the head, a page and two prices
    clear(tier)
    assert misses(run_on_disk(pictures(1))) == {"new": TILES}


def test_rounds_are_not_advised_against_their_own_details(rig):
    stats = stats_of(rig, chat(image(1, detail="low")), chat("Who?", image(1)), chat("What?", image(1)))
    about_detail, *others = stats["advice"]
    assert "detail 'low'" in about_detail and without_detail_advice(stats["advice"]) == others != []


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(1, 6))])
def test_every_encoded_tile_has_a_cause_whatever_happens(new_rig, seed):
    chance, first = random.Random(seed), new_rig(memory_cache_bytes=30_000)
    rigs = [first, new_rig(redis=first.redis, weights="int8", **NO_REUSE)]

    def request():
        parts = [image(chance.randrange(4), detail=chance.choice(["low", "high"])) for _ in range(chance.randint(1, 3))]
        parts.insert(chance.randint(0, len(parts)), chance.choice(["Who?", "What?"]))
        return chat(*parts, max_tokens=1, cache_salt=chance.choice("ab"))

    for _ in range(12):
        chance.choice(rigs).together(*(request() for _ in range(3)))
        keys = sorted(first.redis.keys("*:tile:*"))
        first.redis.delete(*chance.sample(keys, len(keys) // 2), "spare")
    kinds = set()
    for rig in rigs:
        stats = rig.pool.snapshot().document()
        kinds |= misses(stats).keys()
        told = sum(count for name, count in rig.counts.items() if name.startswith("misses."))
        assert told == stats["tiles"]["encoded"]
        assert unshared(stats) <= stats["prompt_tokens"]["computed"]
    assert kinds == {"new", "lost", "other_settings"}
