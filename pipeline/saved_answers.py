"""Finds the saved answer that a request may keep: in a journal, or on a node in the excerpt that it was sent."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import chain

from .backends.protocol import Backend, Ready
from .fingerprints import Fingerprints
from .released_answers import server_answer_by_content
from .replies import Outcome
from .requests import Request
from .responses import Json

Saved = tuple[int, Json]  # a reply, after its place in the journal


class SavedAnswers(ABC):
    """Every method here is for any thread."""

    is_output: bool  # whether they are the lines of a batch's output

    @property
    @abstractmethod
    def is_empty(self) -> bool: ...

    @abstractmethod
    def saved(self, custom_id: str | None) -> Iterable[Saved]:
        """The answers under an id, the newest first, whether they stand or not."""

    @abstractmethod
    def orphans(self, number: int, keys: Iterable[int]) -> Iterable[Saved]:
        """The answers whose ids have gone, by the `fingerprint_key`s of the request with that number."""

    @abstractmethod
    def adopt(self, reply: Json) -> bool:
        """Gives an orphan to the first who asks. Equal requests that sample must not all get one and the same text."""

    def unchanged(self, request: Request, prints: Fingerprints, backend: Backend) -> Outcome | None:
        """The saved answer to this very request, if its files have the status that they had then. It reads no media."""
        for place, reply in self.saved(request.id) if prints.status else ():
            if reply.get("file_status") == prints.status and has_same_names(reply, prints, backend):
                return Outcome("kept", reply | {"line": request.number}, place)
        return None

    def verified(self, request: Request, prints: Fingerprints, ready: Ready, backend: Backend) -> Outcome | None:
        """The saved answer that fits the media as they were just read, under this id or one that has gone."""
        if self.is_empty:
            return None
        content, body, model = prints.content(), prints.content_body(), backend.model
        keys = [fingerprint_key(fingerprint) for fingerprint in (ready.fingerprint, content) if fingerprint]
        for place, reply in chain(self.saved(request.id), self.orphans(request.number, keys)):
            is_same = content and reply.get("content_fingerprint") == content
            given_by = reply.get("model_fingerprint") if is_same else None
            if given_by not in model.fingerprints:
                given_by = ready.given_by(reply) or server_answer_by_content(reply, body, model)
            if given_by and (reply["custom_id"] == request.id or self.adopt(reply)):
                current = reply | prints.fields() | {"custom_id": request.id, "model_fingerprint": given_by}
                if current == reply or (self.is_output and not _is_renamed(request, reply, prints, backend)):
                    return Outcome("kept", current | {"line": request.number}, place)
                return Outcome("kept", current | {"line": request.number})  # A copy is saved, with the new names.
        return None


def fingerprint_key(fingerprint: str | None) -> int:
    """A short hash that is the same in every process."""
    return zlib.crc32(fingerprint.encode(errors="replace")) if fingerprint else 0


def has_same_names(reply: Json, prints: Fingerprints, backend: Backend) -> bool:
    return reply.get("line_fingerprint") == prints.line and reply.get("model_fingerprint") in backend.model.fingerprints


def _is_renamed(request: Request, reply: Json, prints: Fingerprints, backend: Backend) -> bool:
    """Whether a kept reply names its request otherwise. Nothing less changes a line of a user's output."""
    is_named_alike = has_same_names(reply, prints, backend) or backend.named_in_release(request, reply)
    return reply["custom_id"] != request.id or ("line_fingerprint" in reply and not is_named_alike)
