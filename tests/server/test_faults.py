"""A server on a thread of this process, so that a test can break its disk and its engine."""

import contextlib
import errno
import logging
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from prefill_pool.configs.errors import SetupError
from prefill_pool.engine.engine import Engine
from prefill_pool.server import dispatcher
from tests.support.samples import assert_same, chat, drawing, file_bytes, image
from tests.support.server import KEY, ThreadServer

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module", autouse=True)
def short_waits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatcher, "_POLL_S", 0.02)
        patch.setattr(dispatcher, "_FIRST_WAIT_S", 0.02)
        patch.setattr(dispatcher, "_SAY_AFTER_S", 0)
        yield


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    settings = {"max_queued_requests": 50, "body_timeout_s": 1.5, "media_hosts": ["127.0.0.1"]}
    with ThreadServer(tiny_model, tmp_path_factory.mktemp("faults") / "state", **settings) as server:
        yield server


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def answers(server, batch):
    batch = server.await_batch(batch, lambda now: now.status not in ("validating", "in_progress"))
    assert (batch.status, batch.error_file_id) == ("completed", None)
    return [row["response"]["body"] for row in server.rows_of(batch.output_file_id)]


def test_a_full_disk_refuses_an_upload_by_name_and_only_holds_a_batch_up(server, tmp_path, monkeypatch, alone):
    bodies = [chat(image(1), f"{line}") for line in range(3)]
    with monkeypatch.context() as patch:
        patch.setattr("prefill_pool.pipeline.replies.ReplyFile.append", no_space)
        batch = server.create_batch(tmp_path / "in.jsonl", bodies)
        server.await_batch(batch, lambda now: getattr(now, "setback", {"dead_jobs": 0})["dead_jobs"] > 3)
        patch.setattr("os.fsync", no_space)
        patch.setattr("tempfile.SpooledTemporaryFile.rollover", no_space)
        for size, folder in [(1, f"state folder {server.state_dir}"), (2 << 20, "temporary folder")]:
            with pytest.raises(openai.InternalServerError) as refused:
                server.openai.files.create(file=("big", bytes(size)), purpose="vision")
            assert refused.value.code == "disk_full" and folder in refused.value.message
    assert_same(answers(server, batch), alone(*bodies))
    assert not list(server.state_dir.rglob(".*"))


def test_a_crashed_engine_stops_the_server_and_the_next_has_its_batch_and_a_deleted_picture(
    tiny_model, tmp_path, monkeypatch, alone
):
    crash = threading.Event()
    with ThreadServer(tiny_model, tmp_path / "state") as server, monkeypatch.context() as patch:
        patch.setattr(Engine, "add", lambda *_: crash.wait(60) / 0)
        picture = server.openai.files.create(file=("a.png", file_bytes(drawing(3))), purpose="vision").id
        batch = server.create_batch(tmp_path / "in.jsonl", [chat(image(f"{picture}#a.png"))])
        server.openai.files.delete(picture)
        assert server.http.get(f"/v1/files/{picture}/content").status_code == 404
        assert server.http.post(CHAT, json=chat(image(picture))).json()["error"]["code"] == "media_error"
        crash.set()
        with pytest.raises(SetupError, match=r"the engine failed.*batches go on"):
            server.end.result(60)
    with ThreadServer(tiny_model, tmp_path / "state") as server:
        assert_same(answers(server, batch), alone(chat(image(3))))
    assert not list(server.state_dir.rglob(picture))


def test_stalled_bodies_keep_no_chat_out_and_time_out_and_those_who_leave_are_not_logged(server, caplog):
    def stall(path):
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port), 60))
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 9999\r\n\r\n"
        connection.sendall(head.encode() + b"{")
        return connection

    with contextlib.ExitStack() as stack:
        logging.getLogger("uvicorn").addHandler(caplog.handler)
        stack.callback(logging.getLogger("uvicorn").removeHandler, caplog.handler)
        connections = [stall(path) for _ in range(60) for path in (CHAT, "/v1/batches")]
        assert server.http.post(CHAT, json=chat("Hi")).is_success
        for connection in connections[:10]:
            connection.close()
        for connection in connections[10:]:
            assert stack.enter_context(connection.makefile("rb")).read().startswith(b"HTTP/1.1 408")
    assert not caplog.records


def test_slow_downloads_hold_up_neither_health_nor_stats_nor_other_chats(server):
    with socket.create_server(("127.0.0.1", 0)) as site, ThreadPoolExecutor(45) as threads:
        site.settimeout(10)
        for number in range(45):  # FastAPI's routes share 40 threads.
            url = f"http://127.0.0.1:{site.getsockname()[1]}/{number}"
            threads.submit(server.http.post, CHAT, json=chat(image(url)))
        with contextlib.ExitStack() as stack:
            downloads = [stack.enter_context(site.accept()[0]) for _ in range(45)]
            assert server.http.get("/health").is_success and server.stats()["workers"]
            assert server.http.post(CHAT, json=chat("Hi")).is_success
            for download in downloads:
                download.recv(4096)
                download.sendall(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_a_client_that_deletes_as_it_pages_meets_every_file_in_the_order_of_creation(server, order):
    files, met = server.openai.files, []
    created = [files.create(file=("a", b"a"), purpose="user_data").id for _ in range(7)]
    for file in files.list(purpose="user_data", limit=2, order=order):
        met.append(files.delete(file.id).id)
    assert met == (created if order == "asc" else created[::-1])


def test_batches_of_one_second_are_listed_newest_first(server):
    fields = {"endpoint": CHAT, "completion_window": "24h"}
    fields["input_file_id"] = server.openai.files.create(file=("blank", b"\n"), purpose="batch").id
    created = [server.openai.batches.create(**fields).id for _ in range(8)]
    assert [batch.id for batch in server.openai.batches.list(limit=3)][:8] == created[::-1]
