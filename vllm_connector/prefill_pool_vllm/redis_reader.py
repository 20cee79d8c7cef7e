"""Reads entries from the Redis server or cluster behind a URL."""

import socket
from collections.abc import Sequence
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import ClusterDownError, MasterDownError, RedisClusterException
from redis.retry import Retry

from .schema.entry import Entry, unpack
from .schema.keys import NAMESPACE, Key

FAULTS = (redis.RedisError, RedisClusterException)
_TIMEOUT_S = 2.0  # of silence


class RedisReader:
    """Connects on first use and after each failure, since Redis may be down and come back changed."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._client: redis.Redis | redis.RedisCluster | None = None

    def get(self, keys: Sequence[Key]) -> dict[Key, Entry]:
        """The entries that are there and sound. Raises one of `FAULTS` if Redis does not serve them."""
        client, self._client = self._client or self._connect(), None
        pipeline = client.pipeline(transaction=False)
        for key in keys:
            pipeline.get(NAMESPACE + key)
        replies = dict(zip(keys, pipeline.execute(raise_on_error=False), strict=True))
        for reply in replies.values():
            if isinstance(reply, Exception) and "WRONGTYPE" not in str(reply):  # which is only a damaged entry
                raise reply
        self._client = client
        return {key: entry for key, data in replies.items() if isinstance(data, bytes) and (entry := unpack(key, data))}

    def check(self) -> None:
        """Raises a `ValueError` for what waiting cannot mend. A server that is down or failing over is no error."""
        try:
            self.get(["tile:"])
        except (ValueError, TypeError):  # their text may quote the password
            raise ValueError(
                "the Redis URL is malformed: write redis://[:PASSWORD@]HOST:PORT, or rediss:// for TLS"
            ) from None
        except FAULTS as error:
            if _is_lasting(error):
                raise ValueError(
                    f"cannot read from Redis; check the URL, its password and its user's ACL: {error}"
                ) from None

    def _connect(self) -> redis.Redis | redis.RedisCluster:
        retry = Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,))  # for a connection that has gone stale
        options: dict[str, Any] = {"socket_timeout": _TIMEOUT_S, "socket_connect_timeout": _TIMEOUT_S, "retry": retry}
        server = redis.Redis.from_url(self._url, **options)
        try:
            server.ping()
        except AttributeError:  # how the client fails when its greeting is answered in the older protocol
            raise redis.InvalidResponse("the server has RESP3 turned off, so end the URL in ?protocol=2") from None
        try:
            server.cluster("INFO")
        except redis.ResponseError:
            return server
        server.cluster("SLOTS")  # if an ACL forbids this, the cluster's client would only say that no node answers
        cluster = redis.RedisCluster.from_url(self._url, **options)
        cluster.ping(target_nodes=cluster.PRIMARIES)  # one frozen node would stall lookups as surely as all
        return cluster


def _is_lasting(error: Exception) -> bool:
    if isinstance(error, ClusterDownError | MasterDownError) or str(error).startswith(("BUSY ", "MISCONF ")):
        return False
    return (
        isinstance(error, redis.AuthenticationError | redis.ResponseError | redis.InvalidResponse)
        or isinstance(error.__context__, socket.gaierror)
        or any(words in str(error).lower() for words in ("no permissions", "certificate"))
    )
