"""A real `prefill-pool serve`."""

import contextlib
import json
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import httpx
import openai
import psutil

from prefill_pool.configs.settings import load_settings
from tests.support.processes import COMMAND, alive, free_port, wait_for
from tests.support.samples import write_batch

KEY = "key-for-tests"


class Server:
    """With `in_process=True` it starts no Ray."""

    def __init__(self, model, state_dir, command=COMMAND, prefix=(), **settings):
        port, self._command = free_port(), [*prefix, command, "serve"]
        self.url, self.log = f"http://127.0.0.1:{port}", state_dir.with_suffix(".log")
        self.state_dir = state_dir
        self.flags = ["--server", self.url, "--api-key", KEY]
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60)
        self._settings = settings | {"model": model, "state_dir": state_dir, "port": port, "api_key": KEY}
        self._settings["precision"] = "f32"
        self._environment = os.environ | {
            f"PREFILL_POOL_{name.upper()}": str(value) for name, value in self._settings.items()
        }

    def start(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(self._command, env=self._environment, stderr=log)
        wait_for(self._is_healthy)
        if on_ray := re.search(r"Ray at (\S+), with jobs at (\S+)", self.log.read_text()):
            self.ray_address, self.job_server = on_ray.groups()
        return self

    def stop(self, how="terminate"):
        if self.process.poll() is not None:
            return
        children = self.children()
        getattr(self.process, how)()
        self.process.wait(60)
        wait_for(lambda: not alive(children), timeout_s=40)

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def child(self, title):
        """The process of this server whose title, or program, starts so."""
        for child in self.children():
            with contextlib.suppress(psutil.Error, IndexError):
                if Path(child.cmdline()[0]).name.startswith(title):
                    return child
        raise AssertionError(f"the server has no {title}")

    def stats(self):
        return self.http.get("/stats").json()

    def create_batch(self, path, bodies, **fields):
        upload = self.openai.files.create(file=write_batch(path, bodies), purpose="batch")
        fields |= {"endpoint": "/v1/chat/completions", "completion_window": "24h"}
        return self.openai.batches.create(input_file_id=upload.id, **fields)

    def await_batch(self, batch, condition):
        return wait_for(lambda: time.sleep(0.1) or (condition(now := self.openai.batches.retrieve(batch.id)) and now))

    def rows_of(self, file_id):
        return [json.loads(line) for line in self.openai.files.content(file_id).content.splitlines()]

    def _is_healthy(self):
        assert self.process.poll() is None, self.log.read_text()
        time.sleep(0.1)
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            return False

    __enter__ = start

    def __exit__(self, *_):
        self.stop()


class ThreadServer(Server):
    """An in-process server on a thread of this process. `end` is the future of its `serve`."""

    def __enter__(self):
        from prefill_pool.server import app

        def note(*arguments):
            servers.append(http_server(*arguments))
            return servers[0]

        settings = load_settings(**self._settings | {"model": str(self._settings["model"]), "in_process": True})
        self._thread, http_server, servers = ThreadPoolExecutor(1), app.HttpServer, []
        with mock.patch.object(app, "HttpServer", note):
            self.end = self._thread.submit(app.serve, settings)
            wait_for(lambda: self.end.result() if self.end.done() else servers and servers[0].started)
        [self._http_server] = servers
        return self

    def stop(self):
        self._http_server.should_exit = True
        self._thread.shutdown()
