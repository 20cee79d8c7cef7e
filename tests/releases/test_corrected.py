"""What was made under the first release's decoding comes back only for files that it decoded rightly."""

import contextlib
import io
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageOps
from safetensors.numpy import load_file

from prefill_pool.api import Pool
from prefill_pool.cache.schema.keys import digest
from prefill_pool.data.questions import Question
from prefill_pool.media.items import digest_of
from prefill_pool.media.pictures import Picture
from prefill_pool.pipeline.backends.pool import Session
from prefill_pool.server.job import BatchFolder, run_batch
from prefill_pool.storage.content import Content
from tests.releases.rewriting import as_first_release, as_second_release, as_second_release_on_a_server
from tests.releases.test_stored import command
from tests.server.test_ask import Watched, ask
from tests.support.odd_pictures import CORRECTED, DRAWING, ORDINARY, REFUSED
from tests.support.profiles import SWAPPED
from tests.support.samples import (
    assert_same,
    cached_tokens,
    chat,
    differ,
    encoded,
    file_bytes,
    image,
    read_rows,
    write_batch,
)
from tests.support.server import ThreadServer

SAY = Question(text="Say", max_tokens=1)
FILES = CORRECTED | REFUSED | ORDINARY
BODIES = {name: chat(image(name), "What is it? " * 8) for name in FILES}  # long enough for KV to cover the picture


def released_pixels(data):
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if picture.mode.startswith(("I", "F")):
        levels = np.asarray(picture) * np.float32(255 / (1 if picture.mode == "F" else 65535))
        picture = Image.fromarray(np.rint(np.clip(levels, 0, 255)).astype(np.uint8))
    return picture.convert("RGB")


@contextlib.contextmanager
def as_the_release():
    with (
        mock.patch("prefill_pool.media.items.correction_of", lambda _: ""),
        mock.patch.object(Content, "derived", lambda self, name, compute: compute()),  # without its memo
        mock.patch("prefill_pool.pipeline.fingerprints.CORRECTIONS_VERSION", "0"),
        mock.patch("prefill_pool.pipeline.answering.corrections_by_name", lambda _: []),
        mock.patch.object(Picture, "size", property(lambda self: released_pixels(self.data).size)),
        mock.patch.object(Picture, "frames", lambda self: iter([released_pixels(self.data)])),
    ):
        yield


def write_files(folder):
    folder.mkdir(exist_ok=True)
    for name, data in FILES.items():
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture
def run(tiny_model, tmp_path):
    batch = write_batch(write_files(tmp_path) / "in.jsonl", BODIES.values())

    def run(output, **settings):
        with Pool(model=str(tiny_model), precision="f32", in_process=True, **settings) as pool:
            pool.run(batch, tmp_path / output)
        return rows_by_name(tmp_path / output)

    return run


def rows_by_name(path):
    return dict(zip(FILES, read_rows(path), strict=True))


def body(row):
    return row["response"]["body"]


@pytest.fixture
def assert_corrected(alone):
    def check(old, new):
        assert not any(row["error"] for row in old.values())
        assert {name for name in FILES if new[name]["error"]} == {*REFUSED}
        for name, data in CORRECTED.items():
            assert_same([body(new[name])], alone(chat(image(data), "What is it? " * 8)))
            assert differ(body(old[name]), body(new[name])), name

    return check


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_files_keep_their_digests_and_pixels(name):
    data = ORDINARY[name]
    assert digest_of(data, {"split": True}) == digest("item digest", data, '{"split":true}')
    assert next(Picture(data, name).frames()).tobytes() == released_pixels(data).tobytes()


def test_a_jpeg_with_a_profile_gets_a_new_digest():
    data = file_bytes(DRAWING, "JPEG", icc_profile=SWAPPED)
    assert digest_of(data, {"split": True}) != digest("item digest", data, '{"split":true}')


def test_in_a_cache_folder(run, assert_corrected, tmp_path):
    with as_the_release():
        old = run("old.jsonl", cache_dir=tmp_path / "cache")
    assert_corrected(old, new := run("new.jsonl", cache_dir=tmp_path / "cache"))
    assert encoded(*(body(new[name]) for name in ORDINARY)) == 0


def test_in_redis(run, assert_corrected, redis_server):
    with as_the_release():
        old = run("old.jsonl", redis=redis_server.url)
    assert_corrected(old, new := run("new.jsonl", redis=redis_server.url))
    for response in (body(new[name]) for name in ORDINARY):
        assert encoded(response) == 0 and response["usage"]["prompt_tokens"] - cached_tokens(response) <= 32


def test_in_an_output(run, assert_corrected):
    with as_the_release():
        old = run("out.jsonl")
    assert_corrected(old, new := run("out.jsonl"))
    assert {name for name in FILES if new[name]["id"] == old[name]["id"]} == {*ORDINARY}


@pytest.mark.parametrize("has_line_fingerprints", [True, False])
def test_a_row_that_cannot_be_checked_goes_if_its_files_ending_is_of_a_corrected_kind(
    run, rig, tmp_path, has_line_fingerprints
):
    with as_the_release():
        run("out.jsonl")
        as_second_release(tmp_path / "out.jsonl", tmp_path / "in.jsonl", rig.pipeline)
    if not has_line_fingerprints:
        as_first_release(tmp_path / "out.jsonl")
    for name in FILES:
        (tmp_path / name).unlink()
    kept = {name for name, row in run("out.jsonl").items() if not row["error"]}
    assert kept == {name for name in FILES if name.endswith((".jpg", ".png"))}
    write_files(tmp_path)
    answered = run("out.jsonl")
    assert answered["cut.jpg"]["error"]
    for name in CORRECTED:
        (tmp_path / name).unlink()
    unverified = run("out.jsonl")
    assert all(unverified[name] == answered[name] for name in CORRECTED)


def test_in_a_servers_unfinished_batch(new_rig, assert_corrected, tmp_path):
    def run_job():
        rig = new_rig(state_dir=tmp_path, media_folders=[write_files(tmp_path / "photos")])
        (folder := BatchFolder.of(rig.settings, "batch_1")).path.mkdir(parents=True, exist_ok=True)
        write_batch(folder.input, BODIES.values())
        rig.pool.start()
        with contextlib.closing(rig.pool):
            run_batch(Session(rig.pool, rig.pipeline).backend(), rig.settings, "batch_1")
        return rows_by_name(folder.rows)

    with as_the_release():
        old = run_job()
    assert_corrected(old, run_job())


def test_in_an_export(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path))

    def export(cache):
        flags = ["--model", tiny_model, "--precision", "f32", "--cache-dir", cache]
        command("cache", "export", *CORRECTED, *ORDINARY, "-o", "out.safetensors", *flags)
        return {name: tensor.tobytes() for name, tensor in load_file("out.safetensors").items()}

    with as_the_release():
        old = export("cache")
    assert (new := export("cache")) == export("empty")
    assert {name for name in new if new[name] == old[name]} == {*ORDINARY}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    with ThreadServer(tiny_model, tmp_path_factory.mktemp("server") / "state") as server:
        yield server


@pytest.fixture
def photos_asked_about(server, tmp_path):
    photos = write_files(tmp_path / "photos")
    with as_the_release():
        assert not ask(Watched(server), photos, [SAY], detail=None).progress.failed
    [model] = server.http.get("/v1/models").json()["data"]
    as_second_release_on_a_server(tmp_path / ".out.csv.ask", photos, SAY, model["fingerprint"])
    return photos


def test_ask_on_a_server_asks_again_about_corrected_files_only(server, photos_asked_about):
    progress = ask(Watched(server), photos_asked_about, [SAY], detail=None).progress
    assert (progress.kept, progress.answered) == (len(ORDINARY), len(CORRECTED))
    assert ask(Watched(server), photos_asked_about, [SAY], detail=None).progress.answered == 0


def test_what_a_server_said_of_a_file_that_is_away_stays_unless_its_kind_was_corrected(server, photos_asked_about):
    for name in ("float.tif", next(name for name in ORDINARY if name.endswith(".jpg"))):
        (photos_asked_about / name).unlink()
        (photos_asked_about / name).symlink_to("unmounted")
    progress = ask(Watched(server), photos_asked_about, [SAY], detail=None).progress
    assert (progress.unverified, progress.failed) == (1, len(REFUSED) + 1)
