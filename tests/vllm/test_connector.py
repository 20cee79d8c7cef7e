"""vLLM with the connector, against vLLM without it.

VLLM_TEST_PHOTOS names a folder of photos, and VLLM_TEST_CACHE a cache folder that spares encoding them on each run.
"""

import json
import os
from pathlib import Path
from statistics import median

import pytest

from tests.support.processes import cli
from tests.support.samples import drawing
from tests.vllm.serving import MODEL, Vllm, connector_flags

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1800)]

QUESTION = "Describe the picture."


@pytest.fixture
def photos(tmp_path):
    if folder := os.environ.get("VLLM_TEST_PHOTOS"):
        return sorted(Path(folder).absolute().iterdir())
    (tmp_path / "photos").mkdir()
    for seed in range(10):
        drawing(seed, (640, 480)).save(tmp_path / "photos" / f"{seed}.jpg")
    return sorted((tmp_path / "photos").iterdir())


def largest_differences(answers, others):
    """In the log-probabilities of the answers' tokens, which must be the same, and of their likeliest rivals."""
    chosen, rivals = [], []
    for (_, answer), (_, other) in zip(answers, others, strict=True):
        for got, wanted in zip(answer, other, strict=True):
            token = max(wanted, key=wanted.get)
            assert max(got, key=got.get) == token
            chosen.append(abs(got[token] - wanted[token]))
            rivals += [abs(got[rival] - wanted[rival]) for rival in (got.keys() & wanted.keys()) - {token}]
    return max(chosen), max(rivals)


def test_vllm_answers_from_the_pools_embeddings_as_from_its_own(photos, redis_server, tmp_path):
    cache = os.environ.get("VLLM_TEST_CACHE", tmp_path / "cache")
    flags = ["--model", MODEL, "--precision", "f32", "--in-process", "--redis", redis_server.url, "--cache-dir", cache]
    warming = cli("cache", "warm", photos[0].parent, *flags)
    assert warming.returncode == 0, warming.stderr

    with Vllm(tmp_path / "connected.log", *connector_flags(redis_server.url)) as vllm:
        vllm.ask("Hello.")  # A server's first request is slow, whatever it asks.
        shared = [vllm.ask(photo, QUESTION) for photo in photos]
        assert vllm.pictures_encoded == 0
        redis_server.stop()
        vllm.forget()
        without_redis = [vllm.ask(photo, QUESTION) for photo in photos[:2]]
        assert vllm.pictures_encoded == len(without_redis)

    with Vllm(tmp_path / "plain.log") as vllm:
        vllm.ask("Hello.")
        own = [vllm.ask(photo, QUESTION) for photo in photos]
        assert vllm.pictures_encoded == len(photos)

    own_s, shared_s = ([seconds for seconds, _ in answers] for answers in (own, shared))
    for photo, slow_s, fast_s in zip(photos, own_s, shared_s, strict=True):
        print(f"\n{photo.name}: first token after {slow_s:.2f} s alone, {fast_s:.2f} s with the connector", end="")
    print(f"\nMedians: {median(own_s):.2f} s and {median(shared_s):.2f} s, {median(own_s) / median(shared_s):.1f}x")
    (tmp_path / "answers.json").write_text(json.dumps({"shared": shared, "without_redis": without_redis, "own": own}))
    chosen, rivals = largest_differences(shared, own)
    print(f"Log-probabilities differ by at most {chosen:.4f}, and those of the next four tokens by {rivals:.4f}")
    assert chosen < 0.02  # vLLM resizes with torchvision and the pool with Pillow, which round some pixels apart
    print(f"With Redis killed, all differ by at most {max(largest_differences(without_redis, own[:2])):.4f}")
    assert max(largest_differences(without_redis, own[:2])) < 1e-3
