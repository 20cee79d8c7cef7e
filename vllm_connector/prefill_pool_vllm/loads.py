"""The scheduler's side: which items are hits, and which of those the workers must be given in this step."""

from collections.abc import Sequence
from typing import Any, Protocol

from .embeddings import Embedding, Embeddings
from .tickets import item_digest_in


class Request(Protocol):
    """The part of vLLM's that is used here."""

    cache_salt: str | None
    mm_features: Sequence[Any]

    def get_num_encoder_embeds(self, index: int, /) -> int: ...


class Loads:
    """In a step, vLLM considers requests in turn, asks about items that it has room for, and allocates some of them.

    It allocates misses too, and may leave a hit waiting for many steps. A hit is held here from the answer on, since
    vLLM cannot take it back. Only the last step's are kept, so vLLM's own encoder budget bounds the memory.
    """

    def __init__(self, embeddings: Embeddings, secret: str) -> None:
        self._embeddings, self._secret = embeddings, secret
        self._request: Request | None = None
        self._hits: dict[str, Embedding] = {}
        self._waiting: dict[str, Embedding] = {}  # the last step's hits that were not allocated
        self._allocated: dict[str, Embedding] = {}

    def consider(self, request: Request) -> None:
        """vLLM asks about an item by its identifier alone, so the salt and the number of tokens come from here."""
        self._request = request

    def has(self, identifier: str) -> bool:
        embedding = self._look_up(self._request, identifier) if self._request else None
        if embedding is None:
            self._hits.pop(identifier, None)
            return False
        self._hits[identifier] = embedding
        return True

    def allocate(self, identifier: str) -> None:
        if identifier in self._hits:
            self._allocated[identifier] = self._hits.pop(identifier)

    def end_step(self) -> dict[str, Embedding]:
        """Returns what the workers must load."""
        allocated = self._allocated
        self._request, self._waiting, self._hits, self._allocated = None, self._hits, {}, {}
        return allocated

    def _look_up(self, request: Request, identifier: str) -> Embedding | None:
        salt, identifiers = request.cache_salt or "", [feature.identifier for feature in request.mm_features]
        if identifier not in identifiers or not (item_digest := item_digest_in(identifier, salt, self._secret)):
            return None
        tokens = request.get_num_encoder_embeds(identifiers.index(identifier))
        held = self._hits.get(identifier, self._waiting.get(identifier))
        if held is not None and len(held) == tokens:
            return held
        return self._embeddings.get(salt, item_digest, tokens)
