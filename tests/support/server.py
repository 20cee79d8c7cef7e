"""A real `prefill-pool serve`."""

import os
import re
import subprocess

import httpx
import openai
import psutil

from tests.support.processes import COMMAND, alive, free_port, wait_for

KEY = "key-for-tests"


class Server:
    def __init__(self, model, state_dir, command=COMMAND, **settings):
        port, self._command = free_port(), command
        self.url, self.log = f"http://127.0.0.1:{port}", state_dir.with_suffix(".log")
        self.flags = ["--server", self.url, "--api-key", KEY]
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60)
        settings |= {"model": model, "state_dir": state_dir, "port": port, "api_key": KEY, "precision": "f32"}
        self._environment = os.environ | {
            f"PREFILL_POOL_{name.upper()}": str(value) for name, value in settings.items()
        }

    def start(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen([self._command, "serve"], env=self._environment, stderr=log)
        wait_for(self._is_healthy)
        self.ray_address, self.job_server = re.search(
            r"Ray at (\S+), with jobs at (\S+)", self.log.read_text()
        ).groups()
        return self

    def stop(self, how="terminate"):
        children = psutil.Process(self.process.pid).children(recursive=True)
        getattr(self.process, how)()
        self.process.wait(60)
        wait_for(lambda: not alive(children), timeout_s=40)

    def stats(self):
        return self.http.get("/stats").json()

    def _is_healthy(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            return False

    __enter__ = start

    def __exit__(self, *_):
        self.stop()
