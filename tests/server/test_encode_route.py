"""`/v1/encode` on a server without Ray."""

import httpx
import numpy as np

from prefill_pool.pipeline import responses
from prefill_pool.pipeline.bodies import CHAT_URL
from prefill_pool.server import inference
from tests.support.processes import cli
from tests.support.samples import chat, drawing, encode, image, read_bodies, tensor_of, write_batch
from tests.support.server import ThreadServer


def assert_same_tensors(got, wanted):
    for item, other in zip(got["data"], wanted["data"], strict=True):
        assert item["hash"] == other["hash"]
        np.testing.assert_allclose(tensor_of(item), tensor_of(other), atol=1e-4)


def test_it_encodes_under_the_key_and_the_media_policy(server, folder, alone):
    body = encode(image("photo.png"), image(2))
    assert_same_tensors(server.http.post("/v1/encode", json=body).json(), *alone(encode(image(1), image(2))))
    assert httpx.post(f"{server.url}/v1/encode", json=body).status_code == 401
    refused = server.http.post("/v1/encode", json=encode(secret := image(folder / "secret.png")))
    assert refused.is_client_error and refused.json() == server.http.post(CHAT_URL, json=chat(secret)).json()
    assert server.http.post("/v1/encode", json=encode(image(bytes(100_000)))).status_code == 413
    assert server.http.post("/v1/encode", json=body | {"stream": True}).status_code == 400


def test_a_submitted_batch_takes_its_lines_and_uploads_their_files(server, alone, tmp_path):
    drawing(5).save(tmp_path / "local.png")
    batch = write_batch(tmp_path / "in.jsonl", [encode(image("local.png"))])
    assert cli("submit", batch, "-o", tmp_path / "out.jsonl", *server.flags).returncode == 0
    assert_same_tensors(*read_bodies(tmp_path / "out.jsonl"), *alone(encode(image(5))))


def test_responses_past_the_limits_are_refused_before_any_work(tiny_model, tmp_path, monkeypatch):
    with ThreadServer(tiny_model, tmp_path / "state") as server:

        def status(*parts, **fields):
            return server.http.post("/v1/encode", json=encode(*parts, **fields)).status_code

        size = len(server.http.post("/v1/encode", json=encode(image(1))).json()["data"][0]["embedding"])
        tiles = server.stats()["tiles"]
        monkeypatch.setattr(inference, "_MAX_AWAITED_BYTES", size)
        monkeypatch.setattr(responses, "MAX_RESPONSE_BYTES", 2 * size)
        assert [status(image(2), image(3)), status(image(2), image(3), image(4))] == [429, 413]
        assert server.stats()["tiles"] == tiles
        assert [status(image(2)), status(image(3)), status(image(2), image(3), return_embeddings=False)] == [200] * 3
