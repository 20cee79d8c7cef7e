import base64
import contextlib
import gzip
import logging
import threading
import time
import tracemalloc
import zlib
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from prefill_pool.configs.errors import RequestError
from prefill_pool.storage import content, downloads
from prefill_pool.storage.reader import ALLOW_ALL, MediaPolicy, MediaReader

DATA = bytes(range(256)) + b"\xff"
ENCODED = {  # by path: the Content-Encoding, and the body
    "/gzip": ("GZIP", gzip.compress(DATA)),
    "/deflate": ("deflate", zlib.compress(DATA)),
    "/members": ("identity, gzip", gzip.compress(DATA[:9]) + gzip.compress(DATA[9:])),
    "/mislabelled": ("UTF-8", DATA),
    "/stacked": ("gzip, gzip", gzip.compress(gzip.compress(DATA))),
    "/brotli": ("br", DATA),
    "/cut": ("gzip", gzip.compress(DATA)[:-20]),
    "/damaged": ("gzip", DATA),
    "/bomb": ("gzip", gzip.compress(bytes(1 << 20)) * 2000),
}


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(downloads, "_FIRST_PAUSE_S", 0.001)
    visits = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            visits[path] += 1
            statuses = {"/gone": 404, "/down": 503, "/moved": 302, "/flaky": 503 if visits[path] < 2 else 200}
            self.send_response(408 if path == "/late" and visits[path] < 2 else statuses.get(path, 200))
            encoding, body = ENCODED.get(path, ("identity", DATA))
            self.send_header("Content-Encoding", encoding)
            self.send_header("Location", f"http://localhost:{server.server_port}/photo")
            with contextlib.suppress(OSError):
                for _ in range(200 * (path == "/drips-headers")):
                    time.sleep(0.02)
                    self.send_header("Wait", "more")
                    self.flush_headers()
                self.end_headers()
                for _ in range({"/drips": 200, "/silent": 1}.get(path, 0)):
                    time.sleep(0.02 if path == "/drips" else 1)
                    self.wfile.write(b".")
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", visits
        server.shutdown()


def test_every_spelling_of_a_file_or_inline_data_is_read(tmp_path):
    path = tmp_path / "my photo #1 100%20.png"
    path.write_bytes(DATA)
    inline = [base64.encodebytes(DATA), base64.urlsafe_b64encode(DATA), base64.b64encode(DATA).rstrip(b"=")]
    for url in [path.name, str(path), path.as_uri(), *(f"data:text/plain;base64,{text.decode()}" for text in inline)]:
        assert MediaReader(ALLOW_ALL, tmp_path).read(url) == DATA, url


@pytest.mark.parametrize("url", ["absent.png", ".", "/dev/zero", "nul\0.png"])
def test_what_is_no_file_is_refused_by_name(tmp_path, url):
    with pytest.raises(RequestError) as refusal:
        MediaReader(ALLOW_ALL, tmp_path).read(url)
    assert url in refusal.value.message and refusal.value.status == 400


def test_downloads_follow_redirects_and_retry_a_bounded_number_of_times(site, tmp_path):
    (url, visits), reader = site, MediaReader(ALLOW_ALL, tmp_path)
    assert reader.read(f"{url}/moved") == reader.read(f"{url}/flaky") == reader.read(f"{url}/late") == DATA
    for path, attempts in [("/gone", 1), ("/down", 3)]:
        with pytest.raises(RequestError, match=path) as refusal:
            reader.read(f"{url}{path}?signature=secret")
        assert visits[path] == attempts and "secret" not in refusal.value.message


@pytest.mark.parametrize("path", ["/silent", "/drips", "/drips-headers"])
def test_a_download_that_stalls_is_given_up(site, tmp_path, monkeypatch, path):
    for name, value in [("_SILENCE_TIMEOUT_S", 0.2), ("_DOWNLOAD_TIMEOUT_S", 0.3), ("_ATTEMPTS", 1)]:
        monkeypatch.setattr(downloads, name, value)
    with pytest.raises(RequestError, match="Timeout"):
        MediaReader(ALLOW_ALL, tmp_path).read(site[0] + path)


def test_a_download_past_the_cap_is_refused(site, tmp_path, monkeypatch):
    monkeypatch.setattr(content, "MAX_MEDIA_BYTES", 100)
    with pytest.raises(RequestError, match="limit"):
        MediaReader(ALLOW_ALL, tmp_path).read(f"{site[0]}/photo")


@pytest.mark.parametrize("path", ["/gzip", "/deflate", "/members", "/mislabelled"])
def test_an_encoded_reply_gives_its_files_bytes(site, tmp_path, path):
    assert MediaReader(ALLOW_ALL, tmp_path).read(site[0] + path) == DATA


@pytest.mark.parametrize(
    "path, cause",
    [
        ("/stacked", "is gzip, gzip"),
        ("/brotli", "is br"),
        ("/cut", "cut short"),
        ("/damaged", "damaged"),
        ("/bomb", "8 MiB"),
    ],
)
def test_a_reply_that_cannot_be_inflated_is_refused_in_little_memory(site, tmp_path, monkeypatch, path, cause):
    monkeypatch.setattr(content, "MAX_INFLATED_BYTES", 8 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match=cause):
            MediaReader(ALLOW_ALL, tmp_path).read(site[0] + path)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "form",
    [
        "http://{host}/gone#access_token=hidden",
        "http://{host}/gone#page=2&access_token=hidden",
        "http://{host}/down;jsessionid=hidden?sig=hidden#page=hidden",
        "http://me:hidden@{host}/gone",
        "http://me:hidden/x@{host}/gone",
        "ftp://me:hidden@{host}/gone",
    ],
)
def test_no_error_or_log_holds_the_secret_of_a_url(site, tmp_path, caplog, form):
    caplog.set_level(logging.INFO)
    with pytest.raises(RequestError, match=(host := site[0].removeprefix("http://"))) as refusal:
        MediaReader(ALLOW_ALL, tmp_path).read(form.format(host=host))
    assert "hidden" not in refusal.value.message + caplog.text


def test_a_policy_holds_through_links_and_redirects(site, tmp_path):
    (url, visits), allowed = site, tmp_path / "allowed"
    allowed.mkdir()
    for path in (allowed / "photo", tmp_path / "secret"):
        path.write_bytes(DATA)
    (allowed / "link").symlink_to(tmp_path / "secret")
    reader = MediaReader(MediaPolicy(folders=(allowed,), hosts=("127.0.0.1",)), allowed)
    assert reader.read("photo") == reader.read(f"{url}/other") == DATA
    for refused in ["../secret", "link", (tmp_path / "secret").as_uri(), f"{url}/moved"]:
        with pytest.raises(RequestError, match="does not allow"):
            reader.read(refused)
    assert not visits["/photo"]


def test_stray_spaces_are_ignored_unless_a_file_is_so_named(tmp_path, site):
    reader, text = MediaReader(ALLOW_ALL, tmp_path), base64.b64encode(DATA).decode()
    (tmp_path / "a.png").write_bytes(DATA)
    for url in [f" data:;base64,{text}\n", f"data:image/png; base64 ,{text}", "\ta.png ", f" {site[0]}/photo\n"]:
        assert reader.read(url) == DATA
    (tmp_path / " a.png").write_bytes(b"its own")
    assert reader.read(" a.png") == b"its own"


@pytest.mark.parametrize("policy", [ALLOW_ALL, MediaPolicy(folders=(), hosts=())])
@pytest.mark.parametrize(
    "url, cause",
    [
        ("ftp://host/a.png", "the scheme ftp: is not read"),
        (base64.b64encode(b"\x89PNG\r\n" + DATA).decode(), "put data:"),
        (base64.b64encode(b"\xff\xd8\xff" + DATA * 99).decode(), "put data:"),
    ],
    ids=["ftp", "PNG", "JPEG"],
)
def test_what_was_not_meant_as_a_path_is_told_how_to_be_spelt(tmp_path, policy, url, cause):
    with pytest.raises(RequestError, match=cause):
        MediaReader(policy, tmp_path).read(url)


def test_spaces_lead_past_no_policy(tmp_path, site):
    (tmp_path / "a.png").write_bytes(DATA)
    for url in [f" {tmp_path}/a.png", f" {site[0]}/photo"]:
        with pytest.raises(RequestError, match=r"media_(folders|hosts)"):
            MediaReader(MediaPolicy(folders=(tmp_path / "in",), hosts=()), tmp_path / "in").read(url)
