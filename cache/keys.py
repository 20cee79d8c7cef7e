"""Every key: a 256-bit BLAKE3 hash over length-delimited fields.

Each function sees one item, one tile or one prompt. None can see a batch, a path, a URL or a client's id.
Changing what a function hashes orphans users' entries: do that only to correct a wrong result.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

Key = str  # "kind:producer:hash"; the first two are only there for people who look into a cache

FORMAT_VERSION = "1"
PREPROCESSING_VERSION = "1"


def digest(*fields: str | bytes | memoryview) -> str:
    hasher = blake3()
    for field in fields:
        data = field.encode() if isinstance(field, str) else field
        hasher.update(memoryview(data).nbytes.to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()


def canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def item_digest(file_bytes: bytes, options: Mapping[str, object]) -> str:
    return digest("item digest", file_bytes, canonical(options))


@dataclass(frozen=True)
class Producer:
    """What made a tensor. Entries of different producers never meet."""

    encoder: str
    language_model: str

    @classmethod
    def of(cls, vision_digest: str, language_digest: str, precision: str) -> "Producer":
        """The KV cache and stored tensors have the precision of the computation, and nothing is quantised."""
        return cls(
            encoder=digest("encoder", FORMAT_VERSION, PREPROCESSING_VERSION, vision_digest, precision),
            language_model=digest("language model", FORMAT_VERSION, language_digest, precision),
        )

    def item_key(self, salt: str, item_digest: str) -> Key:
        return _key("item", self.encoder, salt, item_digest)

    def tile_key(self, salt: str, pixels: NDArray[np.uint8]) -> Key:
        return _key("tile", self.encoder, salt, canonical(pixels.shape), pixels.tobytes())


def _key(kind: str, producer: str, *fields: str | bytes) -> Key:
    return f"{kind}:{producer[:8]}:{digest(kind, producer, *fields)}"
