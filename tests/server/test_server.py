"""A real server without Ray, as the `openai` client and the commands see it."""

import json
import shutil
import subprocess

import httpx
import openai
import psutil
import pytest

from tests.support.processes import COMMAND, cli, wait_for
from tests.support.samples import (
    assert_same,
    chat,
    drawing,
    image,
    read_bodies,
    read_rows,
    write_batch,
)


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


def test_it_runs_batches_without_ray_or_any_other_process_and_cannot_scale(server, tmp_path):
    batch = server.create_batch(tmp_path / "in.jsonl", [chat("Hi")])
    assert server.await_batch(batch, lambda now: now.status == "completed").ray_job_id is None
    process = psutil.Process(server.process.pid)
    libraries = " ".join(mapped.path for mapped in process.memory_maps())
    assert "openvino" in libraries and "_raylet" not in libraries
    # Other tests have had this server draw PDFs.
    assert not [child for child in process.children() if "prefill_pool.media.pdf_child" not in child.cmdline()]
    refused = cli("scale", 2, *server.flags)
    assert refused.returncode == 2 and "400" in refused.stderr and "process" in refused.stderr


def test_a_batch_that_cannot_run_fails_with_its_cause(server):
    upload = server.openai.files.create(file=("blank.jsonl", b"\n"), purpose="batch")
    fields = {"endpoint": "/v1/chat/completions", "completion_window": "24h"}
    batch = server.openai.batches.create(input_file_id=upload.id, **fields)
    [error] = server.await_batch(batch, lambda now: now.status == "failed").errors.data
    assert error.message == "blank.jsonl holds no requests"


def test_a_batchs_stats_leave_out_what_others_asked_meanwhile(server, tmp_path):
    batch, chats = server.create_batch(tmp_path / "in.jsonl", [chat(f"{n}", max_tokens=100) for n in range(8)]), []

    def ask_until_it_ends(now):
        chats.extend(server.http.post("/v1/chat/completions", json=chat(image(1))) for _ in range(5))
        return now.status == "completed"

    stats = server.await_batch(batch, ask_until_it_ends).stats
    assert all(answer.is_success for answer in chats)
    assert (stats["requests"]["completed"], stats["tiles"]["total"]) == (8, 0)


def test_submit_uploads_each_picture_once_and_reattaches(server, tmp_path, alone):
    def pictures():
        return {file.id for file in server.openai.files.list(purpose="vision")}

    drawing(7).save(tmp_path / "my photo.png")
    shutil.copy(tmp_path / "my photo.png", tmp_path / "copy.png")
    bodies = [chat(image(name), "What?") for name in ("my photo.png", tmp_path / "copy.png", "absent.png")]
    batch, output = write_batch(tmp_path / "in.jsonl", bodies), tmp_path / "out.jsonl"
    batch.write_text("\n" + batch.read_text())
    before, pictures_before = len(list(server.openai.batches.list())), pictures()
    with subprocess.Popen([COMMAND, "submit", batch, "-o", output, *server.flags]) as first:
        wait_for(lambda: (note := tmp_path / "out.jsonl.batch").exists() and note.read_text())
        first.kill()
    assert cli("submit", batch, "-o", output, *server.flags).returncode == 1
    assert len(list(server.openai.batches.list())) == before + 1
    assert_same(read_bodies(output)[:2], alone(*[chat(image(7), "What?")] * 2))
    assert read_rows(output)[2]["error"]["message"].startswith("line 4: cannot read absent.png")
    [upload] = pictures() - pictures_before
    assert server.openai.files.delete(upload).deleted and pictures() == pictures_before


def test_the_commands_show_stats(server):
    assert json.loads(cli("stats", "--json", *server.flags).stdout)["tiles"] == server.stats()["tiles"]
    assert server.stats()["workers"][0]["id"] in cli("stats", *server.flags).stdout
    refused = cli("stats", "--server", server.url)
    assert refused.returncode == 2 and "API key" in refused.stderr


def test_another_address_needs_a_key_and_a_state_folder_serves_one_server(server, folder):
    for flags, cause in [(["--host", "0.0.0.0"], "--api-key"), (["--state-dir", folder / "state"], "another server")]:
        result = cli("serve", *flags)
        assert result.returncode == 2 and cause in result.stderr


def test_several_typed_answers_stream_as_they_come_whole(server):
    body = chat("Hi", max_tokens=40, model=server.openai.models.list().data[0].id, n=3, temperature=1, seed=1)
    body["extra_body"] = {"guided_regex": "[a-z]{4} and [0-9]{4}"}
    whole, streamed, reasons = server.openai.chat.completions.create(**body), ["", "", ""], []
    for chunk in server.openai.chat.completions.create(**body, stream=True):
        [choice] = chunk.choices
        streamed[choice.index] += choice.delta.content
        reasons.append(choice.finish_reason)
    assert streamed == [choice.message.content for choice in whole.choices] and len(set(streamed)) == 3
    assert reasons.count("stop") == 3 and len(reasons) > 20
