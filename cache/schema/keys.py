"""Every key: a 256-bit BLAKE3 hash over length-delimited fields.

Each function sees one item, one tile or one prompt. None can see a batch, a path, a URL or a client's id.
Changing what a function hashes orphans users' entries: do that only to correct a wrong result.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

Key = str  # "kind:producer:hash"; the first two are only there for people who look into a cache

Items = Sequence[tuple[str, int, int]]  # the digest, start and end of each item of a prompt

NAMESPACE = "prefill-pool:"  # before every key in Redis

FORMAT_VERSION = "1"
PREPROCESSING_VERSION = "1"

RECORD_PREFIX = "record:"  # of all that explains misses and prices hits; a new format needs new names after it
RECORD_HEAD = f"{RECORD_PREFIX}head"
RECORD_PAGES = 256

LATEST_DESCRIPTION = "label:encoder:latest"


def digest(*fields: str | bytes | memoryview) -> str:
    hasher = blake3()
    for field in fields:
        data = field.encode() if isinstance(field, str) else field
        hasher.update(memoryview(data).nbytes.to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()


_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def canonical(value: object) -> str:
    return _CANONICAL.encode(value)


def item_digest(file_bytes: bytes, options: Mapping[str, object], correction: str = "") -> str:
    """`correction` names what a release got wrong about such a file, and so retires what was made of it then."""
    return digest("item digest", file_bytes, canonical(options), *filter(None, [correction]))


def weights_digest(config: object, weight_format: str, tensors: Iterable[tuple[str, NDArray[Any]]]) -> str:
    """The digest of a part of a model. `tensors` come as they are stored, in the order of their names."""
    hasher = blake3(json.dumps([config, weight_format], sort_keys=True).encode())
    for name, tensor in tensors:
        hasher.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        hasher.update(tensor.reshape(-1).view("u1").data)
    return hasher.hexdigest()


@dataclass(frozen=True)
class Producer:
    """What made a tensor. It stores only under its own keys, and reads another's only if that is a lender."""

    encoder: str
    language_model: str
    kv_layout: str = ""  # how a block lies in memory; empty for the standard way
    lenders: tuple[str, ...] = ()  # the same encoder at other precisions, whose tiles stand in for missing ones

    @classmethod
    def of(
        cls, vision_digest: str, language_digest: str, precision: str, encoder_precision: str, *lent_precisions: str
    ) -> "Producer":
        """KV and embeddings are stored in the precision of their computation. The digests cover quantisation."""
        encoder, *lenders = (
            digest("encoder", FORMAT_VERSION, PREPROCESSING_VERSION, vision_digest, each)
            for each in (encoder_precision, *lent_precisions)
        )
        language_model = digest("language model", FORMAT_VERSION, language_digest, precision)
        return cls(encoder, language_model, lenders=tuple(lenders))

    def item_key(self, salt: str, item_digest: str) -> Key:
        return _key("item", self.encoder, salt, item_digest)

    def lent_item_keys(self, salt: str, item_digest: str) -> list[Key]:
        return [_key("item", lender, salt, item_digest) for lender in self.lenders]

    def tile_key(self, salt: str, pixels: NDArray[np.uint8]) -> Key:
        return _key("tile", self.encoder, salt, canonical(pixels.shape), pixels.tobytes())

    def block_keys(self, salt: str, token_ids: Sequence[int], items: Items, block_size: int) -> list[Key]:
        """A key for each full block of one prompt."""
        ends = range(block_size, len(token_ids) + 1, block_size)
        return list(self._prefix_keys(salt, token_ids, items, block_size, ends).values())

    def state_keys(
        self, salt: str, token_ids: Sequence[int], items: Items, block_size: int, places: Iterable[int]
    ) -> dict[int, Key]:
        """A key for the recurrent state after each of these numbers of tokens, in ascending order.

        It covers what a block's does.
        """
        keys = self._prefix_keys(salt, token_ids, items, block_size, places)
        return {place: _key("kv", self.language_model, "state", key) for place, key in keys.items()}

    def _prefix_keys(
        self, salt: str, token_ids: Sequence[int], items: Items, block_size: int, ends: Iterable[int]
    ) -> dict[int, Key]:
        """The key of the block that ends at each place, as a link in the chain of the full blocks before it."""
        tokens, wanted = np.array(token_ids, "<u4"), sorted(ends)
        spans = [(self.item_key(salt, item_digest), start, end) for item_digest, start, end in items]
        # KV that may stem from a lender's tiles must never reach a pool at a named precision.
        keys = {0: self.kv_layout + " with lenders" * bool(self.lenders)}
        for last in sorted({*range(block_size, max(wanted, default=0), block_size), *wanted}):
            first = (last - 1) // block_size * block_size
            overlapped = canonical([(key, start - first) for key, start, end in spans if start < last and end > first])
            keys[last] = _key("kv", self.language_model, keys[first], salt, tokens[first:last].tobytes(), overlapped)
        return {end: keys[end] for end in wanted}

    def lead_marks(
        self, salt: str, token_ids: Sequence[int], items: Sequence[tuple[str, int]]
    ) -> list[tuple[str, str]]:
        """For each item's digest and start: a mark of the items up to it, and one that adds the tokens before it.

        Only stats read these, so they can be short.
        """
        pictures = lead = digest("lead", self.language_model, salt)
        tokens, marks, position = np.array(token_ids, "<u4"), [], 0
        for item_digest, start in items:
            pictures, lead = digest(pictures, item_digest), digest(lead, item_digest, tokens[position:start].tobytes())
            marks.append((pictures[:16], lead[:16]))
            position = start
        return marks


def piece_key(state_key: Key, number: int) -> Key:
    """A recurrent state is too large for one value."""
    return f"{state_key.rpartition(':')[0]}:{digest('piece', state_key, str(number))}"


def file_id(salt: str, file_checksum: str) -> str:
    """A file's name in the record, whatever the model and the tiling. Only stats read it, so it can be short."""
    return digest("file", salt, file_checksum)[:16]


def record_page_key(number: int) -> Key:
    return f"{RECORD_PREFIX}page:{number}"


def price_key(producer: str, device: str) -> Key:
    return f"{RECORD_PREFIX}price:{digest('price', producer, device)[:16]}"


def label_key(producer: str) -> Key:
    """The key of the model's name, which only people read."""
    return f"label:{producer[:8]}"


def description_key(traits: Mapping[str, object]) -> Key:
    """This key can be short, since a reader compares the traits themselves."""
    return f"label:encoder:{digest('description', canonical(traits))[:16]}"


def kind_and_producer(key: str) -> tuple[str, str] | None:
    """The first two parts of a key, or None if it is another program's."""
    if re.fullmatch(RECORD_PREFIX + r"(head|page:\d+|price:[0-9a-f]{16})", key):
        return "record", ""
    if re.fullmatch(r"label:encoder:(latest|[0-9a-f]{16})", key):
        return "label", ""
    parsed = re.fullmatch(r"(item|tile|kv):([0-9a-f]{8}):[0-9a-f]{64}|(label):([0-9a-f]{8})", key)
    return (parsed[1] or parsed[3], parsed[2] or parsed[4]) if parsed else None


def _key(kind: str, producer: str, *fields: str | bytes) -> Key:
    return f"{kind}:{producer[:8]}:{digest(kind, producer, *fields)}"
