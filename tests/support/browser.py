"""A real Chromium that contacts no other host. All tests of a process share one."""

import asyncio
import atexit
import contextlib
import shutil
from functools import cache
from urllib.parse import urljoin

from playwright.sync_api import sync_playwright

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def open_page(url, width=1280, height=800, before=None, **options):
    """Fails if the page throws, or fetches anything from another server. A file may use other files.

    Each page has storage of its own. `before(page)` runs before it loads, and `options` are those of `new_context`.
    """
    browser, loop = _launch()
    with _running(loop), browser.new_context(viewport={"width": width, "height": height}, **options) as context:
        page, fetched, errors = context.new_page(), [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        if before:
            before(page)
        page.goto(url)
        yield page
    assert not errors
    assert not [address for address in fetched if not address.startswith((urljoin(url, "/"), "data:", "blob:"))]


@cache
def _launch():
    with _running(None):
        playwright = sync_playwright().start()
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        loop = asyncio.get_running_loop()

    @atexit.register
    def close():
        with _running(loop):
            browser.close()
            playwright.stop()

    return browser, loop


@contextlib.contextmanager
def _running(loop):
    """Playwright leaves its event loop marked as running, and no later test in this thread could then run its own."""
    earlier = asyncio._get_running_loop()
    asyncio._set_running_loop(loop)
    try:
        yield
    finally:
        asyncio._set_running_loop(earlier)
