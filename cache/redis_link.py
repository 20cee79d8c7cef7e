"""A connection to the Redis server or cluster behind a URL.

It times out on silence alone. A socket's timeout covers the whole of one `sendall`, so a large value on a slow link
would look like a dead server, and is sent in pieces.
"""

import contextlib
import ipaddress
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import redis
from pydantic import SecretStr
from redis.backoff import NoBackoff
from redis.connection import AbstractConnection
from redis.exceptions import ClusterDownError, MasterDownError, MovedError, NoPermissionError, RedisClusterException
from redis.retry import Retry

from ..configs.errors import SetupError
from .redis_tier import Command, pipelined
from .schema.keys import NAMESPACE

_MEMORY_FIELDS = ("used_memory", "maxmemory", "evicted_keys")
_KVROCKS_FIELDS = {"used_memory": "used_db_size", "maxmemory": "max_db_size"}  # its entries lie on disk
_KEYS_A_SCAN, _KEYS_A_KVROCKS_SCAN = 1000, 100  # Kvrocks reads each key's value, and must answer within the timeout.
_TIMEOUT_S = 2.0  # of silence
_RECONNECT_INTERVAL_S = 1.0  # while the URL leads to a replica
_FROM_A_REPLICA = (redis.ReadOnlyError, MasterDownError)

_TRIALS: Sequence[Command] = (  # each command that embeddings and claims need, in a form that changes nothing
    *(("GET", f"{NAMESPACE}{kind}:") for kind in ("item", "tile")),
    *(("SET", f"{NAMESPACE}{kind}:", "", "XX") for kind in ("item", "tile", "label", "claim")),
    ("PEXPIRE", f"{NAMESPACE}claim:", 1),
    ("DEL", f"{NAMESPACE}claim:"),
    ("EXISTS", NAMESPACE),
)

Client = redis.Redis | redis.RedisCluster
_PIECE_BYTES = 256 << 10  # a link that cannot move this within the timeout counts as silent


class Link:
    """A `Transport`. Connects on first use and after each failure, since Redis may be down and come back changed."""

    def __init__(self, url: SecretStr) -> None:
        self._url = url
        self._client: Client | None = None
        self._next_reconnect_s = 0.0
        self.is_kvrocks = False  # as of the last connection

    def send(self, commands: Sequence[Command]) -> list[Any]:
        """A failover leaves connections open to what is now a replica. New ones follow the URL to the primary."""
        with self._connected() as client:
            replies = pipelined(client, commands)
        is_replica = any(isinstance(reply, _FROM_A_REPLICA) for reply in replies)
        if not is_replica or time.monotonic() < self._next_reconnect_s:
            return replies
        self._client, self._next_reconnect_s = None, time.monotonic() + _RECONNECT_INTERVAL_S
        if isinstance(client, redis.Redis):
            client.connection_pool.disconnect(inuse_connections=False)
        with self._connected() as client:
            return pipelined(client, commands)

    __call__ = send

    def memory(self) -> dict[str, int]:
        """The memory figures of all primaries together, under Redis's names."""
        with self._connected() as client:
            if isinstance(client, redis.RedisCluster):
                servers = [client.get_redis_connection(node) for node in client.get_primaries()]
            else:
                servers = [client]
            reports = [it.info() if self.is_kvrocks else it.info("memory", "stats") for it in servers]
        fields = _KVROCKS_FIELDS if self.is_kvrocks else {}
        return {name: sum(report.get(fields.get(name, name), 0) for report in reports) for name in _MEMORY_FIELDS}

    def our_keys(self) -> Iterator[bytes]:
        """Yields each full key once. Redis may repeat keys. Kvrocks does not, and may hold too many to remember."""
        with self._connected() as client:
            if self.is_kvrocks:
                yield from client.scan_iter(f"{NAMESPACE}*", _KEYS_A_KVROCKS_SCAN)
            else:
                yield from set(client.scan_iter(f"{NAMESPACE}*", _KEYS_A_SCAN))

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
        server = redis.Redis.from_pool(PatientPool.from_url(self._url.get_secret_value(), **options))
        try:
            server.ping()
        except AttributeError:  # how the client fails when its greeting is answered in the older protocol
            raise redis.InvalidResponse("the server has RESP3 turned off, so end the URL in ?protocol=2") from None
        with contextlib.suppress(redis.ResponseError):  # an ACL may forbid it, and Kvrocks has none
            self.is_kvrocks = "kvrocks_version" in server.info("server")
        try:
            server.cluster("INFO")
        except redis.ResponseError:
            return server
        server.cluster("SLOTS")  # if an ACL forbids this, the cluster's client would only say that no node answers
        cluster = redis.RedisCluster.from_url(
            self._url.get_secret_value(), connection_pool_class=PatientPool, **options
        )
        cluster.ping(target_nodes=cluster.PRIMARIES)  # one frozen node would stall lookups as surely as all
        return cluster


def check_url(url: SecretStr, trials: Sequence[Command] = _TRIALS, otherwise: str = "") -> None:
    """Refuses what waiting cannot mend. A server that is merely down, full or failing over is no error.

    `otherwise` ends the advice to a user who may not run the trials.
    """
    try:
        replies = Link(url).send(trials)
    except (ValueError, TypeError):  # their text may quote the password
        raise SetupError(
            "the Redis URL is malformed: write redis://[:PASSWORD@]HOST:PORT, or rediss:// for TLS"
        ) from None
    except redis.RedisError as error:
        fault = _fault_in_connecting(error)
    else:
        fault = _fault_in_replies(trials, replies, otherwise)
    if fault:
        raise SetupError(fault)


def _fault_in_connecting(error: redis.RedisError) -> str | None:
    if isinstance(error, ClusterDownError) or str(error).startswith(("BUSY ", "MISCONF ")):
        return None
    if "no permissions" in str(error):  # a cluster's client passes on only the text
        return f"the ACL of the Redis URL's user forbids a command that connecting needs; allow it: {error}"
    if isinstance(error, redis.AuthenticationError | redis.ResponseError | redis.InvalidResponse):
        return f"Redis refused the connection; check the URL and its password: {error}"
    if isinstance(error.__context__, socket.gaierror) or "certificate" in str(error).lower():
        return f"cannot use the Redis URL: {error}"
    return None


def _fault_in_replies(trials: Sequence[Command], replies: list[Any], otherwise: str) -> str | None:
    tried = [(str(trial[0]), reply) for trial, reply in zip(trials, replies, strict=True)]
    unknown = [name for name, reply in tried if isinstance(reply, Exception) and "unknown command" in str(reply)]
    forbidden = [name for name, reply in tried if isinstance(reply, NoPermissionError)]
    if len(unknown) == len(trials):
        return "the Redis URL leads to a server that stores nothing, such as a Sentinel: name the primary's address"
    if unknown:
        return f"this Redis lacks {_listed(unknown)}: use one that has not renamed or disabled that{otherwise}"
    if forbidden:
        needed = f"{_listed(forbidden)} on keys under {NAMESPACE}"
        return f"the ACL of the Redis URL's user forbids {needed}; allow that, with ~{NAMESPACE}*{otherwise}"
    if any(isinstance(reply, MovedError) for reply in replies):
        return "the Redis URL leads to a cluster, but its user may not run CLUSTER INFO: allow that in its ACL"
    return None


def _listed(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def is_loopback(host: str | None) -> bool:
    try:
        return host in (None, "localhost") or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def is_local_only(url: SecretStr) -> bool:
    return is_loopback(urlsplit(url.get_secret_value()).hostname)


class _InPieces(AbstractConnection):
    def send_packed_command(self, command: Iterable[bytes], check_health: bool = True) -> None:
        views = [memoryview(part) for part in command]
        pieces = [view[start : start + _PIECE_BYTES] for view in views for start in range(0, len(view), _PIECE_BYTES)]
        super().send_packed_command(pieces, check_health)  # type: ignore[no-untyped-call]


class _Tcp(_InPieces, redis.Connection):
    def _connect(self) -> socket.socket:
        connected: socket.socket = super()._connect()  # type: ignore[no-untyped-call]
        # Or else the kernel takes megabytes at once, and the time that they need to leave counts against the reply.
        with contextlib.suppress(AttributeError, OSError):  # not every system has the option
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _PIECE_BYTES)
        return connected


class _Tls(_Tcp, redis.SSLConnection):
    pass


class _Unix(_InPieces, redis.UnixDomainSocketConnection):
    pass


_OURS: dict[type, Any] = {redis.Connection: _Tcp, redis.SSLConnection: _Tls, redis.UnixDomainSocketConnection: _Unix}


class PatientPool(redis.ConnectionPool):
    """Swaps the class here, since a cluster's client lets the URL's scheme overrule one that it is given."""

    def __init__(self, connection_class: type = redis.Connection, **options: Any) -> None:
        super().__init__(_OURS[connection_class], **options)
