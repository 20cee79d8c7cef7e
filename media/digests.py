"""The one way from a file to its item digest, for drivers and workers alike."""

from collections.abc import Mapping

from ..cache.schema.keys import canonical, item_digest
from ..storage.content import Content
from .corrections import correction_of


def digest_of(data: bytes, options: Mapping[str, object]) -> str:
    return item_digest(data, options, correction_of(data))


def shared_digest(content: Content, options: Mapping[str, object]) -> str:
    """`digest_of`, computed once for all the requests that hold this content."""
    return content.derived(canonical(options), lambda: item_digest(content.data, options, shared_correction(content)))


def shared_correction(content: Content) -> str:
    return content.derived("correction", lambda: correction_of(content.data))
