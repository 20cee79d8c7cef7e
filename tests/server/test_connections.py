"""Clients that connect and then say nothing, or too little."""

import contextlib
import resource
import socket
import stat

import httpx
import pytest

from prefill_pool.server import http_server
from tests.support.samples import chat
from tests.support.server import KEY, Server, ThreadServer

CHAT = "/v1/chat/completions"


def connect(stack, server, sent=b""):
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port), 60))
    connection.sendall(sent)
    return connection


def test_more_silent_or_stalled_connections_than_files_keep_nobody_out_and_log_nothing(tiny_model, tmp_path):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    stalled = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 9\r\n\r\n".encode()
    limited = ["prlimit", "--nofile=1024"]
    with Server(tiny_model, tmp_path / "state", prefix=limited, in_process=True) as server:
        logged = server.log.read_text()
        with contextlib.ExitStack() as stack:
            for _ in range(1100):
                connect(stack, server)
            assert httpx.post(server.url + CHAT, json=chat("Hi"), headers=server.http.headers, timeout=60).is_success
        with contextlib.ExitStack() as stack:
            for _ in range(1100):
                connect(stack, server, stalled)
            assert httpx.get(f"{server.url}/health", timeout=60).is_success
            assert httpx.get(f"{server.url}/stats", headers=server.http.headers, timeout=60).status_code == 429
        assert server.log.read_text() == logged


@pytest.fixture(scope="module")
def impatient(tiny_model, tmp_path_factory):
    (state := tmp_path_factory.mktemp("connections") / "state").mkdir(0o755)
    with pytest.MonkeyPatch.context() as patch, ThreadServer(tiny_model, state) as server:
        patch.setattr(http_server, "_HEADER_TIMEOUT_S", 0.5)
        yield server


def test_headers_have_a_deadline_and_a_request_that_has_begun_does_not(impatient):
    head, health = f"Host: x\r\nAuthorization: Bearer {KEY}\r\n", b"GET /health HTTP/1.1\r\nHost: x\r\n"
    with contextlib.ExitStack() as stack:
        begun = connect(stack, impatient, f"POST /scale HTTP/1.1\r\n{head}Content-Length: 2\r\n\r\n".encode())
        refused = b"POST /scale HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n"
        waiting = [connect(stack, impatient, sent) for sent in (b"", health, health + b"\r\n", refused)]
        for connection in waiting[2:]:  # A byte after a response stops uvicorn's own timer.
            assert connection.recv(9999).startswith(b"HTTP/1.1")
            connection.sendall(b"G")
        for connection in waiting:
            stack.enter_context(connection.makefile("rb")).read()
        begun.sendall(b"{}")
        assert begun.recv(9999).startswith(b"HTTP/1.1 400")


def test_a_state_folder_that_exists_is_made_private(impatient):
    assert stat.S_IMODE(impatient.state_dir.stat().st_mode) == 0o700
