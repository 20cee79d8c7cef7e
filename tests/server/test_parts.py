import time

import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from prefill_pool.configs.errors import RequestError
from prefill_pool.configs.settings import Settings
from prefill_pool.server.files import FileStore
from prefill_pool.server.http_server import Gate


@pytest.mark.parametrize(
    "headers, status",
    [
        ({}, 200),
        ({"Origin": "http://127.0.0.1:8000"}, 200),
        ({"Origin": "http://elsewhere.example"}, 403),
        ({"Host": "rebound.example:8000"}, 403),
    ],
)
def test_without_a_key_other_sites_pages_are_refused(headers, status):
    client = TestClient(Gate(Response(), Settings(), max_requests=1), base_url="http://127.0.0.1:8000")
    assert client.post("/scale", headers=headers).status_code == status


def test_files_outlive_a_restart_until_they_expire(tmp_path):
    brief, lasting = (FileStore(tmp_path, 1000).add([b"a", b"b"], "x", "batch", life) for life in (5, None))
    files = FileStore(tmp_path, 1000)
    files.expire(before_s=time.time() + 10)
    assert files.all() == [lasting] and files.path(lasting["id"]).read_bytes() == b"ab"
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(RequestError):
        files.get(brief["id"])
