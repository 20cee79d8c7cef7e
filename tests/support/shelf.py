"""One set of members in each format of archive, and a place from which to read them."""

import tarfile
import zipfile
from functools import partial
from types import SimpleNamespace

import inflate64
import pytest

from prefill_pool.configs.errors import RequestError
from prefill_pool.storage.archives import member_names
from prefill_pool.storage.reader import ALLOW_ALL, MediaReader
from tests.support.archive_bytes import tar_bytes, zip_bytes

NAMES = ["b.jpg", "a/b c.jpg", "größe/写真.png", "long/" * 30 + "x.jpg", "100%41.jpg", "a#page=2", "../up", "end "]
MEMBERS = {name: name.encode() * 37 * place for place, name in enumerate(NAMES)}


def zip64_bytes(members):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 2)
        return zip_bytes(members)


def deflate64_bytes(members):
    def compressor(_method, _level):
        deflater = inflate64.Deflater()
        return SimpleNamespace(compress=deflater.deflate, flush=deflater.flush)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zipfile, "_check_compression", lambda _: None)
        patch.setattr(zipfile, "_get_compressor", compressor)
        return zip_bytes(members, 9)


PACKERS = {
    "ustar": partial(tar_bytes, format=tarfile.USTAR_FORMAT),
    "gnu": partial(tar_bytes, format=tarfile.GNU_FORMAT),
    "pax": tar_bytes,
    "stored": partial(zip_bytes, method=zipfile.ZIP_STORED),
    "deflate": partial(zip_bytes, comment=b"PK\5\6 is the mark of a zip's end record"),
    "deflate64": deflate64_bytes,
    "bzip2": partial(zip_bytes, method=zipfile.ZIP_BZIP2),
    "lzma": partial(zip_bytes, method=zipfile.ZIP_LZMA),
    "zip64": zip64_bytes,
    "self-extracting": lambda members: b"#!/bin/sh\n" * 99 + zip_bytes(members),
}


class Shelf:
    def __init__(self, folder):
        self.path, self.reader = folder / "x", MediaReader(ALLOW_ALL, folder)

    def put(self, data):
        self.path.write_bytes(data)
        self.job = self.reader.for_job()

    def names(self):
        return list(member_names(str(self.path)))

    def read(self, name):
        return self.job.read(f"x#member={name}")

    def contents(self):
        return [(name, self.read(name)) for name in self.names()]

    def fault(self, name):
        with pytest.raises(RequestError) as caught:
            self.read(name)
        assert caught.value.status == 400 and f"x#member={name}: " in caught.value.message
        return caught.value.message
