"""A real server, as the `openai` client, the commands and a browser see it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from prefill_pool.asking.questions import Answer, Question
from tests.support.browser import open_page
from tests.support.processes import COMMAND, RedisServer, cli, free_port, wait_for
from tests.support.samples import (
    assert_same,
    cached_tokens,
    chat,
    drawing,
    encoded,
    image,
    read_bodies,
    read_rows,
    read_table,
    write_batch,
    write_pictures,
)
from tests.support.server import KEY, Server

pytestmark = pytest.mark.ray
LONG = [chat(f"{line}", max_tokens=300, logprobs=False, top_logprobs=0) for line in range(1500)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "allowed").mkdir()
    for name in ("allowed/photo.png", "secret.png"):
        drawing(1).save(folder / name)
    return folder


@pytest.fixture(scope="module")
def server(tiny_model, folder):
    limits = {"max_request_bytes": 100_000, "max_queued_requests": 4, "file_lifetime_s": 200_000}
    with Server(tiny_model, folder / "state", media_folders=json.dumps([str(folder / "allowed")]), **limits) as server:
        yield server


def create_batch(server, path, bodies, **fields):
    upload = server.openai.files.create(file=write_batch(path, bodies), purpose="batch")
    fields |= {"endpoint": "/v1/chat/completions", "completion_window": "24h"}
    return server.openai.batches.create(input_file_id=upload.id, **fields)


def await_batch(server, batch, condition):
    return wait_for(lambda: time.sleep(0.1) or (condition(now := server.openai.batches.retrieve(batch.id)) and now))


def rows_of(server, file_id):
    return [json.loads(line) for line in server.openai.files.content(file_id).content.splitlines()]


def ray_job(server, *arguments):
    command = [str(Path(sys.executable).with_name("ray")), "job", arguments[0], "--address", server.job_server]
    environment = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return subprocess.run(
        [*command, *map(str, arguments[1:])], env=environment, capture_output=True, text=True, check=True
    ).stdout


def test_a_batch_runs_as_a_ray_job_and_the_stats_and_metrics_agree_with_its_rows(server, folder, tmp_path, alone):
    bodies = [chat(image(line % 3), f"Question {line}") for line in range(9)]
    refused = [chat(image(folder / "secret.png")), chat(image(f"{server.url}/health"))]
    assert server.stats()["requests"]["completed"] == 0
    batch = create_batch(server, tmp_path / "in.jsonl", [*bodies, *refused], metadata={"name": "<b>first</b>"})
    batch = await_batch(server, batch, lambda now: now.status == "completed")
    answers = [row["response"]["body"] for row in rows_of(server, batch.output_file_id)]
    assert_same(answers, alone(*bodies))
    assert ["does not allow" in row["error"]["message"] for row in rows_of(server, batch.error_file_id)] == [True, True]
    assert batch.request_counts.model_dump() == {"total": 11, "completed": 9, "failed": 2}
    assert batch.id in [listed.id for listed in server.openai.batches.list(limit=1)]

    stats, families = server.stats(), text_string_to_metric_families(server.http.get("/metrics").text)
    metrics = {(s.name.removeprefix("prefill_pool_"), *s.labels.values()): s.value for f in families for s in f.samples}
    computed = sum(answer["usage"]["prompt_tokens"] - cached_tokens(answer) for answer in answers)
    assert stats["requests"]["completed"] == metrics["requests_total", "completed"] == 9
    assert stats["requests"]["failed"] == metrics["requests_total", "failed"] == 2
    assert stats["tiles"]["encoded"] == metrics["tiles_total", "encoded"] == encoded(*answers) == 15
    assert stats["prompt_tokens"]["computed"] == metrics["prompt_tokens_total", "computed"] == computed
    assert metrics["queue_seconds_count",] == metrics["time_to_first_token_seconds_count",] == 9

    jobs = ray_job(server, "list")
    assert f"prefill_pool.server.job {batch.id}'" in jobs and "SUCCEEDED" in jobs and KEY not in jobs


def test_the_openai_client_chats_streams_and_embeds(server, alone):
    [model] = server.openai.models.list()
    body = chat(image("photo.png"), "What?", max_tokens=40, model=model.id)
    whole = server.openai.chat.completions.create(**body)
    assert_same([whole.model_dump()], alone(chat(image(1), "What?", max_tokens=40)))
    text = whole.choices[0].message.content
    for stop in (None, next(text[i : i + 2] for i in range(8, 40) if text[i : i + 2].isascii())):
        options = {"stream": True, "stream_options": {"include_usage": True}, "stop": stop}
        *chunks, last = server.openai.chat.completions.create(**body, **options)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == (
            text.partition(stop)[0] if stop else text
        )
        assert len(chunks) > 3 and chunks[-1].choices[0].finish_reason and last.usage.prompt_tokens
    embeddings = server.openai.embeddings.create(model=model.id, input=["one", "two"])
    assert_same([embeddings.model_dump()], alone({"input": ["one", "two"]}))
    with pytest.raises(openai.NotFoundError):
        server.openai.chat.completions.create(**body | {"model": "gpt-4o"})


def test_requests_past_a_guard_are_turned_away(server, folder):
    post = server.http.post
    assert httpx.get(f"{server.url}/stats", headers={"Authorization": "Bearer wrong"}).status_code == 401
    for name in (folder / "secret.png", "../secret.png", "file-0/../../../secret.png", f"{server.url}/health"):
        assert "does not allow" in post("/v1/chat/completions", json=chat(image(name))).json()["error"]["message"]
    assert post("/v1/embeddings", content=b" " * 100_001).status_code == 413
    assert post("/v1/embeddings", content=(b" " * 60_000 for _ in range(2))).status_code == 413
    assert post("/v1/embeddings", content=b"{").status_code == 400
    assert post("/scale", json={"workers": 9999}).status_code == 400
    assert server.http.get("/v1/files/..%2Flock/content").status_code == 404


def test_a_full_queue_answers_429_and_a_client_that_leaves_frees_its_place(server):
    pids = [worker["pid"] for worker in server.stats()["workers"]]
    url, body = "/v1/chat/completions", chat("Hi")
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        with ThreadPoolExecutor(4) as threads:
            waiting = [
                threads.submit(server.http.post, url, json=body | {"stream": n < 2}, timeout=3) for n in range(4)
            ]
            wait_for(lambda: server.stats()["requests"]["running"] == 4)
            assert server.http.post(url, json=body).status_code == 429
        assert all(isinstance(request.exception(), httpx.ReadTimeout) for request in waiting)
        wait_for(lambda: server.stats()["requests"]["running"] == 0)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
    assert server.http.post(url, json=body).is_success


def test_a_cancelled_batch_keeps_its_answers_and_a_chat_does_not_wait_for_it(server, tmp_path):
    batch = create_batch(server, tmp_path / "in.jsonl", LONG * 3)
    await_batch(server, batch, lambda now: now.request_counts.completed)
    assert server.http.post("/v1/chat/completions", json=chat("Hi")).is_success
    assert server.stats()["requests"]["queued"] > 100
    assert server.openai.batches.cancel(batch.id).status == "cancelling"
    batch = await_batch(server, batch, lambda now: now.status == "cancelled")
    assert 0 < len(rows_of(server, batch.output_file_id)) == batch.request_counts.completed < 4500
    wait_for(lambda: not server.stats()["requests"]["queued"] + server.stats()["requests"]["running"])


def test_submit_uploads_each_picture_once_and_reattaches(server, tmp_path, alone):
    drawing(7).save(tmp_path / "my photo.png")
    shutil.copy(tmp_path / "my photo.png", tmp_path / "copy.png")
    bodies = [chat(image(name), "What?") for name in ("my photo.png", tmp_path / "copy.png", "absent.png")]
    batch, output = write_batch(tmp_path / "in.jsonl", bodies), tmp_path / "out.jsonl"
    batch.write_text("\n" + batch.read_text())
    before = len(list(server.openai.batches.list()))
    with subprocess.Popen([COMMAND, "submit", batch, "-o", output, *server.flags]) as first:
        wait_for(lambda: (note := tmp_path / "out.jsonl.batch").exists() and note.read_text())
        first.kill()
    assert cli("submit", batch, "-o", output, *server.flags).returncode == 1
    assert len(list(server.openai.batches.list())) == before + 1
    assert_same(read_bodies(output)[:2], alone(*[chat(image(7), "What?")] * 2))
    assert read_rows(output)[2]["error"]["message"].startswith("line 4: cannot read absent.png")
    [upload] = server.openai.files.list(purpose="vision")
    assert server.openai.files.delete(upload.id).deleted and not list(server.openai.files.list(purpose="vision"))


def test_plain_ray_jobs_run_on_the_named_pool_or_their_own(server, tiny_model, tmp_path, alone):
    batch, before = write_batch(tmp_path / "in.jsonl", [chat(image(1))]), server.stats()["requests"]["completed"]
    misled = ["env", f"RAY_ADDRESS=127.0.0.1:{free_port()}"]  # as by Ray itself, where a machine runs several
    for name, flags in [
        ("named", ["--pool", "default"]),
        ("own", ["--model", tiny_model, "--precision", "f32", "--workers", 1]),
    ]:
        ray_job(server, "submit", "--", *misled, COMMAND, "run", batch, "-o", tmp_path / name, *flags)
        assert_same(read_bodies(tmp_path / name), alone(chat(image(1))))
        assert server.stats()["requests"]["completed"] == before + 1


def test_the_commands_scale_and_show_stats(server):
    assert cli("scale", 1, *server.flags).returncode == 0
    wait_for(lambda: [worker["state"] for worker in server.stats()["workers"]] == ["ready"])
    assert json.loads(cli("stats", "--json", *server.flags).stdout)["tiles"] == server.stats()["tiles"]
    assert server.stats()["workers"][0]["id"] in cli("stats", *server.flags).stdout
    refused = cli("stats", "--server", server.url)
    assert refused.returncode == 2 and "API key" in refused.stderr


@pytest.mark.chromium
def test_the_page_shows_live_figures_and_keeps_text_as_text(server, tmp_path):
    create_batch(server, tmp_path / "in.jsonl", [chat("Hi")], metadata={"name": "<b>bold</b>"})
    with open_page(server.url) as page:
        page.get_by_label("API key").fill(KEY)
        page.get_by_role("button").click()
        expect(page.locator("#workers")).to_contain_text("worker-", timeout=30_000)
        expect(page.locator("#batches")).to_contain_text("<b>bold</b>")
        server.http.post("/v1/chat/completions", json=chat(image(50)))
        expect(page.locator("#tiers rect").first).to_be_attached(timeout=30_000)
        expect(page.locator("#figures")).to_contain_text(f"of {server.stats()['tiles']['total']} tiles")


def test_another_address_needs_a_key_and_a_state_folder_serves_one_server(server, folder):
    for flags, cause in [(["--host", "0.0.0.0"], "--api-key"), (["--state-dir", folder / "state"], "another server")]:
        result = cli("serve", *flags)
        assert result.returncode == 2 and cause in result.stderr


@pytest.mark.redis_server
@pytest.mark.usefixtures("server")
def test_a_second_server_goes_on_after_it_is_killed_and_its_redis_may_need_tls_and_a_password(tiny_model, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    url = f"rediss://:hush-hush@127.0.0.1:{port}?ssl_ca_certs={certificate}"
    with RedisServer(*tls, "--requirepass", "hush-hush"), Server(tiny_model, tmp_path / "state", redis=url) as server:
        wrong = cli(
            "serve", "--model", tiny_model, "--redis", url.replace("hush@", "no@"), "--port", 0, "--state-dir", tmp_path
        )
        assert wrong.returncode == 2 and "password" in wrong.stderr and "hush" not in wrong.stderr
        server.http.post("/v1/chat/completions", json=chat(image(1)))
        batch = create_batch(server, tmp_path / "in.jsonl", LONG[:200])
        unsure = cli("run", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--pool", "default")
        assert unsure.returncode == 2 and server.ray_address in unsure.stderr and "--address" in unsure.stderr
        await_batch(server, batch, lambda now: now.request_counts.completed)
        server.stop("kill")
        server.start()
        batch = await_batch(server, batch, lambda now: now.status == "completed")
        assert [row["line"] for row in rows_of(server, batch.output_file_id)] == list(range(1, 201))
        assert 0 < server.stats()["requests"]["completed"] < 200
        assert encoded(server.http.post("/v1/chat/completions", json=chat(image(1))).json()) == 0
        assert "hush" not in server.log.read_text() + str(server.stats()) + ray_job(server, "list")


def test_ask_on_a_server_gives_the_answers_of_requests_alone(server, tmp_path, alone):
    photos = write_pictures(tmp_path / "photos", "a.png", "b/c #1.png", "d.png")
    (photos / "broken.jpg").write_text("no picture")
    (photos / "clip.mp4").write_text("passed over")
    table, stats = tmp_path / "answers.csv", tmp_path / "stats.json"
    arguments = ["ask", photos, "Which?", "--choices", "cat,dog", "-o", table, "--detail", "low", *server.flags]
    result = cli(*arguments, "--stats", stats, "--limit", 3)
    assert result.returncode == 1 and "broken.jpg: cannot read broken.jpg" in result.stderr, result.stderr
    rows = read_table(table)
    assert [row["file"] for row in rows] == ["a.png", "b/c #1.png", "broken.jpg"]
    question = Question(text="Which?", choices=["cat", "dog"])
    for row in rows[:2]:
        [response] = alone(question.body(str(photos / row["file"]), "image", "low"))
        wanted = Answer.given(row["file"], question, response)
        assert (row["answer"], float(row["probability"])) == (
            wanted.answer,
            pytest.approx(wanted.probability, abs=1e-3),
        )
    assert json.loads(stats.read_text())["tiles"]["total"] == 2
    assert "--workers does not go with --server" in cli(*arguments, "--workers", 2).stderr
