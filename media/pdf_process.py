"""Counts and draws a PDF's pages in a few child processes, each of which keeps the document it was last sent."""

import atexit
import contextlib
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import BinaryIO, cast

from PIL import Image

from . import pdf_child

# Processor time, so that a busy machine fails no page that an idle one draws.
MAX_CPU_S = 10.0
MAX_MEMORY_BYTES = 2 << 30  # besides the document itself
_MAX_TEXT_CPU_S = 1.0  # A text layer only saves time, so it may take little.
_MAX_CHILDREN = 8
_MAX_SLOW_PAGES_IN_A_ROW = 3  # or else a thousand such pages would hold up a job for hours


class _TooSlow(ValueError):
    pass


class Pdf:
    """What is wrong with the file is a `ValueError`. An `OSError` is this machine's fault, and may pass."""

    def __init__(self, data: bytes) -> None:
        self._data, self._token = data, object()  # Children know it by the token, which does not keep it alive.
        self._slow_pages_in_a_row = 0
        weakref.finalize(self, _let_go, self._token).atexit = False
        with _child_for(self._token) as child:
            self.page_count = child.open(self._token, data)

    def draw(self, page: int) -> Image.Image:
        if self._slow_pages_in_a_row >= _MAX_SLOW_PAGES_IN_A_ROW:
            fault = f"{self._slow_pages_in_a_row} of its pages in a row took longer than the limit of {MAX_CPU_S:g} s"
            raise ValueError(f"{fault}, so this one was not tried: ask for it without them")
        try:
            size, pixels = self._ask("drawing this page", f"draw {page} {MAX_CPU_S}")
        except _TooSlow:
            self._slow_pages_in_a_row += 1
            raise
        self._slow_pages_in_a_row = 0
        width, height = map(int, size.split())
        return Image.frombytes("RGB", (width, height), pixels, "raw", "BGR")

    def text(self, page: int) -> str:
        return self._ask("reading this page's text", f"text {page} {_MAX_TEXT_CPU_S}")[1].decode()

    def _ask(self, doing: str, words: str) -> tuple[str, bytes]:
        with _child_for(self._token) as child:
            if child.holds is not self._token:
                child.open(self._token, self._data)
            return child.ask(doing, words)


class _Child:
    def __init__(self) -> None:
        self.holds: object = None
        self.in_use = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def open(self, token: object, data: bytes) -> int:
        self.holds = None
        count, _ = self.ask("opening it", f"open {MAX_CPU_S} {MAX_MEMORY_BYTES}", data)
        self.holds = token
        return int(count)

    def close_document(self) -> None:
        self.holds = None
        if self._process:
            with contextlib.suppress(OSError):
                pdf_child.send(cast(BinaryIO, self._process.stdin), "close")

    def ask(self, doing: str, words: str, payload: bytes = b"") -> tuple[str, bytes]:
        process = self._process = self._process or _start()
        try:
            pdf_child.send(cast(BinaryIO, process.stdin), words, payload)
            verb, rest, payload = pdf_child.receive(cast(BinaryIO, process.stdout))
        except (EOFError, BrokenPipeError):
            status = process.wait()
            self.end()
            if status >= 0 or -status in (signal.SIGKILL, signal.SIGTERM):
                raise OSError(f"the process that draws PDFs ended with status {status}") from None
            raise _why_ended(doing, status) from None
        except BaseException:  # After an interrupt, its next reply would answer the wrong question.
            self.end()
            raise
        if verb in ("refused", "ended"):
            raise ValueError(rest) if verb == "refused" else _why_ended(doing, int(rest))
        return rest, payload

    def end_if_dead(self) -> None:
        if self._process and self._process.poll() is not None:
            self.end()

    def end(self) -> None:
        process, self._process, self.holds = self._process, None, None
        if process:
            with contextlib.suppress(OSError), process:  # which closes the pipes and waits
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)  # with the fork that draws


def _start() -> subprocess.Popen[bytes]:
    """It ends when its input does. In a session of its own, a Ctrl-C that is meant for a notebook's cell misses it."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", pdf_child.__name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, map(str, sys.path)))},
        start_new_session=True,
    )


def _why_ended(doing: str, status: int) -> ValueError:
    if status == -signal.SIGPROF:
        return _TooSlow(f"{doing} takes longer than the limit of {MAX_CPU_S:g} s")
    # pdfium stops itself in the same way for both.
    return ValueError(f"{doing} needs more memory than the limit of {MAX_MEMORY_BYTES >> 20} MiB, or it is damaged")


_children: list[_Child] = []  # the least recently used first
_freed = threading.Condition()


@contextlib.contextmanager
def _child_for(token: object) -> Iterator[_Child]:
    with _freed:
        while (child := _take_child(token)) is None:
            _freed.wait(1)  # `_let_go` cannot notify.
        _children.remove(child)
        _children.append(child)
    try:
        child.end_if_dead()
        yield child
    finally:
        child.in_use.release()
        with _freed:
            _freed.notify_all()


def _take_child(token: object) -> _Child | None:
    """The one that holds this document, or else one that holds none, a new one, or the least recently used."""
    for wanted in (token, None):
        for child in _children:
            if child.holds is wanted and child.in_use.acquire(blocking=False):
                return child
    if len(_children) < _MAX_CHILDREN:
        _children.insert(0, _Child())
    return next((child for child in _children if child.in_use.acquire(blocking=False)), None)


def _let_go(token: object) -> None:
    """The garbage collector calls this anywhere, so it waits for no lock."""
    for child in [*_children]:
        if child.holds is token and child.in_use.acquire(blocking=False):
            if child.holds is token:
                child.close_document()
            child.in_use.release()


@atexit.register
def _end_children() -> None:
    for child in [*_children]:
        if child.in_use.acquire(blocking=False):
            child.end()
            child.in_use.release()


os.register_at_fork(after_in_child=_children.clear)  # Two processes on one pipe would get each other's pages.
