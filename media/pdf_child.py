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
from io import BufferedReader, FileIO
from typing import Any, BinaryIO

_LONGEST_EDGE_PIXELS = 2048  # what SmolVLM and granite-docling resize to
_LEAST_STRIP_WIDTH_PIXELS = 1024  # or else a till receipt would be too narrow to read
_MOST_STRIP_LENGTH_PIXELS = 16384
_MAX_SQUARE_POINTS = 178_000_000  # the largest picture that is read, at one pixel a point


class Refusal(Exception):
    """Says, in words for the user, why there is no result."""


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
    import pypdfium2  # type: ignore[import-untyped]

    from . import pdf_gaps  # noqa: F401  (here, so that no fork has to import it)

    pypdfium2.raw.FPDF_SetSystemFontInfo(None)  # They differ from node to node.
    document = None
    while True:
        verb, rest, payload = receive(requests)
        if verb == "draw":
            page, max_cpu_s = rest.split()
            _draw_in_fork(document, int(page), float(max_cpu_s), requests, replies)
            continue
        if document is not None:
            document.close()
        document = None
        if verb == "open":
            max_cpu_s, max_bytes = rest.split()
            _limit_memory(int(max_bytes) + len(payload))
            signal.setitimer(signal.ITIMER_PROF, float(max_cpu_s))
            try:
                document = _open(payload)
                send(replies, f"pages {len(document)}")
            except Refusal as refusal:
                send(replies, f"refused {refusal}")
            signal.setitimer(signal.ITIMER_PROF, 0)


def _limit_memory(max_bytes: int) -> None:
    with contextlib.suppress(ValueError):  # The system's own limit is lower, or it has no such thing.
        resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, resource.getrlimit(resource.RLIMIT_DATA)[1]))


def _open(data: bytes) -> Any:
    from pypdfium2 import PdfDocument, PdfiumError, raw

    try:
        document = PdfDocument(data)
    except PdfiumError as error:
        if empty := raw.FPDF_LoadMemDocument64(data, len(data), None):  # Then the error's code is an earlier file's.
            raw.FPDF_CloseDocument(empty)
            raise Refusal("it has no pages") from None
        causes = {
            raw.FPDF_ERR_PASSWORD: "it is encrypted, and needs a password: save a copy without one",
            raw.FPDF_ERR_SECURITY: "it is encrypted in a way that only its own viewer opens: save an unprotected copy",
        }
        raise Refusal(causes.get(error.err_code, "this PDF is damaged or cut short")) from None
    # pdfium would make do with what is there, and draw pages without their content.
    if b" obj" in data[max(0, data.rfind(b"%%EOF")) :] and not raw.FPDF_DocumentHasValidCrossReferenceTable(document):
        raise Refusal("this PDF is cut short: copy or download it again")
    # Looking for the last page finds all on the way, which each fork would otherwise do for itself.
    raw.FPDF_GetPageSizeByIndexF(document, len(document) - 1, raw.FS_SIZEF())
    return document


def _draw_in_fork(document: Any, page: int, max_cpu_s: float, requests: BufferedReader, replies: BinaryIO) -> None:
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
        try:
            reply = _draw(document, page)
        except Refusal as refusal:
            reply = f"refused {refusal}", b""
        signal.setitimer(signal.ITIMER_PROF, 0)
        send(replies, *reply)
        os._exit(0)
    finally:
        os._exit(1)


def _draw(document: Any, number: int) -> tuple[str, bytes]:
    from pypdfium2 import PdfBitmap, PdfiumError, raw

    from .pdf_gaps import gaps

    document.init_forms()
    try:
        page = document[number - 1]
    except PdfiumError:
        raise Refusal("this page is damaged or missing") from None
    width, height = _size_in_pixels(*page.get_size())
    bitmap = PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR)
    bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
    whole_page = bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT
    raw.FPDF_RenderPageBitmap(*whole_page)
    if document.formenv:
        raw.FPDF_RemoveFormFieldHighlight(document.formenv)
        raw.FPDF_FFLDraw(document.formenv, *whole_page)
    if raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) == raw.FLATTEN_SUCCESS:  # to check its annotations too
        page = document[number - 1]
    if gap := next(gaps(page), None):
        raise Refusal(gap)
    return f"pixels {width} {height}", bytes(bitmap.buffer)


def _size_in_pixels(width_points: float, height_points: float) -> tuple[int, int]:
    """Only the page's shape counts. Scanners write any size, and pdfium does not tell a page's `UserUnit`."""
    short, long = sorted((width_points, height_points))
    if not 0 < short * long <= _MAX_SQUARE_POINTS:
        size = f"{width_points:,.0f} by {height_points:,.0f} points"
        raise Refusal(f"this page is {size}, and the limit is {_MAX_SQUARE_POINTS:,} square points: scale it down")
    scale = min(max(_LONGEST_EDGE_PIXELS / long, _LEAST_STRIP_WIDTH_PIXELS / short), _MOST_STRIP_LENGTH_PIXELS / long)
    return max(1, round(width_points * scale)), max(1, round(height_points * scale))


if __name__ == "__main__":
    for inherited in (signal.SIGPROF, signal.SIGCHLD):  # Ray's processes ignore some signals, and so would we.
        signal.signal(inherited, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(EOFError, BrokenPipeError):  # The parent has ended.
        serve(BufferedReader(FileIO(0)), sys.stdout.buffer)
