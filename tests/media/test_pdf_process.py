"""The processes that draw PDFs: their limits, and how they end."""

import os
import signal
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from prefill_pool.configs.errors import RequestError
from prefill_pool.media import pdf_process
from prefill_pool.storage.content import Content
from tests.support.documents import ENDLESS, pdf, stream
from tests.support.pages import BLUE, FORM, SQUARE, page_file, pixels, quarters


def test_a_page_that_takes_too_long_fails_alone_until_three_have_in_a_row(monkeypatch):
    wanted = page_file(pdf(SQUARE))
    document = Content(pdf(ENDLESS, SQUARE, ENDLESS, ENDLESS, ENDLESS, SQUARE), "")
    monkeypatch.setattr(pdf_process, "MAX_CPU_S", 0.3)
    for page in (1, 1, 1, 2, 3, 4, 5):
        if page == 2:
            assert page_file(document, page) == wanted
        else:
            with pytest.raises(RequestError, match=r"drawing this page takes longer than the limit of 0\.3 s"):
                page_file(document, page)
    with pytest.raises(RequestError, match="3 of its pages in a row"):
        page_file(document, 6)


def test_a_page_that_takes_too_much_memory_fails_alone(monkeypatch):
    monkeypatch.setattr(pdf_process, "MAX_MEMORY_BYTES", 96 << 20)
    bomb = stream(zlib.compress(b"0 0 m 1 1 l S " * 1_000_000, 1), FORM + "/Filter/FlateDecode")
    document = Content(pdf("/X Do", SQUARE, resources="/XObject<</X 4 0 R>>", objects=[bomb]), "")
    with pytest.raises(RequestError, match="more memory than the limit of 96 MiB"):
        page_file(document, 1)
    assert quarters(pixels(document, 2))[2] == BLUE


def renderers(parent=None):
    children = psutil.Process(parent).children()
    return [it for it in children if it.status() != psutil.STATUS_ZOMBIE and "pdf_child" in " ".join(it.cmdline())]


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_slow_page_holds_up_no_other_document_and_a_killed_process_is_replaced(monkeypatch):
    monkeypatch.setattr(pdf_process, "MAX_CPU_S", 100)
    document = Content(pdf(ENDLESS, SQUARE), "")
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(page_file, document, 1)
        wait_until(lambda: any(renderer.children() for renderer in renderers()))
        [busy] = [renderer for renderer in renderers() if renderer.children()]
        wanted = page_file(pdf(SQUARE))
        assert not slow.done()
        os.killpg(busy.pid, signal.SIGKILL)
        assert slow.exception().status == 500  # It is not the file's fault.
    assert page_file(document, 2) == wanted


def test_more_documents_than_processes_get_each_their_own_pages(monkeypatch):
    monkeypatch.setattr(pdf_process, "_MAX_CHILDREN", 2)
    monkeypatch.setattr(pdf_process, "_children", [])
    shapes = [[(f"/MediaBox[0 0 {10 * it + page} 16384]") for page in (1, 2, 3)] for it in range(5)]
    documents = [Content(pdf(*(("", shape) for shape in own)), "") for own in shapes]
    asked = [(it, page) for page in (1, 2, 3) for it in range(5)]
    with ThreadPoolExecutor(4) as threads:
        widths = list(threads.map(lambda pair: pixels(documents[pair[0]], pair[1]).width, asked))
    assert widths == [10 * it + page for it, page in asked] and len(pdf_process._children) == 2
    pdf_process._end_children()


def test_the_process_ends_with_a_parent_that_is_killed_in_the_middle_of_a_page(tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(pdf(ENDLESS))
    program = "import sys; from prefill_pool.media import pdf_process as p; p.MAX_CPU_S = 1000\n"
    program += "p.Pdf(open(sys.argv[1], 'rb').read()).draw(1)"
    with subprocess.Popen([sys.executable, "-c", program, path]) as parent:
        wait_until(lambda: any(renderer.children() for renderer in renderers(parent.pid)))
        offspring = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_ended, offspring)))
