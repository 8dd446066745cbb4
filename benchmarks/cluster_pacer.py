"""Time-share a few cores among many worker processes, so that each behaves like a slow machine of its own.

The pacer keeps every process suspended, and wakes as many as there are cores for one short turn at a
time. A turn of `t` seconds costs a process `t / share` seconds of waiting, whether it had work or not.
So what one worker does, or suffers, gives no other worker more or less time.
"""

from __future__ import annotations

import contextlib
import heapq
import multiprocessing
import signal
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection

import psutil

TURN = 0.003

Shares = Sequence[float] | None  # of one core, for each process; None lets them all run freely


class Turns:
    def __init__(self, processes: Sequence[psutil.Process], cores: int) -> None:
        self._processes, self._cores = processes, cores
        self._awake = set(range(len(processes)))
        self._due = [0.0] * len(processes)

    def wake_only(self, chosen: set[int]) -> None:
        for index in self._awake - chosen:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._processes[index].suspend()
        for index in chosen - self._awake:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._processes[index].resume()
        self._awake = chosen

    def wake_all(self) -> None:
        self._awake = set()
        self.wake_only(set(range(len(self._processes))))

    def give_one(self, shares: Sequence[float]) -> None:
        start = time.monotonic()
        ready = (index for index, share in enumerate(shares) if share and self._due[index] <= start)
        self.wake_only(set(heapq.nsmallest(self._cores, ready, key=self._due.__getitem__)))
        time.sleep(TURN)
        length = time.monotonic() - start
        for index in self._awake:
            # Waiting for a free core is not held against a process.
            self._due[index] = max(self._due[index], start - 3 * TURN) + length / shares[index]

    def change(self, old: Shares, new: Shares) -> None:
        """A wait that was earned at one share is served at the next."""
        now = time.monotonic()
        if new is None:
            self.wake_all()
        for index, (before, after) in enumerate(zip(old or (), new or ())):
            if after and self._due[index] > now:
                self._due[index] = now + (self._due[index] - now) * before / after


def _serve(pids: Sequence[int], cores: int, orders: Connection) -> None:
    # It outlives an interrupted benchmark for just long enough to resume the workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    turns = Turns([psutil.Process(pid) for pid in pids], cores)
    shares: Shares = None
    try:
        orders.send("ready")
        while True:
            if shares is None or orders.poll():
                before, shares = shares, orders.recv()
                turns.change(before, shares)
            else:
                turns.give_one(shares)
    except (EOFError, ConnectionError):
        pass
    finally:
        turns.wake_all()


@contextlib.contextmanager
def pacer(pids: Sequence[int], cores: int) -> Iterator[Connection]:
    """Gives a pipe that takes `Shares`. The processes are resumed when it closes, for whatever reason."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=_serve, args=(pids, cores, theirs))
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield ours
    finally:
        ours.close()
        process.join()
