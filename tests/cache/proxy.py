"""A loopback proxy that can be slow, and can lead new connections elsewhere."""

import contextlib
import socket
import threading
import time


class Proxy:
    def __init__(self, port, bytes_a_second=float("inf")):
        self.target_port, self._bytes_a_second, self.connections = port, bytes_a_second, 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)  # A real link holds little, too.
        self._sockets = [self._listener]
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        for end in self._sockets:
            with contextlib.suppress(OSError), end:
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self.target_port))
                self._sockets += ends
                self.connections += 1
                for direction in (ends, ends[::-1]):
                    threading.Thread(target=self._carry, args=direction, daemon=True).start()

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                time.sleep(len(data) / self._bytes_a_second)
                sink.sendall(data)
