"""A real S3 server (SeaweedFS), which runs only in a network namespace that has nothing but loopback.

@isolated
def test_something(tmp_path, monkeypatch):
    with S3Server(tmp_path / "store") as server:
        server.use(monkeypatch)
        buckets.upload(path, f"{server.bucket}/a.tar")
        server.kill()
        server.start()
"""

import json
import os
import socket
import subprocess
import sys
from functools import wraps
from pathlib import Path

import httpx
import pytest

from tests.support.processes import free_port, wait_for

KEY, SECRET = "test-access-key", "test-secret-key"


def has_only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def isolated(test):
    """Runs the test in a pytest of its own, in a new namespace. Its fixtures are made on both sides."""

    @wraps(test)
    def run(*arguments, **fixtures):
        if os.environ.get("TEST_IS_ISOLATED"):
            return test(*arguments, **fixtures)
        name = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        namespace = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        command = [*namespace, sys.executable, "-m", "pytest", "-q", "-m", "", "-p", "no:cacheprovider", name]
        environment = os.environ | {"TEST_IS_ISOLATED": "1", "HF_HUB_OFFLINE": "1"}
        done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr

    return pytest.mark.weed(pytest.mark.namespaces(run))


def use_endpoint(monkeypatch, environment):
    """For this process and those it starts. The user's own credentials and endpoints are put aside."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    no_profiles = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    for name, value in (no_profiles | {"AWS_EC2_METADATA_DISABLED": "true"} | environment).items():
        monkeypatch.setenv(name, value)


class S3Server:
    bucket = "s3://bucket"

    def __init__(self, folder, host="127.0.0.1"):
        """Another `host` is an address in a `Cluster`, on a thread that is inside its namespace."""
        assert has_only_loopback() or host != "127.0.0.1", "mark the test @isolated"
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._port, self._filer_port = folder, free_port(), free_port()
        self.endpoint, self._filer = f"http://{host}:{self._port}", f"http://{host}:{self._filer_port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        options = ports | {
            "s3.port": self._port,
            "filer.port": self._filer_port,
            "s3.port.iceberg": 0,
            "dir": folder,
            "ip": host,
            "ip.bind": host,
            "s3.config": folder / "users.json",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "master.peers": "none",
            "volume.max": 100,
            "volume.minFreeSpace": 0,
        }
        self._ports = [options[name] for name in ports]
        self._command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]

    def use(self, monkeypatch):
        use_endpoint(monkeypatch, self.environment)

    def start(self):
        """Also after `kill`, with the same objects and port. Returns once an object can be written."""
        environment = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # each further volume is slow to come
        with (self._folder / "log").open("ab") as log:
            self.process = subprocess.Popen(self._command, cwd=self._folder, env=environment, stdout=log, stderr=log)
        try:
            wait_for(self._works)
        except BaseException:
            self.kill()
            raise
        return self

    def put(self, key, data):
        httpx.put(f"{self._filer}/buckets/bucket/{key}", content=data, trust_env=False, timeout=60).raise_for_status()

    def get(self, key):
        return httpx.get(f"{self._filer}/buckets/bucket/{key}", trust_env=False, timeout=60).raise_for_status().content

    def kill(self):
        self.process.kill()
        self.process.wait()
        for port in self._ports:
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink(missing_ok=True)

    def _works(self):
        assert self.process.poll() is None, (self._folder / "log").read_text()[-3000:]
        filer = self._filer
        try:
            httpx.get(self.endpoint, trust_env=False)
            httpx.post(f"{filer}/buckets/bucket/", trust_env=False)  # a bucket is a folder there
            probe = f"{filer}/buckets/bucket/.probe"
            is_written = httpx.put(probe, content=b"ready", trust_env=False).is_success
            return is_written and httpx.delete(probe, trust_env=False).is_success
        except httpx.TransportError:
            return False

    __enter__ = start

    def __exit__(self, *_):
        self.kill()
