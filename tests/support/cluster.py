"""A Ray cluster of one-core nodes in network namespaces that have no route out."""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import httpx

from prefill_pool.configs.quiet import quiet_head_environment
from tests.support.processes import COMMAND, wait_for

HEAD, NODE, OTHER_NODE, STORE = (f"10.77.0.{number}" for number in range(1, 5))
RAY = str(Path(COMMAND).with_name("ray"))


class Cluster:
    def __init__(self, hosts=(HEAD, NODE)):
        """The hosts take turns at the first two cores. The last one has the switch that joins them."""
        self._names = {host: f"pp{os.getpid()}-{host[-1]}" for host in hosts}
        self.cores = dict(zip(hosts, cycle(sorted(os.sched_getaffinity(0))[:2]), strict=False))
        self.folder = Path(tempfile.mkdtemp(prefix="pp"))  # short, since Ray's sockets lie in it
        self.password, self.key = secrets.token_hex(8), secrets.token_hex(8)
        self.environment = os.environ | quiet_head_environment(self.folder)
        self.environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        self.environment |= {"PREFILL_POOL_API_KEY": self.key, "PREFILL_POOL_SERVER": f"http://{HEAD}:8000"}
        self.environment |= {"RAY_ADDRESS": f"{HEAD}:6390"}
        self.environment |= {"RAY_health_check_period_ms": "500"}  # Five refused checks show that a node is dead.
        self._processes = []
        self._inside = {host: ThreadPoolExecutor(1, initializer=self._enter, initargs=[host]) for host in hosts}

    def __enter__(self):
        *others, last = self._names.values()
        commands = [*(f"netns add {name}" for name in self._names.values()), f"-n {last} link add v type bridge"]
        for port, name in enumerate(others):
            commands += [f"-n {name} link add v type veth peer name p{port} netns {last}"]
            commands += [f"-n {last} link set p{port} master v up"]
        for host, name in self._names.items():
            commands += [f"-n {name} addr add {host}/24 dev v", f"-n {name} link set v up", f"-n {name} link set lo up"]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        return self

    def __exit__(self, *_):
        for host, name in self._names.items():
            self._inside[host].shutdown()
            self.kill(host)
            subprocess.run(["ip", "netns", "delete", name], check=True)
        for process in self._processes:
            process.wait()
        shutil.rmtree(self.folder)

    def spawn(self, host, *command):
        prefix = ["ip", "netns", "exec", self._names[host], "taskset", "-c", self.cores[host]]
        with self.log.open("a") as log:
            process = subprocess.Popen([*map(str, [*prefix, *command])], env=self.environment, stdout=log, stderr=log)
        self._processes.append(process)
        return process

    @property
    def log(self):
        return self.folder / "log"

    def inside(self, host, function, *arguments, **options):
        """Calls it on a thread that has the host's network."""
        return self._inside[host].submit(function, *arguments, **options).result()

    def traffic_bytes(self, host):
        """All that it has sent to other hosts or received from them."""
        [link] = json.loads(subprocess.check_output(["ip", "-n", self._names[host], "-s", "-j", "link", "show", "v"]))
        return link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]

    def pids(self, host):
        return list(map(int, subprocess.check_output(["ip", "netns", "pids", self._names[host]]).split()))

    def start_redis(self, host):
        self.spawn(host, "redis-server", "--bind", host, "--save", "", "--requirepass", self.password)
        self.environment["PREFILL_POOL_REDIS"] = f"redis://:{self.password}@{host}:6379"

    def start_head(self, cores=1):
        if "PREFILL_POOL_REDIS" not in self.environment:
            self.start_redis(HEAD)
        self._start_ray(HEAD, [], cores, "--head", "--port", 6390, "--temp-dir", self.folder / "ray")

    def start_node(self, hidden, host=NODE):
        hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden]
        self._start_ray(host, hide, 1, "--address", f"{HEAD}:6390")

    def serve(self, *flags):
        server = self.spawn(HEAD, COMMAND, "serve", "--host", HEAD, *flags)

        def is_up():
            assert server.poll() is None, self.log.read_text()
            with contextlib.suppress(httpx.TransportError):
                return self.get("/health")["ready"]

        wait_for(is_up)

    def get(self, path):
        return self._call("GET", path)

    def chat(self, body):
        return self._call("POST", "/v1/chat/completions", json=body)

    def kill(self, host):
        def none_left():
            for pid in (pids := self.pids(host)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not pids

        wait_for(none_left)

    def _call(self, method, path, **options):
        options |= {"headers": {"Authorization": f"Bearer {self.key}"}, "timeout": 60, "verify": False}
        return self.inside(HEAD, httpx.request, method, f"http://{HEAD}:8000{path}", **options).json()

    def _start_ray(self, host, wrapper, cores, *flags):
        sizes = ["--num-cpus", cores, "--object-store-memory", 10**9]
        assert self.spawn(host, *wrapper, RAY, "start", "--node-ip-address", host, *sizes, *flags).wait() == 0, (
            self.log.read_text()
        )

    def _enter(self, host):
        with Path("/run/netns", self._names[host]).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
