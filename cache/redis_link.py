"""A connection to the Redis server or cluster behind a URL."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import redis
from pydantic import SecretStr
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from ..configs.errors import SetupError
from .redis_tier import NAMESPACE, Command, pipelined

_MEMORY_FIELDS = ("used_memory", "maxmemory", "evicted_keys")
_TIMEOUT_S = 2.0

Client = redis.Redis | redis.RedisCluster


class Link:
    """Connects on first use and after each failure, since Redis may be down now and may come back changed."""

    def __init__(self, url: SecretStr) -> None:
        self._url = url
        self._client: Client | None = None

    def send(self, commands: Sequence[Command]) -> list[Any]:
        with self._connected() as client:
            return pipelined(client, commands)

    def memory(self) -> dict[str, int]:
        with self._connected() as client:
            if isinstance(client, redis.RedisCluster):
                servers = [client.get_redis_connection(node) for node in client.get_primaries()]
            else:
                servers = [client]
            reports = [server.info() for server in servers]
        return {name: sum(report.get(name, 0) for report in reports) for name in _MEMORY_FIELDS}

    def our_keys(self) -> set[bytes]:
        """With their namespace."""
        with self._connected() as client:
            return set(client.scan_iter(f"{NAMESPACE}*", 1000))

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Client]:
        try:
            client = self._client = self._client or self._connect()
            yield client
        except (redis.RedisError, RedisClusterException) as error:
            self._client = None
            if isinstance(error, redis.RedisError):
                raise
            raise redis.ConnectionError(str(error)) from None

    def _connect(self) -> Client:
        # One retry, for a connection that has gone stale; more would stall every lookup on a dead server.
        retry = Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,))
        options: dict[str, Any] = {"socket_timeout": _TIMEOUT_S, "socket_connect_timeout": _TIMEOUT_S, "retry": retry}
        server = redis.Redis.from_url(self._url.get_secret_value(), **options)
        server.ping()
        try:
            server.cluster("INFO")
        except redis.ResponseError:
            return server
        cluster = redis.RedisCluster.from_url(self._url.get_secret_value(), **options)
        cluster.ping(target_nodes=cluster.PRIMARIES)  # one frozen node would stall lookups as surely as all
        return cluster


def check_url(url: SecretStr) -> None:
    """Refuses what waiting cannot mend. A server that is merely down is no error."""
    try:
        Link(url).send([("EXISTS", NAMESPACE)])
    except (ValueError, TypeError):  # their text may quote the password
        raise SetupError(
            "the Redis URL is malformed: write redis://[:PASSWORD@]HOST:PORT, or rediss:// for TLS"
        ) from None
    except (redis.AuthenticationError, redis.ResponseError, redis.InvalidResponse) as error:
        raise SetupError(f"Redis refused the connection; check the URL and its password: {error}") from None
    except redis.RedisError as error:
        if isinstance(error.__context__, socket.gaierror) or "certificate" in str(error).lower():
            raise SetupError(f"cannot use the Redis URL: {error}") from None


def is_loopback(host: str | None) -> bool:
    try:
        return host in (None, "localhost") or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def is_local_only(url: SecretStr) -> bool:
    return is_loopback(urlsplit(url.get_secret_value()).hostname)
