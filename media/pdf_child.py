"""The program that runs pdfium, which can crash or spin on a bad file. `pdf_process.py` starts it and talks to it.

It holds one document open, and draws each page in a fork of itself. So a page that fails takes nothing with it, and
no page's pixels depend on what was drawn before. It imports little, so that it starts quickly.
"""

import contextlib
import os
import resource
import select
import signal
import sys
from collections.abc import Callable
from functools import partial
from io import BufferedReader, FileIO
from typing import Any, BinaryIO


def send(pipe: BinaryIO, words: str, payload: bytes = b"") -> None:
    """A message is a line of words, led by the length of the bytes that follow it."""
    pipe.write(f"{len(payload)} {' '.join(words.split())}\n".encode(errors="replace"))
    pipe.write(payload)
    pipe.flush()


def receive(pipe: BinaryIO) -> tuple[str, str, bytes]:
    """The first word, the other words and the bytes."""
    length, _, words = pipe.readline().decode().partition(" ")
    if not words.endswith("\n") or len(payload := pipe.read(int(length))) < int(length):
        raise EOFError
    verb, _, rest = words.strip().partition(" ")
    return verb, rest, payload


def serve(requests: BufferedReader, replies: BinaryIO) -> None:
    from .pdf_drawing import Document, Refusal  # The parent imports this module too, and must not load pdfium.

    document = None
    while True:
        verb, rest, payload = receive(requests)
        if verb in ("draw", "text"):
            page, max_cpu_s = rest.split()
            _answer_in_fork(partial(_reply, document, verb, int(page)), float(max_cpu_s), requests, replies)
            continue
        if document is not None:
            document.close()
        document = None
        if verb == "open":
            max_cpu_s, max_bytes = rest.split()
            _limit_memory(int(max_bytes) + len(payload))
            signal.setitimer(signal.ITIMER_PROF, float(max_cpu_s))
            try:
                document = Document(payload)
                send(replies, f"pages {document.page_count}")
            except Refusal as refusal:
                send(replies, f"refused {refusal}")
            signal.setitimer(signal.ITIMER_PROF, 0)


def _limit_memory(max_bytes: int) -> None:
    with contextlib.suppress(ValueError):  # The system's own limit is lower, or it has no such thing.
        resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, resource.getrlimit(resource.RLIMIT_DATA)[1]))


def _reply(document: Any, verb: str, page: int) -> tuple[str, bytes]:
    from .pdf_drawing import Refusal

    if verb == "text":
        return "text", document.text(page).encode(errors="replace")
    try:
        width, height, pixels = document.draw(page)
    except Refusal as refusal:
        return f"refused {refusal}", b""
    return f"pixels {width} {height}", pixels


def _answer_in_fork(
    answer: Callable[[], tuple[str, bytes]], max_cpu_s: float, requests: BufferedReader, replies: BinaryIO
) -> None:
    has_ended, while_alive = os.pipe()  # The first can be read once the fork is gone.
    if fork := os.fork():
        os.close(while_alive)
        if has_ended not in select.select([requests.fileno(), has_ended], [], [])[0] and not requests.peek():
            os.kill(fork, signal.SIGKILL)  # Our parent has ended.
        os.close(has_ended)
        if status := os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]):
            if status == -signal.SIGKILL:  # and so perhaps in the middle of its reply
                sys.exit(1)
            send(replies, f"ended {status}")
        return
    try:
        signal.setitimer(signal.ITIMER_PROF, max_cpu_s)
        reply = answer()
        signal.setitimer(signal.ITIMER_PROF, 0)
        send(replies, *reply)
        os._exit(0)
    finally:
        os._exit(1)


if __name__ == "__main__":
    for inherited in (signal.SIGPROF, signal.SIGCHLD):  # Ray's processes ignore some signals, and so would we.
        signal.signal(inherited, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(EOFError, BrokenPipeError):  # The parent has ended.
        serve(BufferedReader(FileIO(0)), sys.stdout.buffer)
