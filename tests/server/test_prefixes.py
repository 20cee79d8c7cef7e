from tests.support.archive_bytes import tar_bytes
from tests.support.mock_s3 import MockS3
from tests.support.samples import chat, drawing, file_bytes, image
from tests.support.server import ThreadServer


def test_requests_and_batches_read_only_the_allowed_prefixes(tiny_model, tmp_path, monkeypatch):
    picture = file_bytes(drawing(0))
    bodies = [chat(image(url), "What?") for url in (picture, "s3://bucket/in/x.tar#member=a", "s3://bucket/inner/a")]
    server = ThreadServer(tiny_model, tmp_path / "state", media_prefixes=["s3://bucket/in"])
    with MockS3(monkeypatch) as store, server:
        store.objects = {"in/x.tar": tar_bytes({"a": picture}), "inner/a": picture}
        replies = [server.http.post("/v1/chat/completions", json=body | {"temperature": 0}) for body in bodies]
        batch = server.await_batch(server.create_batch(tmp_path / "in.jsonl", bodies), lambda now: now.error_file_id)
        answered, [refused] = server.rows_of(batch.output_file_id), server.rows_of(batch.error_file_id)
    assert [reply.status_code for reply in replies] == [200, 200, 400] and len(answered) == 2
    assert (
        replies[0].json()["prefill_pool"]["items"][0]["hash"] == replies[1].json()["prefill_pool"]["items"][0]["hash"]
    )
    assert "media_prefixes does not allow" in replies[2].text and "media_prefixes does not allow" in str(refused)
    assert not any("inner" in key for _, key in store.requests)
