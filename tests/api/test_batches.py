"""Batch files through an in-process pool on the tiny model."""

import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from prefill_pool.api import Pool, RequestError, SetupError
from prefill_pool.pipeline.journal import Journal
from tests.support.processes import free_port
from tests.support.samples import (
    assert_same,
    batch_line,
    chat,
    drawing,
    image,
    read_bodies,
    read_rows,
    write_batch,
)

BODIES = [chat(image(seed % 3), f"Question\u2028{seed}") for seed in range(9)]


@pytest.fixture(scope="module")
def pool(tiny_model):
    with Pool(model=str(tiny_model), precision="f32", in_process=True) as pool:
        yield pool


@pytest.fixture
def files(tmp_path):
    return write_batch(tmp_path / "in.jsonl", BODIES), tmp_path / "out.jsonl"


def test_a_batch_equals_its_requests_alone_and_the_stats_add_up(pool, files, alone):
    stats = pool.run(*files).stats
    rows, bodies = read_rows(files[1]), read_bodies(files[1])
    assert [(row["custom_id"], row["line"], row["error"]) for row in rows] == [
        (f"id-{i}", i + 1, None) for i in range(9)
    ]
    assert_same(bodies, alone(*BODIES))
    assert (stats["requests"]["completed"], stats["items"]["total"], stats["tiles"]["total"]) == (9, 9, 45)
    assert stats["prompt_tokens"]["total"] == sum(body["usage"]["prompt_tokens"] for body in bodies)
    assert stats["tiles"]["encoded"] == sum(worker["tiles_encoded"] for worker in stats["workers"])


def test_bad_lines_fail_by_number_and_the_rest_run(pool, files):
    good = batch_line("good", chat("Hi"))
    faults = {
        "{broken": (None, "JSON"),
        "[1]": (None, "object"),
        "[" * 100_000: (None, "recursion"),
        '{"url": "/v1/embeddings"}': (None, "custom_id"),
        good: ("good", "repeats that of line 1"),
        batch_line("absent", chat(image("absent.png"))): ("absent", "absent.png"),
        batch_line("get", chat("Hi")).replace("POST", "GET"): ("get", "method"),
        batch_line("url", chat("Hi")).replace("chat/", ""): ("url", "/v1/completions"),
    }
    files[0].write_text("\n".join([good, *faults, batch_line("last", chat("Ho"))]))
    result = pool.run(*files)
    first, *failed, last = read_rows(files[1])
    assert first["error"] is last["error"] is None
    assert result.progress.failed == result.stats["requests"]["failed"] == len(faults)
    for number, (row, (custom_id, cause)) in enumerate(zip(failed, faults.values(), strict=True), 2):
        assert (row["custom_id"], row["line"], row["response"]["status_code"] // 100) == (custom_id, number, 4)
        assert row["error"]["message"].startswith(f"line {number}: ") and cause in row["error"]["message"]


def test_a_file_as_editors_save_it_equals_the_clean_one(pool, files, alone):
    files[0].write_bytes(b"\xef\xbb\xbf" + files[0].read_bytes().strip().replace(b"\n", b"\r\n \r\n"))
    pool.run(*files)
    assert_same(read_bodies(files[1]), alone(*BODIES))
    assert [row["line"] for row in read_rows(files[1])] == list(range(1, 18, 2))


def test_a_rerun_drops_a_torn_row_and_repeats_no_answered_one(pool, files):
    assert pool.run(*files, limit=4).progress.left == 5
    before = read_rows(files[1])
    files[1].write_bytes(files[1].read_bytes()[:-30])
    progress = pool.run(*files).progress
    assert (progress.kept, progress.answered) == (3, 6)
    assert all(row in read_rows(files[1]) for row in before[:3])


def test_a_rerun_follows_edits_and_loses_no_answer(pool, tmp_path, alone):
    drawing(1).save(tmp_path / "photo.png")
    files = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = {name: batch_line(name, chat(name)) for name in ("removed", "kept", "edited")}
    lines["photo"] = batch_line("photo", chat(image("photo.png")))
    files[0].write_text("\n".join(lines.values()))
    pool.run(*files)
    earlier = {row["custom_id"]: row for row in read_rows(files[1])}
    drawing(2).save(tmp_path / "photo.png")
    files[0].write_text("\n".join([lines["kept"], batch_line("edited", chat("new")), lines["photo"]]))
    assert pool.run(*files).progress.kept == 1
    assert read_rows(files[1])[0] == earlier.pop("kept") | {"line": 1}
    assert_same(read_bodies(files[1])[1:], alone(chat("new"), chat(image(2))))
    assert read_rows(tmp_path / "out.jsonl.removed") == list(earlier.values())


def test_a_failed_download_is_tried_again_on_resume(pool, tmp_path, alone):
    port = free_port()
    files = (
        write_batch(tmp_path / "in", [chat(image(f"http://127.0.0.1:{port}/photo.png")), chat("Hi")]),
        tmp_path / "out",
    )
    assert pool.run(*files).progress.first_error.startswith("line 1: cannot download")
    drawing(1).save(tmp_path / "photo.png")
    with HTTPServer(("127.0.0.1", port), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site:
        threading.Thread(target=site.handle_request, daemon=True).start()
        assert pool.run(*files).progress.kept == 1
    assert_same(read_bodies(files[1])[:1], alone(chat(image(1))))


def test_each_answer_is_on_disk_as_soon_as_it_exists(pool, files):
    seen = []
    pool.run(*files, on_progress=lambda progress: seen.append((progress.answered, len(read_rows(files[1])))))
    assert seen == [(count, count) for count in range(1, 10)]


def test_files_that_are_not_ours_to_write_are_left_alone(pool, files, tmp_path):
    other = tmp_path / "notes.json"
    other.write_text(json.dumps({"precious": True}))
    for output, cause in [(files[0], "is the input"), (other, "left alone")]:
        before = output.read_bytes()
        with pytest.raises(SetupError, match=cause):
            pool.run(files[0], output)
        assert output.read_bytes() == before
    with Journal(files[1]), pytest.raises(SetupError, match="another run"):
        pool.run(*files)


def test_one_request_is_answered_or_raises(pool, alone):
    assert_same([pool.answer(BODIES[0])], alone(BODIES[0]))
    with pytest.raises(RequestError, match="messages"):
        pool.answer({})
