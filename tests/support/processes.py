"""Real processes for tests, each ended by its id."""

import contextlib
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import redis

COMMAND = str(Path(sys.executable).with_name("prefill-pool"))


def wait_for(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def cli(*arguments, **options):
    return subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=280, **options)


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


class RedisServer:
    def __init__(self, *options, program="redis-server"):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        self._command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *map(str, options)]

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_for(self._listens)
        return self

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    __enter__ = start

    def __exit__(self, *_):
        self.stop()


class KvrocksServer(RedisServer):
    """Keeps its entries in `folder`. Its settings are those that the docs recommend, with little memory."""

    def __init__(self, folder, *options):
        super().__init__()
        settings = {"bind": "127.0.0.1", "port": self.port, "dir": folder, "workers": 2}
        rocksdb = {"enable_blob_files": "yes", "compression": "no", "wal_size_limit_mb": 1, "wal_ttl_seconds": 0}
        rocksdb |= {"block_cache_size": 16, "write_buffer_size": 16}
        settings |= {f"rocksdb.{name}": value for name, value in rocksdb.items()}
        flags = [part for name, value in settings.items() for part in (f"--{name}", value)]
        self._command = ["kvrocks", *map(str, [*flags, *options])]
