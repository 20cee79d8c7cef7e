"""Counts and draws a PDF's pages in a few child processes, each of which keeps the document it was last sent."""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from PIL import Image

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
            width, height, pixels = self._ask("drawing this page", "draw", page, MAX_CPU_S)
        except _TooSlow:
            self._slow_pages_in_a_row += 1
            raise
        self._slow_pages_in_a_row = 0
        return Image.frombytes("RGB", (width, height), pixels, "raw", "BGR")

    def text(self, page: int) -> str:
        return str(self._ask("reading this page's text", "text", page, _MAX_TEXT_CPU_S))

    def _ask(self, doing: str, *request: object) -> Any:
        with _child_for(self._token) as child:
            if child.holds is not self._token:
                child.open(self._token, self._data)
            return child.ask(doing, *request)


class _Child:
    """One process that runs `pdf_child.py`. It starts at the first request, and again after it has ended."""

    def __init__(self) -> None:
        self.holds: object = None  # the token of its document
        self.in_use = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def open(self, token: object, data: bytes) -> int:
        self.holds = None
        page_count: int = self.ask("opening it", "open", data, MAX_CPU_S, MAX_MEMORY_BYTES)
        self.holds = token
        return page_count

    def close_document(self) -> None:
        self.holds = None
        with contextlib.suppress(OSError):
            self._send("close")

    def ask(self, doing: str, *request: object) -> Any:
        """`doing` says in a message what the request was for."""
        process = self._process = self._process or _start()
        assert process.stdout
        try:
            self._send(*request)
            outcome, value = pickle.load(process.stdout)
        except (EOFError, pickle.UnpicklingError, BrokenPipeError):
            process.communicate()  # which ends its input, and waits
            self.end()
            if (status := process.returncode) >= 0 or -status in (signal.SIGKILL, signal.SIGTERM):
                raise OSError(f"the process that draws PDFs ended with status {status}") from None
            raise _why_ended(doing, status) from None
        except BaseException:  # After an interrupt, its next answer would be to the wrong request.
            self.end()
            raise
        if outcome != "done":
            raise ValueError(" ".join(value.split())) if outcome == "refused" else _why_ended(doing, value)
        return value

    def _send(self, *request: object) -> None:
        if self._process and self._process.stdin:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()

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
    """A child ends when its input does. It has its own session, so a Ctrl-C meant for a notebook's cell misses it."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.pdf_child"],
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
    """The child that holds this document, or else one that holds none, a new one, or the least recently used."""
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
