"""A paced cluster whose last worker is reached through a loopback relay, which can be throttled."""

from __future__ import annotations

import contextlib
import ctypes
import math
import multiprocessing
import socket
import threading
import time

from benchmarks.harness.paced import HOST, PacedCluster

PIECE_SECONDS = 0.01
LARGEST_PIECE = 2**20


class Relay:
    """Passes connections on to a port. They share one limit on bytes a second."""

    def __init__(self, port: int, rate: ctypes.c_double) -> None:
        self._rate = rate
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
            while size := source.recv_into(buffer, int(min(LARGEST_PIECE, self._rate.value * PIECE_SECONDS))):
                self._wait_for(size)
                sink.sendall(buffer[:size])
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _wait_for(self, size: int) -> None:
        with self._lock:
            now = time.monotonic()
            self._free_at = until = max(self._free_at, now - PIECE_SECONDS) + size / self._rate.value
        if until > now:
            time.sleep(until - now)


def _serve(listener: socket.socket, port: int, rate: ctypes.c_double) -> None:
    threading.Thread(target=Relay(port, rate).serve, args=(listener,), daemon=True).start()
    multiprocessing.parent_process().join()


class LinkedCluster(PacedCluster):
    """Adds one fault: a slow link to the worker `linked`."""

    def __init__(self, workers: int = 8) -> None:
        super().__init__(workers, n_workers=workers - 1)
        self.linked = workers - 1
        self._rate = multiprocessing.RawValue("d", math.inf)

    def _start(self, stack: contextlib.ExitStack) -> None:
        listener = stack.enter_context(socket.create_server((HOST, 0)))
        with socket.create_server((HOST, 0)) as probe:
            port = probe.getsockname()[1]
        relay = multiprocessing.get_context("spawn").Process(target=_serve, args=(listener, port, self._rate))
        relay.start()
        stack.callback(relay.join)
        stack.callback(relay.kill)
        super()._start(stack)
        spec = self.local.new_spec
        relayed = {"worker_port": port, "contact_address": f"tcp://{HOST}:{listener.getsockname()[1]}"}
        self.local.worker_spec[self.linked] = spec | {"options": spec["options"] | relayed}
        self.local.scale(self.size)
        self.client.wait_for_workers(self.size, timeout=120)

    def throttle(self, bytes_per_second: float) -> None:
        self._rate.value = bytes_per_second

    def thaw(self) -> None:
        super().thaw()
        self.throttle(math.inf)
