"""As much of S3 as we use, on loopback, which can be made to throttle, refuse, fall silent or go away."""

import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

from tests.support.s3 import KEY, SECRET, use_endpoint

TOKEN = "test-session-token"


class MockS3:
    """Holds the bucket s3://bucket. `interfere(method, key)` may give a status and a code, or "cut" or "silent"."""

    def __init__(self, monkeypatch):
        self.objects, self.requests, self.parts, self.sent_bytes = {}, [], {}, 0
        self.page_keys, self.heeds_if_match, self.port = 1000, True, 0
        self.region, self.wrong_region = None, (301, "PermanentRedirect")  # Without a region, any will do.
        self.access_keys, self.content_types = set(), {}  # that were used; by key
        self.interfere = lambda method, key: None
        self.start()
        keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_SESSION_TOKEN": TOKEN}
        self.environment = keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}"}
        use_endpoint(monkeypatch, self.environment)

    def start(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self._server.store, self.port, self.stopped = self, self._server.server_port, threading.Event()
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.stopped.set()
        self._server.shutdown()
        self._server.server_close()

    def count(self, method, key):
        return self.requests.count((method, key))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


def _etag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


class _Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        store, (path, _, query) = self.server.store, self.path.partition("?")
        bucket, _, key = unquote(path[1:]).partition("/")
        query, body = dict(parse_qsl(query, True)), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        store.requests.append((self.command, key))
        self.fault = store.interfere(self.command, key)
        signed = re.search(r"Credential=([^/]*)/\d+/([^/]*)", self.headers.get("Authorization", ""))
        store.access_keys.add(signed and signed[1])
        if store.region and signed and signed[2] != store.region:
            self.refuse(*store.wrong_region, {"x-amz-bucket-region": store.region})
        elif self.fault == "silent":
            store.stopped.wait(10)
        elif isinstance(self.fault, tuple):
            self.refuse(*self.fault)
        elif bucket != "bucket":
            self.refuse(404, "NoSuchBucket")
        elif "list-type" in query:
            self.list(store, query)
        elif self.command in ("GET", "HEAD"):
            self.get(store, store.objects.get(key))
        else:
            self.write(store, key, query, body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

    def list(self, store, query):
        after = query.get("continuation-token") or query.get("start-after", "")
        keys = sorted(key for key in store.objects if key.startswith(query.get("prefix", "")) and key > after)
        entries = [
            f"<Contents><Key>{escape(key)}</Key><Size>{len(store.objects[key])}</Size>"
            "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
            for key in keys[: store.page_keys]
        ]
        if len(keys) > store.page_keys:
            entries.append(f"<NextContinuationToken>{escape(keys[store.page_keys - 1])}</NextContinuationToken>")
        self.answer(200, f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode())

    def get(self, store, data):
        if data is None:
            return self.refuse(404, "NoSuchKey")
        headers = {"ETag": _etag(data), "Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT"}
        if store.heeds_if_match and self.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            return self.refuse(412, "PreconditionFailed")
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.answer(200, data, headers)
        start, last = int(wanted[1]), min(int(wanted[2]), len(data) - 1)
        if start > last:
            return self.refuse(416, "InvalidRange")
        self.answer(206, data[start : last + 1], headers | {"Content-Range": f"bytes {start}-{last}/{len(data)}"})

    def write(self, store, key, query, body):
        result = "<Result><UploadId>1</UploadId><ETag>x</ETag></Result>"
        if "uploadId" not in query:
            store.content_types[key] = self.headers.get("Content-Type")
        if "uploads" in query or self.command == "DELETE":
            store.parts = {}
        elif "partNumber" in query:
            store.parts[int(query["partNumber"])] = body
        else:
            store.objects[key] = b"".join(map(store.parts.get, sorted(store.parts))) if "uploadId" in query else body
        self.answer(200, result.encode(), {"ETag": '"x"'})

    def refuse(self, status, code, headers=None):
        """Like S3 on a wrong signature, it repeats the request's headers."""
        self.answer(status, f"<Error><Code>{code}</Code><Message>{self.headers}</Message></Error>".encode(), headers)

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.server.store.sent_bytes += len(body)
            self.wfile.write(body[: len(body) // 2] if self.fault == "cut" else body)

    def log_message(self, *_):
        pass
