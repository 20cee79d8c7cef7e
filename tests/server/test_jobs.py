"""Batches as Ray jobs and on threads, and all else that needs a server on Ray."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from prefill_pool.server.files import load, save
from tests.support.processes import COMMAND, RedisServer, cli, free_port, wait_for
from tests.support.samples import (
    assert_same,
    cached_tokens,
    chat,
    drawing,
    encoded,
    file_bytes,
    image,
    read_bodies,
    write_batch,
)
from tests.support.server import KEY, Server

in_both_forms = pytest.mark.parametrize(
    "server", ["thread_server", pytest.param("ray_server", marks=pytest.mark.ray)], indirect=True
)


@pytest.fixture(scope="module")
def ray_server(tiny_model, folder, limits):
    with Server(tiny_model, folder / "state-on-ray", **limits) as server:
        yield server


@pytest.fixture(scope="module")
def thread_server(tiny_model, folder, limits):
    """Apart from the one that other files share, since its counts must start at zero."""
    with Server(tiny_model, folder / "state-on-threads", in_process=True, **limits) as server:
        yield server


@pytest.fixture
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def site():
    """Serves picture N at /N once more than N are released, so that a batch gets exactly as far as a test lets it."""
    released = [threading.Event() for _ in range(6)]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            released[seed := int(self.path[1:])].wait(120)
            with contextlib.suppress(ConnectionError):  # Its server has been killed.
                self.send_response(200)
                self.end_headers()
                self.wfile.write(file_bytes(drawing(seed)))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.url = f"http://127.0.0.1:{site.server_port}"
        site.release = lambda count: [event.set() for event in released[:count]]
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site
        site.shutdown()


def ray_job(server, *arguments):
    command = [str(Path(sys.executable).with_name("ray")), "job", arguments[0], "--address", server.job_server]
    environment = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
    return subprocess.run(
        [*command, *map(str, arguments[1:])], env=environment, capture_output=True, text=True, check=True
    ).stdout


@in_both_forms
def test_the_stats_and_metrics_agree_with_a_batchs_rows(server, folder, tmp_path, alone):
    bodies = [chat(image(line % 3), f"Question {line}") for line in range(9)]
    refused = [chat(image(folder / "secret.png")), chat(image(f"{server.url}/health"))]
    assert server.stats()["requests"]["completed"] == 0
    batch = server.create_batch(tmp_path / "in.jsonl", [*bodies, *refused], metadata={"name": "<b>first</b>"})
    batch = server.await_batch(batch, lambda now: now.status == "completed")
    answers = [row["response"]["body"] for row in server.rows_of(batch.output_file_id)]
    assert_same(answers, alone(*bodies))
    assert ["does not allow" in row["error"]["message"] for row in server.rows_of(batch.error_file_id)] == [True, True]
    assert batch.request_counts.model_dump() == {"total": 11, "completed": 9, "failed": 2}
    assert batch.stats["tiles"] == server.stats()["tiles"]
    assert batch.id in [listed.id for listed in server.openai.batches.list(limit=1)]

    stats, families = server.stats(), text_string_to_metric_families(server.http.get("/metrics").text)
    metrics = {(s.name.removeprefix("prefill_pool_"), *s.labels.values()): s.value for f in families for s in f.samples}
    computed = sum(answer["usage"]["prompt_tokens"] - cached_tokens(answer) for answer in answers)
    assert stats["requests"]["completed"] == metrics["requests_total", "completed"] == 9
    assert stats["requests"]["failed"] == metrics["requests_total", "failed"] == 2
    assert stats["tiles"]["encoded"] == metrics["tiles_total", "encoded"] == encoded(*answers) == 15
    assert stats["prompt_tokens"]["computed"] == metrics["prompt_tokens_total", "computed"] == computed
    assert metrics["queue_seconds_count",] == metrics["time_to_first_token_seconds_count",] == 9

    if hasattr(server, "job_server"):
        jobs = ray_job(server, "list")
        assert f"prefill_pool.server.job {batch.id}'" in jobs and "SUCCEEDED" in jobs and KEY not in jobs
        assert httpx.get(f"{server.job_server}/api/jobs/").status_code == 401


@in_both_forms
def test_a_cancelled_batch_keeps_its_answers_and_a_chat_does_not_wait_for_it(server, tmp_path):
    bodies = [chat(f"{line}", max_tokens=min(line + 1, 300), logprobs=False, top_logprobs=0) for line in range(2000)]
    batch = server.create_batch(tmp_path / "in.jsonl", bodies)
    server.await_batch(batch, lambda now: now.request_counts.completed)
    wait_for(lambda: server.stats()["requests"]["queued"] > 200)  # Its first answer can come before most are sent.
    assert server.http.post("/v1/chat/completions", json=chat("Hi")).is_success
    assert server.stats()["requests"]["queued"] > 100
    assert server.openai.batches.cancel(batch.id).status == "cancelling"
    batch = server.await_batch(batch, lambda now: now.status == "cancelled")
    assert 0 < len(server.rows_of(batch.output_file_id)) == batch.request_counts.completed < 2000
    wait_for(lambda: not server.stats()["requests"]["queued"] + server.stats()["requests"]["running"])


@pytest.mark.ray
def test_a_full_queue_answers_429_and_a_client_that_leaves_frees_its_place(ray_server):
    pids = [worker["pid"] for worker in ray_server.stats()["workers"]]
    url, body = "/v1/chat/completions", chat("Hi")
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        with ThreadPoolExecutor(4) as threads:
            waiting = [
                threads.submit(ray_server.http.post, url, json=body | {"stream": n < 2}, timeout=3) for n in range(4)
            ]
            wait_for(lambda: ray_server.stats()["requests"]["running"] == 4)
            assert ray_server.http.post(url, json=body).status_code == 429
        assert all(isinstance(request.exception(), httpx.ReadTimeout) for request in waiting)
        wait_for(lambda: ray_server.stats()["requests"]["running"] == 0)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
    assert ray_server.http.post(url, json=body).is_success


@pytest.mark.ray
@pytest.mark.parametrize("pool", ["named", pytest.param("own", marks=pytest.mark.thorough)])
def test_a_plain_ray_job_runs_on_the_named_pool_or_its_own(ray_server, tiny_model, tmp_path, alone, pool):
    batch, before = write_batch(tmp_path / "in.jsonl", [chat(image(1))]), ray_server.stats()["requests"]["completed"]
    misled = ["env", f"RAY_ADDRESS=127.0.0.1:{free_port()}"]  # as by Ray itself, where a machine runs several
    flags = ["--pool", "default"] if pool == "named" else ["--model", tiny_model, "--precision", "f32", "--workers", 1]
    ray_job(ray_server, "submit", "--", *misled, COMMAND, "run", batch, "-o", tmp_path / "out.jsonl", *flags)
    assert_same(read_bodies(tmp_path / "out.jsonl"), alone(chat(image(1))))
    assert ray_server.stats()["requests"]["completed"] == before + (pool == "named")


@pytest.mark.thorough
@pytest.mark.ray
def test_a_batch_goes_on_when_the_pools_actor_is_killed(ray_server, tmp_path, alone):
    bodies = [chat(f"{line}", max_tokens=20) for line in range(200)]
    batch, before = ray_server.create_batch(tmp_path / "in.jsonl", bodies), ray_server.stats()["requests"]["completed"]
    actor, rows = ray_server.child("ray::PoolActor"), ray_server.state_dir / "batches" / batch.id / "rows.jsonl"
    wait_for(lambda: rows.exists() and rows.stat().st_size)
    actor.kill()
    assert rows.read_bytes().count(b"\n") < 200
    batch = ray_server.await_batch(batch, lambda now: now.status != "in_progress")
    assert batch.request_counts.model_dump() == {"total": 200, "completed": 200, "failed": 0}
    answers = [row["response"]["body"] for row in ray_server.rows_of(batch.output_file_id)]
    assert_same(answers[::50], alone(*bodies[::50]))
    assert ray_server.stats()["requests"]["completed"] > before and ray_server.http.get("/health").is_success


@pytest.mark.ray
def test_the_command_scales(ray_server):
    assert cli("scale", 1, *ray_server.flags).returncode == 0
    wait_for(lambda: [worker["state"] for worker in ray_server.stats()["workers"]] == ["ready"])


@pytest.mark.thorough
@pytest.mark.ray
@pytest.mark.redis_server
@pytest.mark.usefixtures("ray_server")
def test_a_killed_server_goes_on_in_either_form_and_its_redis_may_need_tls_and_a_password(tiny_model, tmp_path, site):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    request += ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    url = f"rediss://:hush-hush@127.0.0.1:{port}?ssl_ca_certs={certificate}"
    state, settings = tmp_path / "state", {"redis": url, "media_hosts": '["127.0.0.1"]', "workers": 1}

    def kill_after(server, lines):
        site.release(lines)
        rows = state / "batches" / batch.id / "rows.jsonl"
        wait_for(lambda: rows.exists() and rows.read_text().count("\n") == lines)
        server.stop("kill")

    with RedisServer(*tls, "--requirepass", "hush-hush"):
        flags = ["--in-process", "--model", tiny_model, "--port", 0, "--state-dir", tmp_path]
        wrong = cli("serve", *flags, "--redis", url.replace("hush@", "no@"))
        assert wrong.returncode == 2 and "password" in wrong.stderr and "hush" not in wrong.stderr
        with Server(tiny_model, state, in_process=True, **settings) as server:
            bodies = [chat(image(f"{site.url}/{line}")) for line in range(6)]
            batch = server.create_batch(tmp_path / "in.jsonl", bodies)
            kill_after(server, lines=2)
        record = state / "batches" / batch.id / "batch.json"
        save(record, load(record) | {"ray_job_id": "of-an-earlier-ray"})
        with Server(tiny_model, state, **settings) as server:
            server.http.post("/v1/chat/completions", json=chat(image(10)))
            unsure = cli("run", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--pool", "default")
            assert unsure.returncode == 2 and server.ray_address in unsure.stderr and "--address" in unsure.stderr
            wait_for(lambda: load(record)["ray_job_id"].startswith(batch.id))
            jobs = wait_for(lambda: batch.id in (listed := ray_job(server, "list")) and listed)
            assert "hush" not in jobs + server.log.read_text() + str(server.stats())
            kill_after(server, lines=4)
        site.release(6)
        with Server(tiny_model, state, in_process=True, **settings) as server:
            ended = server.await_batch(batch, lambda now: now.status == "completed")
            assert [row["line"] for row in server.rows_of(ended.output_file_id)] == [1, 2, 3, 4, 5, 6]
            assert server.stats()["requests"]["completed"] == 2
            assert encoded(server.http.post("/v1/chat/completions", json=chat(image(10))).json()) == 0
            assert "hush" not in server.log.read_text() + str(server.stats())
