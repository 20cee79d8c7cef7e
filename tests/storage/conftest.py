"""What the tests of storage share."""

import pytest

from prefill_pool.storage import stores
from prefill_pool.storage.reader import ALLOW_ALL, MediaReader
from tests.support.mock_s3 import MockS3
from tests.support.shelf import Shelf


@pytest.fixture
def store(monkeypatch):
    """Every test that names a bucket needs it: a client without an endpoint and keys would look for the cloud's."""
    monkeypatch.setattr(stores, "_FIRST_PAUSE_S", 0.005)
    stores._connect.cache_clear()
    stores._s3_bucket.cache_clear()
    with MockS3(monkeypatch) as store:
        yield store


@pytest.fixture
def reader(tmp_path):
    return MediaReader(ALLOW_ALL, tmp_path)


@pytest.fixture
def shelf(tmp_path):
    return Shelf(tmp_path)
