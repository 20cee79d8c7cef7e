import io
import random
import tarfile
import threading

import pytest

from prefill_pool.storage import buckets
from prefill_pool.storage.archives import member_names
from prefill_pool.storage.reader import ALLOW_ALL, MediaReader
from prefill_pool.storage.stores import StorageError
from tests.support.s3 import S3Server, isolated

KEYS = ["a b.jpg", "100%.jpg", "%41.jpg", "x#page=2", "what?.jpg", "a+b&c=d.jpg", "größe/写真.jpg", "{[~*|]}.jpg"]


@pytest.mark.thorough
@isolated
def test_a_real_store_keeps_odd_keys_large_objects_and_archives_through_a_restart(tmp_path, monkeypatch):
    file, reader, large = tmp_path / "file", MediaReader(ALLOW_ALL, tmp_path), random.Random(0).randbytes(40 << 20)
    with S3Server(tmp_path / "store") as server:
        server.use(monkeypatch)
        for key in KEYS:
            file.write_text(key)
            buckets.upload(file, f"s3://bucket/in/{key}")
        with tarfile.open(file, "w") as tar:
            for name, data in {"large": large, "a.pdf": b"small"}.items():
                header = tarfile.TarInfo(name)
                header.size = len(data)
                tar.addfile(header, io.BytesIO(data))
        buckets.upload(file, "s3://bucket/in.tar")
        assert list(member_names("s3://bucket/in.tar")) == ["large", "a.pdf"]

        server.kill()
        (restart := threading.Timer(1, server.start)).start()
        try:
            assert sorted(buckets.list_objects("s3://bucket/in")) == sorted(f"s3://bucket/in/{key}" for key in KEYS)
            assert [reader.read(f"s3://bucket/in/{key}").decode() for key in KEYS] == KEYS
        finally:
            restart.join()
        lease = reader.lease("s3://bucket/in.tar#member=a.pdf#page=2")
        assert (lease.content.data, lease.page) == (b"small", 2)
        buckets.download("s3://bucket/in.tar", tmp_path / "copy")
        assert (tmp_path / "copy").read_bytes() == file.read_bytes()
        assert not any(map(buckets.is_object, ["s3://bucket/in", "s3://bucket/in/", "s3://bucket", "s3://bucket/no"]))
        with pytest.raises(StorageError, match="no such bucket"):
            list(buckets.list_objects("s3://another/in"))
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        with pytest.raises(StorageError, match=r"denied \(403 SignatureDoesNotMatch"):
            list(buckets.list_objects("s3://bucket/in"))
