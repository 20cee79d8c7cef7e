"""The program that runs pdfium, which can crash or spin on a bad file. `pdf_process.py` starts it and talks to it.

It holds one document open, and draws each page in a fork of itself. So a page that fails takes nothing with it, and
no page's pixels depend on what was drawn before. It imports little, so that it starts quickly.

A request is a verb and its arguments, and an answer is ("done", result), ("refused", cause) or ("ended", exit status).
Both may be pickles, since only this process and its parent hold the pipes, and the two have the same rights.
"""

import contextlib
import os
import pickle
import resource
import select
import signal
import sys
from collections.abc import Callable
from io import BufferedReader, FileIO

from .pdf_drawing import Document, Refusal


def serve(requests: BufferedReader) -> None:
    document = None
    while True:
        verb, *arguments = pickle.load(requests)
        if verb in ("draw", "text"):
            _answer_in_fork(requests, getattr(document, verb), *arguments)
            continue
        if document is not None:
            document.close()
        document = _open(*arguments) if verb == "open" else None


def _open(data: bytes, max_cpu_s: float, max_bytes: int) -> Document | None:
    with contextlib.suppress(ValueError):  # The system's own limit is lower, or it has no such thing.
        resource.setrlimit(resource.RLIMIT_DATA, (max_bytes + len(data), resource.getrlimit(resource.RLIMIT_DATA)[1]))
    signal.setitimer(signal.ITIMER_PROF, max_cpu_s)
    try:
        document = Document(data)
    except Refusal as refusal:
        _answer("refused", str(refusal))
        return None
    _answer("done", document.page_count)
    return document


def _answer(outcome: str, value: object) -> None:
    signal.setitimer(signal.ITIMER_PROF, 0)  # or else the limit could cut an answer in half
    pickle.dump((outcome, value), sys.stdout.buffer)
    sys.stdout.buffer.flush()


def _answer_in_fork(requests: BufferedReader, work: Callable[[int], object], page: int, max_cpu_s: float) -> None:
    has_ended, while_alive = os.pipe()  # The first can be read once the fork is gone.
    if fork := os.fork():
        os.close(while_alive)
        if has_ended not in select.select([requests.fileno(), has_ended], [], [])[0] and not requests.peek():
            os.kill(fork, signal.SIGKILL)  # Our parent has ended.
        os.close(has_ended)
        if status := os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]):
            if status == -signal.SIGKILL:  # and so perhaps in the middle of its answer
                sys.exit(1)
            _answer("ended", status)
        return
    try:
        signal.setitimer(signal.ITIMER_PROF, max_cpu_s)
        _answer("done", work(page))
        os._exit(0)
    except Refusal as refusal:
        _answer("refused", str(refusal))
        os._exit(0)
    finally:
        os._exit(1)


if __name__ == "__main__":
    for inherited in (signal.SIGPROF, signal.SIGCHLD):  # Ray's processes ignore some signals, and so would we.
        signal.signal(inherited, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(EOFError, pickle.UnpicklingError, BrokenPipeError):  # The parent has ended.
        serve(BufferedReader(FileIO(0)))
