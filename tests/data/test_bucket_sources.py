"""What a bucket's prefix or pattern stands for."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefill_pool.configs.errors import SetupError
from tests.support.archive_bytes import tar_bytes
from tests.support.jobs import find
from tests.support.mock_s3 import MockS3

MEMBERS = ["000.tar#member=a.png", "001.tar#member=a.png", "002.tar#member=a.png"]


@pytest.fixture
def store(monkeypatch):
    with MockS3(monkeypatch) as store:
        store.objects |= {f"s/00{number}.tar": tar_bytes({"a.png": b"-"}) for number in range(3)}
        store.objects |= {"s/cover.png": b"-", "s/cover.txt": b"A cover"}
        yield store


def names(source):
    return [row.name for row in find([f"s3://bucket/{source}"])]


def test_a_prefix_gives_its_loose_media_and_its_shards_members(store):
    assert names("s") == names("s/*") == [*MEMBERS, "cover.png"]


def test_braces_name_shards_as_in_webdataset(store):
    assert names("s/{000..001}.tar") == names("s/00{0,1}.tar") == names("s/{000,001}.*") == MEMBERS[:2]
    assert names("{s,s}/000.tar") == [f"s/{MEMBERS[0]}"]
    for source, cause in [("s/{002..003}.tar", "no object or prefix s3://bucket/s/003"), ("{0..999999999}", "braces")]:
        with pytest.raises(SetupError, match=cause):
            names(source)


def test_a_prefix_of_parquet_parts_is_one_manifest(store):
    pq.write_table(pa.table({"photo": ["s/cover.png"]}), part := io.BytesIO())
    store.objects |= {f"m.parquet/split={split}/0.parquet": part.getvalue() for split in "ab"}
    found = [(row.url, row.cells["split"]) for row in find(["s3://bucket/m.parquet/"])]
    assert found == [("s3://bucket/s/cover.png", split) for split in "ab"]
