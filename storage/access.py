"""How a job gets at its media: what it may read, and on which machine the reading is done."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from .reader import ALLOW_ALL, MediaPolicy, MediaReader

T = TypeVar("T")

READS_AT_ONCE = 32  # of documents or archives that a job has delegated


class Delegate(Protocol):
    def __call__(self, url: str, read: Callable[[], T], /) -> T | None:
        """Has a node call `read`, which reads at `url` and can be pickled. None if the caller must do it itself."""


@dataclass(frozen=True)
class Access:
    policy: MediaPolicy = ALLOW_ALL
    delegate: Delegate = lambda _url, _read: None

    @property
    def reader(self) -> MediaReader:
        return MediaReader(self.policy, Path.cwd())

    def call(self, url: str, read: Callable[[], T]) -> T:
        """On a node if one can, and otherwise here."""
        return read() if (result := self.delegate(url, read)) is None else result


OPEN_ACCESS = Access()  # to anything, and from this machine
