"""A loopback TCP relay whose connections share one limit on bytes a second. Run as a process of its own.

    cluster_link.py PORT

It prints the port that leads to PORT, reads a new limit from each line of its input, and ends with it.
"""

from __future__ import annotations

import contextlib
import math
import socket
import sys
import threading
import time

HOST = "127.0.0.1"
PIECE_SECONDS = 0.01
LARGEST_PIECE = 2**20


class Link:
    def __init__(self, port: int) -> None:
        self.rate = math.inf
        self._port = port
        self._free_at = 0.0
        self._lock = threading.Lock()

    def serve(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._connect, args=(listener.accept()[0],), daemon=True).start()

    def _connect(self, near: socket.socket) -> None:
        with contextlib.suppress(OSError), near, socket.create_connection((HOST, self._port)) as far:
            back = threading.Thread(target=self._relay, args=(far, near), daemon=True)
            back.start()
            self._relay(near, far)
            back.join()

    def _relay(self, source: socket.socket, sink: socket.socket) -> None:
        buffer = memoryview(bytearray(LARGEST_PIECE))
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while size := source.recv_into(buffer, int(min(LARGEST_PIECE, self.rate * PIECE_SECONDS))):
                self._wait_for(size)
                sink.sendall(buffer[:size])
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _wait_for(self, size: int) -> None:
        with self._lock:
            now = time.monotonic()
            self._free_at = until = max(self._free_at, now - PIECE_SECONDS) + size / self.rate
        if until > now:
            time.sleep(until - now)


if __name__ == "__main__":
    link, listener = Link(int(sys.argv[1])), socket.create_server((HOST, 0))
    threading.Thread(target=link.serve, args=(listener,), daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    for line in sys.stdin:
        link.rate = float(line)
