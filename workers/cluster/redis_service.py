"""Which Redis a pool uses: the user's, a private server, or a stand-in inside one actor."""

import contextlib
import secrets
import shutil
import socket
import subprocess
import time
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import ray
import redis
from pydantic import SecretStr
from ray.actor import ActorHandle

from ...cache.redis_link import Link
from ...cache.redis_tier import Command, Transport, pipelined
from ...configs.errors import SetupError
from ...configs.settings import Settings
from ..redis_access import RedisAccess

RedisAddress: TypeAlias = "SecretStr | ActorHandle[Any]"  # a URL, or a `StandIn`

_START_TIMEOUT_S = 20.0
# Runs a server on the config in the first line of standard input, and ends it when that pipe closes: it cannot
# outlive its parent, and its password is in no file and on no command line.
_TETHER = """
read -r config
exec 3<&0
(read -r _ <&3; kill -9 $$) &
exec "$0" - <<END
$(printf %b "$config")
END
"""


class StandIn:
    """fakeredis, with the byte cap that it lacks."""

    def __init__(self, max_bytes: int) -> None:
        import fakeredis

        self._client, self._max_bytes = fakeredis.FakeRedis(), max_bytes
        self._sizes: OrderedDict[Any, int] = OrderedDict()  # least recently used first
        self._used_bytes = 0

    def send(self, commands: Sequence[Command]) -> list[Any]:
        replies = pipelined(self._client, commands)
        for name, key, *arguments in commands:
            if name in ("SET", "DEL"):
                self._used_bytes -= self._sizes.pop(key, 0)
            if name == "SET":
                self._sizes[key] = len(str(key)) + len(arguments[0])  # type: ignore[arg-type]
                self._used_bytes += self._sizes[key]
            elif key in self._sizes:
                self._sizes.move_to_end(key)
        while self._used_bytes > self._max_bytes:
            key, size = self._sizes.popitem(last=False)
            self._client.delete(key)
            self._used_bytes -= size
        return replies

    def memory(self) -> dict[str, int]:
        return {"used_memory": self._used_bytes, "maxmemory": self._max_bytes}


def connect(address: RedisAddress) -> Transport:
    if isinstance(address, SecretStr):
        return Link(address)

    def send(commands: Sequence[Command]) -> list[Any]:
        try:
            replies: list[Any] = ray.get(address.send.remote(commands))
        except ray.exceptions.RayActorError as error:
            raise redis.ConnectionError(str(error)) from None
        return replies

    return send


class RedisService(RedisAccess):
    """Whatever it starts ends with its process. The stand-in has no URL, and so no budget for KV: it is too slow."""

    def __init__(self, settings: Settings, node_address: str) -> None:
        self.notice: str | None = None
        self._server: subprocess.Popen[bytes] | None = None
        self.address: RedisAddress
        if settings.redis:
            self.address = settings.redis
        elif program := shutil.which("redis-server") or shutil.which("valkey-server"):
            self.address = self._start_server(program, node_address, settings.private_redis_bytes)
        else:
            stand_in: Any = ray.remote(StandIn).options(num_cpus=0, max_restarts=-1)
            self.address = stand_in.remote(settings.private_redis_bytes)
            self.notice = "No redis-server on PATH: workers share embeddings through a slower in-process stand-in."
        super().__init__(self.address if isinstance(self.address, SecretStr) else None)

    def memory(self) -> dict[str, Any] | None:
        if isinstance(self.address, SecretStr):
            return super().memory()
        try:
            return dict(ray.get(self.address.memory.remote()))
        except ray.exceptions.RayActorError:
            return None

    def revive(self) -> None:
        """Starts a private server that has died again, where the workers will look for it."""
        if self._server and self._server.poll() is not None:
            self._server.communicate()
            self._server = self._spawn()

    def close(self) -> None:
        server, self._server = self._server, None
        if server:
            server.communicate()

    def _start_server(self, program: str, host: str, max_bytes: int) -> SecretStr:
        with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            port = probe.getsockname()[1]
        password = secrets.token_hex(32)
        config = [f"bind {host}", f"port {port}", f"requirepass {password}", f"maxmemory {int(max_bytes)}"]
        config += ["maxmemory-policy allkeys-lru", 'save ""', f"dbfilename absent-{port}.rdb"]
        self._spawn = partial(_spawn_tethered, program, config)
        self._server = self._spawn()
        url = SecretStr(f"redis://:{password}@{f'[{host}]' if ':' in host else host}:{port}")
        deadline_s = time.monotonic() + _START_TIMEOUT_S
        while time.monotonic() < deadline_s:
            with contextlib.suppress(redis.RedisError):
                Link(url).memory()
                return url
            time.sleep(0.02)
        raise SetupError(f"{program} did not start on {host}:{port}: name a running one with --redis")


def _spawn_tethered(program: str, config: list[str]) -> subprocess.Popen[bytes]:
    server = subprocess.Popen(
        ["sh", "-c", _TETHER, program], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0
    )
    assert server.stdin
    server.stdin.write("\\n".join(config).encode() + b"\n")
    return server
