import logging
import random
import threading
from itertools import chain, repeat
from types import SimpleNamespace

import pytest

from prefill_pool.configs.errors import SetupError
from prefill_pool.jobs.batch import answer_batch
from prefill_pool.storage import buckets, retries, stores
from prefill_pool.storage.bucket_output import BucketOutput
from prefill_pool.storage.reader import Unreadable, is_local, media_name
from prefill_pool.storage.stores import StorageError
from tests.support.mock_s3 import TOKEN
from tests.support.s3 import KEY, SECRET
from tests.support.samples import chat, write_batch

pytestmark = pytest.mark.usefixtures("store")

ODD_KEYS = ["a b.jpg", " a ", "100%.jpg", "%2e%2e/%41", "x#page=2", "what?.jpg", "a+b&c=d.jpg", "größe/写真.jpg"]


def in_turn(*faults):
    remaining = chain(faults, repeat(None))
    return lambda method, key: next(remaining)


def test_keys_are_literal(store, reader, tmp_path):
    for key in ODD_KEYS:
        (tmp_path / "file").write_text(key)
        buckets.upload(tmp_path / "file", f"s3://bucket/in/{key}")
    assert store.objects == {f"in/{key}": key.encode() for key in ODD_KEYS}
    urls = list(buckets.list_objects("s3://bucket/in"))
    assert urls == list(map(media_name, urls)) == [f"s3://bucket/in/{key}" for key in sorted(ODD_KEYS)]
    assert [reader.read(url).decode() for url in urls] == sorted(ODD_KEYS)
    assert all(map(buckets.is_object, urls)) and not any(map(is_local, urls))
    assert not any(map(buckets.is_object, ["s3://bucket", "s3://bucket/", "s3://bucket/in", "s3://bucket/in/"]))


@pytest.mark.parametrize("seed", range(3))
def test_a_listing_is_lazy_and_has_each_key_once_whatever_fails_on_the_way(store, monkeypatch, seed):
    keys, chance = [f"in/{number // 10}/{number}" for number in range(60)], random.Random(seed)
    store.objects = dict.fromkeys([*keys, "in.jpg", "inner/a"], b"x") | {"in/": b"", "in/3/": b""}
    store.page_keys = 7
    monkeypatch.setattr(buckets, "_PAGE_KEYS", 10)
    assert next(buckets.list_objects("s3://bucket/in/")) and len(store.requests) == 2
    store.interfere = lambda *_: chance.choice([(503, "SlowDown"), (429, "Busy"), "cut", None, None, None, None])
    assert list(buckets.list_objects("s3://bucket/in")) == [f"s3://bucket/{key}" for key in sorted(keys)]


def test_a_large_file_goes_and_comes_in_pieces_and_whole_or_not_at_all(store, monkeypatch, tmp_path):
    monkeypatch.setattr(buckets, "_PIECE_BYTES", 1000)
    (path := tmp_path / "file").write_bytes(data := random.Random(0).randbytes(4500))
    store.interfere = in_turn(None, None, (403, "AccessDenied"))
    with pytest.raises(StorageError, match="cannot write s3://bucket/out: access is denied"):
        buckets.upload(path, "s3://bucket/out")
    assert not store.objects
    store.interfere = in_turn(None, None, (503, "SlowDown"))
    buckets.upload(path, "s3://bucket/out")
    assert store.objects == {"out": data} and len(store.parts) == 5

    store.interfere = in_turn(None, None, "cut", (500, "InternalError"))
    buckets.download("s3://bucket/out", copy := tmp_path / "copy")
    assert copy.read_bytes() == data
    store.interfere = lambda method, key: store.objects.update(out=data[::-1]) if method == "GET" else None
    with pytest.raises(StorageError, match="s3://bucket/out: it changed while"):
        buckets.download("s3://bucket/out", copy)
    assert copy.read_bytes() == data and sorted(tmp_path.iterdir()) == [copy, path]
    with pytest.raises(StorageError, match=r"No such file.*absent"):
        buckets.upload(tmp_path / "absent", "s3://bucket/out")


def test_empty_objects_go_and_come(store, reader, tmp_path):
    (tmp_path / "empty").touch()
    buckets.upload(tmp_path / "empty", "s3://bucket/empty")
    buckets.download("s3://bucket/empty", tmp_path / "copy")
    assert reader.read("s3://bucket/empty") == (tmp_path / "copy").read_bytes() == b""


def test_throttling_a_cut_answer_and_a_short_absence_are_outlived(store, reader):
    store.objects["a"], store.interfere = b"bytes", in_turn((503, "SlowDown"), (408, "Late"), "cut")
    store.stop()
    (restart := threading.Timer(0.1, store.start)).start()
    assert reader.read("s3://bucket/a") == b"bytes" and len(store.requests) == 4
    restart.join()


@pytest.mark.parametrize("failure_s, later_attempts", [(0, 19), (15, 0)], ids=["quick to fail", "slow to fail"])
def test_a_dead_store_is_waited_for_once_and_used_again_when_it_is_back(store, monkeypatch, failure_s, later_attempts):
    passed_s = []
    for module in (stores, retries):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: sum(passed_s), sleep=passed_s.append))
    store.objects["a"], store.interfere = b"bytes", lambda *_: passed_s.append(failure_s) or (503, "SlowDown")
    for line in range(20):
        with pytest.raises(StorageError, match=f"s3://bucket/{line}: the store keeps throttling") as caught:
            buckets.fetch(f"s3://bucket/{line}")
        assert caught.value.status == 502 and 60 < sum(passed_s) < 80
    assert len(store.requests) - store.count("GET", "0") == later_attempts and store.count("GET", "0") > 1
    store.interfere = in_turn()
    passed_s.append(30)
    assert buckets.fetch("s3://bucket/a")[0] == b"bytes"


def test_a_store_that_stays_silent_is_given_up(store, monkeypatch):
    monkeypatch.setattr(stores, "_PATIENCE_S", 0.02)
    monkeypatch.setattr(stores, "_SILENCE_TIMEOUT_S", 0.1)
    store.interfere = lambda *_: "silent"
    with pytest.raises(StorageError, match="the store is unreachable") as caught:
        buckets.fetch("s3://bucket/a")
    assert caught.value.status == 502


@pytest.mark.parametrize(
    "url, fault, cause",
    [
        ("s3://bucket/a", None, "s3://bucket/a: no such key"),
        ("s3://other/a", None, "s3://other/a: no such bucket"),
        ("s3://bucket/a", (403, "SignatureDoesNotMatch"), "access is denied (403 SignatureDoesNotMatch)"),
        ("s3://bucket/a", (400, "ExpiredToken"), "the store answered 400 ExpiredToken"),
        ("s3://bucket/a", (301, "PermanentRedirect"), "set AWS_REGION"),
        ("s3://bucket/a", (403, "InvalidObjectState"), "must be restored"),
        ("s3://bucket/a", (500, "InternalError"), "the store answered 500 InternalError"),
        ("s3://bucket/status: 503", (403, "AccessDenied"), "access is denied"),
        ("s3://bucket/a", "away", "the store is unreachable (connection refused)"),
        (f"s3://bucket/a?X-Amz-Signature={SECRET}", None, "s3://bucket/a: no such key"),
        (f"s3://{KEY}:{SECRET}/x@bucket/a", None, "s3://bucket/a: it names no bucket"),
        ("s3://bucket//a", None, "doubled slash"),
        ("s3://bucket/in/", None, "not an object"),
    ],
)
def test_a_failure_names_its_cause_and_no_secret(store, reader, monkeypatch, caplog, capfd, url, fault, cause):
    monkeypatch.setattr(stores, "_PATIENCE_S", 0.02)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://user:password@127.0.0.1:{store.port}")
    caplog.set_level(logging.DEBUG)
    store.interfere = lambda *_: fault
    if fault == "away":
        store.stop()
    with pytest.raises(Unreadable) as caught:
        reader.read(url)
    assert cause in caught.value.message
    said = [*capfd.readouterr(), caplog.text, media_name(url), repr(caught.value), repr(caught.value.__context__)]
    assert not [secret for secret in (KEY, SECRET, TOKEN, "password") if secret in str(said)]


@pytest.mark.parametrize(
    "name, value",
    [
        ("AWS_ENDPOINT_URL", "user:hidden@127.0.0.1:PORT"),
        ("AWS_ENDPOINT_URL", "http://user:hid/den@127.0.0.1:PORT"),
        ("AWS_ENDPOINT_URL", "http://user:hidden@127.0.0.1:PORTx"),
        ("AWS_ENDPOINT_URL", "http://user:hidden@127.0.0.1:PORT "),
        ("AWS_SESSION_TOKEN", "hidden\n"),
        ("AWS_ACCESS_KEY_ID", "hidden\r"),
    ],
)
def test_a_mistyped_variable_is_named_and_not_shown(store, monkeypatch, capfd, name, value):
    monkeypatch.setenv(name, value.replace("PORT", str(store.port)))
    with pytest.raises(StorageError, match=name) as caught:
        buckets.is_object("s3://bucket/a")
    assert "hid" not in str([caught.value, capfd.readouterr()])


def test_azure_and_google_are_read_too(store, reader, monkeypatch):
    endpoint, store.objects["a b"] = store.environment["AWS_ENDPOINT_URL"], b"bytes"
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", endpoint)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "a2V5")
    key = '"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": true'
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", f'{{{key}, "gcs_base_url": "{endpoint}"}}')
    assert reader.read("az://bucket/a b") == reader.read("gs://bucket/a b") == b"bytes"


@pytest.mark.parametrize("prefix", ["", "in/"])
@pytest.mark.parametrize("odd", ["/b", "x//b", "x/./b", "x/../b"])
def test_a_key_that_the_client_cannot_read_fails_alone(store, reader, prefix, odd):
    store.objects = {prefix + key: key.encode() for key in ["a", "b", odd, "z"]}
    urls = list(buckets.list_objects(f"s3://bucket/{prefix}"))
    assert urls == [f"s3://bucket/{key}" for key in sorted(store.objects)]
    with pytest.raises(Unreadable, match="doubled slash"):
        reader.read(urls.pop(urls.index(f"s3://bucket/{prefix}{odd}")))
    assert list(map(reader.read, urls)) == [b"a", b"b", b"z"]


@pytest.mark.parametrize("refusal", [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")])
@pytest.mark.parametrize("first", range(4))
def test_a_bucket_is_followed_to_its_region(store, reader, monkeypatch, tmp_path, refusal, first):
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    store.objects["a"], store.region, store.wrong_region = b"bytes", "eu-north-1", refusal
    (tmp_path / "a").write_bytes(b"bytes")
    steps = [
        lambda: reader.read("s3://bucket/a") == b"bytes",
        lambda: buckets.is_object("s3://bucket/a"),
        lambda: list(buckets.list_objects("s3://bucket")) == ["s3://bucket/a"],
        lambda: buckets.upload(tmp_path / "a", "s3://bucket/a") is None,
    ]
    assert all(step() for step in steps[first:] + steps[:first])
    assert len(store.requests) == len(steps) + 2


@pytest.fixture
def profiles(store, monkeypatch, tmp_path):
    """The endpoint and keys are only in ~/.aws. The machine's role would come from the mock too."""
    for name in [*store.environment, "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"]:
        monkeypatch.delenv(name)
    endpoint, store.objects["a"], store.region = store.environment["AWS_ENDPOINT_URL"], b"bytes", "eu-north-1"
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", endpoint)
    (tmp_path / "keys.json").write_text('{"Version": 1, "AccessKeyId": "process", "SecretAccessKey": "hidden"}')
    sections = {
        "default": "",
        "profile work": "",
        "profile keyless": "",
        "profile process": f"credential_process = cat {tmp_path}/keys.json",
        "profile lapsed": "credential_process = sh -c 'echo hidden >&2; exit 1'",
    }
    place = f"region = eu-north-1\nendpoint_url = {endpoint}"
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text("".join(f"[{name}]\n{place}\n{it}\n" for name, it in sections.items()))
    keys = [f"[{name}]\naws_access_key_id = {name}\naws_secret_access_key = hidden\n" for name in ("default", "work")]
    (tmp_path / ".aws/credentials").write_text("".join(keys))


@pytest.mark.parametrize("name", [None, "", "work", "process"])
def test_a_profile_gives_the_keys_the_region_and_the_endpoint(store, profiles, reader, monkeypatch, name):
    if name is not None:
        monkeypatch.setenv("AWS_PROFILE", name)
    assert list(map(reader.read, buckets.list_objects("s3://bucket"))) == [b"bytes"]
    assert store.access_keys == {name or "default"} and len(store.requests) == 2


@pytest.mark.parametrize("name", ["absent", "keyless", "lapsed"])
def test_a_profile_without_keys_is_named_and_no_other_identity_stands_in(store, profiles, monkeypatch, name):
    monkeypatch.setenv("AWS_PROFILE", name)
    monkeypatch.setattr(stores, "_CREDENTIALS_PATIENCE_S", 0)
    for attempt in (buckets.fetch, lambda url: list(buckets.list_objects(url))):
        stores._connect.cache_clear()
        with pytest.raises(StorageError, match=f"AWS profile.*{name}") as caught:
            attempt("s3://bucket/a")
        assert "hidden" not in caught.value.message and not store.requests


@pytest.mark.parametrize("size", [10, 2500])
def test_an_upload_has_the_content_type_of_its_ending(store, monkeypatch, tmp_path, size):
    monkeypatch.setattr(buckets, "_PIECE_BYTES", 1000)
    (tmp_path / "draft").write_bytes(bytes(size))
    wanted = {"o.HTML": "text/html; charset=utf-8", "o.json": "application/json", "o": "application/octet-stream"}
    for key in wanted:
        buckets.upload(tmp_path / "draft", f"s3://bucket/{key}")
    assert store.content_types == wanted


def start_batch(folder):
    """Goes as far as opening the output, and raises InterruptedError where the model would start."""

    def open_backend():
        raise InterruptedError

    answer_batch(write_batch(folder / "in", [chat("Hello")]), "s3://bucket/out.jsonl", open_backend)


def test_an_output_that_may_be_written_but_not_looked_for_names_the_missing_right(store, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    store.interfere = lambda method, key: (403, "AccessDenied") if method == "HEAD" else None
    with pytest.raises(SetupError, match="s3:ListBucket"):
        start_batch(tmp_path)


@pytest.mark.parametrize("exists", [False, True])
def test_the_answers_for_a_bucket_are_private_on_this_machine(store, monkeypatch, tmp_path, exists):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    journal = BucketOutput("s3://bucket/out.jsonl").path
    if exists:
        journal.parent.mkdir(parents=True)
        journal.touch(0o644)
    with pytest.raises(InterruptedError):
        start_batch(tmp_path)
    assert [path.stat().st_mode & 0o777 for path in [journal, *journal.parents[:3]]] == [0o600, *[0o700] * 3]
    assert journal.parents[2] == tmp_path / "prefill-pool"
