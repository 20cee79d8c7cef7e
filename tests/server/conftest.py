"""One server without Ray, for all tests here that do not test Ray."""

import json

import pytest

from tests.support.samples import drawing
from tests.support.server import Server


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "allowed").mkdir()
    for name in ("allowed/photo.png", "secret.png"):
        drawing(1).save(folder / name)
    return folder


@pytest.fixture(scope="session")
def limits(folder):
    limits = {"max_request_bytes": 100_000, "max_queued_requests": 4, "file_lifetime_s": 200_000}
    return limits | {"media_folders": json.dumps([str(folder / "allowed")])}


@pytest.fixture(scope="session")
def server(tiny_model, folder, limits):
    with Server(tiny_model, folder / "state", in_process=True, **limits) as server:
        yield server
