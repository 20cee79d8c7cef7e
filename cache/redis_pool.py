"""Connections that time out on silence alone.

A socket's timeout covers the whole of one `sendall`, so a large value on a slow link would look like a dead server.
"""

import contextlib
import socket
from collections.abc import Iterable
from typing import Any

import redis
from redis.connection import AbstractConnection

_PIECE_BYTES = 256 << 10  # a link that cannot move this within the timeout counts as silent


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
