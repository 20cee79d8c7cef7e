"""What the server calls its model and its routes, and how long it keeps a batch's output."""

import openai
import pytest

from tests.support.samples import chat
from tests.support.server import ThreadServer


@pytest.fixture(scope="module")
def named(tiny_model, tmp_path_factory):
    with ThreadServer(tiny_model, tmp_path_factory.mktemp("named") / "state", served_model_name="gpt-4o") as server:
        yield server


def test_a_served_name_stands_for_the_model_and_changes_no_fingerprint(named, tiny_model, new_rig):
    assert [model.id for model in named.openai.models.list()] == ["gpt-4o"]
    for name in ("gpt-4o", str(tiny_model)):
        assert named.openai.chat.completions.create(model=name, **chat("Hi")).model == "gpt-4o"
    with pytest.raises(openai.NotFoundError, match="gpt-4o"):
        named.openai.chat.completions.create(model="another", **chat("Hi"))
    plain, renamed = new_rig(), new_rig(served_model_name="gpt-4o")
    assert named.openai.models.retrieve("gpt-4o").fingerprint == plain.pipeline.system_fingerprint()
    assert renamed.prepare(chat("Hi", model="gpt-4o")).fingerprint == plain.prepare(chat("Hi")).fingerprint


def test_a_batch_says_how_long_its_files_last(named, tmp_path):
    expiry = {"anchor": "created_at", "seconds": 3600}
    batch = named.create_batch(tmp_path / "in.jsonl", [chat("Hi"), chat("Hi", odd=1)], output_expires_after=expiry)
    batch = named.await_batch(batch, lambda now: now.status == "completed")
    files = map(named.openai.files.retrieve, [batch.output_file_id, batch.error_file_id])
    assert [file.expires_at - file.created_at for file in files] == [3600, 3600]


def test_an_unknown_route_is_an_error_that_lists_the_known_ones(named):
    with pytest.raises(
        openai.NotFoundError, match=r"no route POST /v1/completions.*POST /v1/chat/completions"
    ) as error:
        named.openai.completions.create(model="gpt-4o", prompt="Hi")
    assert error.value.code == "unknown_url" and "GET /v1/batches/{batch_id}" in error.value.message
    response = named.http.get("/v1/chat/completions")
    assert response.status_code == 405 and "POST /v1/chat/completions" in response.json()["error"]["message"]
