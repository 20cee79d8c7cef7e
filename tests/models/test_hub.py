"""The hub's own client, against a hub on loopback that refuses."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, snapshot_download

from prefill_pool.configs.errors import SetupError
from prefill_pool.models.registry import load_model


class Refusals(BaseHTTPRequestHandler):
    def do_GET(self):
        body = b""
        if "/revision/v9" in self.path:
            status, code, reason = 404, "RevisionNotFound", "Invalid rev id: v9"
        elif self.path.startswith("/api/models/some/gated"):  # Anyone may list a gated model's files.
            status, code, reason = 200, "", ""
            listing = {"id": "some/gated", "sha": "a" * 40, "siblings": [{"rfilename": "config.json"}]}
            tree = [{"type": "file", "path": "config.json", "size": 2, "oid": "b" * 40}]
            body = json.dumps(tree if "/tree/" in self.path else listing).encode()
        elif "some/gated" in self.path:
            status, code, reason = 401, "GatedRepo", "Access to model some/gated is restricted."
        elif "some/forbidden" in self.path:
            status, code, reason = 403, "", "This token may not read gated models."
        else:
            status, code, reason = 401, "RepoNotFound", "Invalid username or password."
        self.send_response(status)
        for name, value in {"X-Error-Code": code, "X-Error-Message": reason, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()


@pytest.fixture(autouse=True)
def refusing_hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusals) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        own = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path, "token": False}
        monkeypatch.setattr(constants, "ENDPOINT", own["endpoint"])
        # The client builds this from its endpoint when it is imported, and would ask the real hub for files.
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", own["endpoint"] + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(
            "prefill_pool.models.hub.snapshot_download", lambda *a, **k: snapshot_download(*a, **k | own)
        )
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "revision", "reason"),
    [
        ("some/typo", None, "Repository Not Found.*spelling"),
        ("some/gated", None, "some/gated is restricted.*HF_TOKEN"),
        ("some/forbidden", None, "This token may not read"),
        ("some/model", "v9", "Invalid rev id: v9"),
    ],
)
def test_a_refusal_keeps_the_hubs_reason(name, revision, reason):
    with pytest.raises(SetupError, match=reason):
        load_model(name, revision=revision)
