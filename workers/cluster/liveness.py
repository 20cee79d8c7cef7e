"""Notices the death of the two daemons that a driver cannot do without: its node's raylet, and the cluster's GCS.

Ray tells a driver of neither. Its calls just wait, so this knocks on each daemon's port.
"""

import contextlib
import socket
import threading
import time
from dataclasses import dataclass

import ray

from ...configs.polling import on_thread

_KNOCK_INTERVAL_S = 0.5
_FRESH_LOOK_S = 0.02  # A knock for every call of a quick job would use up the machine's ports.
_LONGEST_ROUND_S = 2  # The rest of a longer one was spent suspended, and does not count.


@dataclass(frozen=True)
class Daemon:
    name: str
    host: str
    port: int
    patience_s: float = 0  # for one that may come back

    def is_gone(self) -> bool:
        try:
            socket.create_connection((self.host, self.port), _KNOCK_INTERVAL_S).close()
        except OSError as error:
            # Silence may be mere load, so only a refusal is believed at once.
            return isinstance(error, ConnectionRefusedError) or self.patience_s > 0
        return False


def find_daemons(gcs_patience_s: float) -> list[Daemon]:
    """The daemons of the Ray that this process is connected to, except any that it cannot reach even now."""
    context = ray.get_runtime_context()
    host, _, port = context.gcs_address.rpartition(":")
    daemons = [Daemon("GCS", host.strip("[]"), int(port), gcs_patience_s)]
    for node in ray.nodes():
        if node["NodeID"] == context.get_node_id():
            daemons.append(Daemon("raylet", node["NodeManagerAddress"], node["NodeManagerPort"]))
    return [daemon for daemon in daemons if not daemon.is_gone()]


class Liveness:
    def __init__(self) -> None:
        self.loss: str | None = None
        self._daemons: list[Daemon] = []
        self._looked_at_s = 0.0

    def watching(self, daemons: list[Daemon]) -> contextlib.AbstractContextManager[None]:
        self._daemons = daemons
        return on_thread(self._watch, "ray-liveness")

    def look_now(self) -> None:
        """Knocks at once, for a caller whose call has just failed."""
        self._looked_at_s = time.monotonic()
        for daemon in self._daemons:
            if not daemon.patience_s and daemon.is_gone():
                self._lose(daemon)

    def look_unless_fresh(self) -> None:
        if not self.loss and time.monotonic() - self._looked_at_s > _FRESH_LOOK_S:
            self.look_now()

    def _watch(self, over: threading.Event) -> None:
        gone_s, knocked_at_s = dict.fromkeys(self._daemons, 0.0), time.monotonic()
        while not self.loss and not over.wait(_KNOCK_INTERVAL_S):
            round_s, knocked_at_s = min(time.monotonic() - knocked_at_s, _LONGEST_ROUND_S), time.monotonic()
            for daemon in self._daemons:
                gone_s[daemon] = gone_s[daemon] + round_s if daemon.is_gone() else 0
                if gone_s[daemon] > daemon.patience_s:
                    self._lose(daemon)

    def _lose(self, daemon: Daemon) -> None:
        fate = f"has not answered for {daemon.patience_s:.0f} s" if daemon.patience_s else "has died"
        self.loss = self.loss or f"Ray is lost: its {daemon.name} at {daemon.host}:{daemon.port} {fate}"
