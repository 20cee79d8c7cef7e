"""What `run` needs of the place that answers its requests."""

import math
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from ...configs.settings import Detail
from ...storage.reader import MediaReader
from ..requests import Request
from ..responses import Json

if TYPE_CHECKING:
    from ..nodes import Nodes
    from ..progress import Progress
    from .pool import Session


class ServedModel(NamedTuple):
    name: str
    kinds: Sequence[str]  # of the media that it takes
    detail: Detail  # for pictures that name none
    fingerprints: Sequence[str]  # its own, and then those of the other precisions whose answers it accepts
    system_fingerprints: Sequence[str]  # the same, but covering `detail` too
    embedding_names: Sequence[str]  # by which a request to the same place asks for the embedding model
    dimensions: int  # of an embedding model's vectors
    video_s: float  # the longest video that it sees at its usual rate of frames

    @classmethod
    def of(cls, description: Json) -> Self:
        """From its entry in /v1/models."""
        systems = [description["fingerprint"], *description["equivalent_fingerprints"]]
        own = description["id"], description["media"], description["detail"], description["model_fingerprints"]
        return cls(
            *own,
            systems,
            description.get("embedding_names", ()),
            description.get("dimensions", 0),
            description.get("video_s", math.inf),
        )


class Ready(NamedTuple):
    """A request whose media have been read."""

    # Takes the fields for its reply, and gives the response. None means that the reply will come from `collect`.
    send: Callable[[Json], Future[Json] | None]
    fingerprint: str | None = None  # of its prompt, where the model is at hand to make one
    given_by: Callable[[Json], str | None] = lambda _: None  # the model fingerprint, if a reply answers that prompt


class Backend(ABC):
    """It serves one job, and its stats are that job's. `prepare` and `count` are for any thread."""

    workers: int
    window: int  # how many requests may be under way
    readers: int  # how many of those may be in `prepare` and `send` at once
    session: "Session | None" = None  # None where the model runs out of this process's reach
    nodes: "Nodes | None" = None  # if its workers read buckets and the web themselves

    def __init__(self, description: Json, detail: Detail | None = None) -> None:
        self.model = ServedModel.of(description)
        self.detail = detail or self.model.detail  # that the job's pictures get, unless they name one
        self.counts, self._lock = Counter[str](), threading.Lock()  # what the job has added to the stats

    @abstractmethod
    def prepare(self, request: Request, reader: MediaReader) -> Ready:
        """Raises RequestError if only this request fails, and SetupError if all would."""

    def vouch(self, request: Request, reply: Json, named_by: str | None) -> str | None:
        """The model fingerprint of a saved reply, if the media that can be read do not rule it out.

        `named_by` is that fingerprint if the journal knows the reply to be about the same URLs.
        """
        return None

    @property
    @abstractmethod
    def embedder(self) -> "Backend":
        """The embedding model in the same place, with stats of its own. Asking for it loads that model."""

    def answerer_of(self, body: object) -> ServedModel:
        names_embedder = isinstance(body, dict) and body.get("model") in self.model.embedding_names
        return self.embedder.model if names_embedder else self.model

    def reads_here(self, url: str, request: Request) -> bool:
        """Whether this machine may look at that URL of the request."""
        return True

    def collect(self, note: Path | None, on_wait: Callable[[Json], object]) -> Iterator[Json]:
        """The replies that `send` has put off. `note` is the file that names batches until their replies are home."""
        return iter(())

    def named_in_release(self, request: Request, reply: Json) -> bool:
        """Whether a reply has the line fingerprint that an earlier release gave this request."""
        return False

    def watch(self, progress: "Progress") -> None:  # noqa: B027
        """It may give the user advice."""

    def count(self, counts: Counter[str]) -> None:
        with self._lock:
            self.counts.update(counts)

    def stats(self, seconds: float) -> Json:
        return {"notices": []}
