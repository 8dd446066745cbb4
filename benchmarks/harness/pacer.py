"""Make worker processes behave like separate machines that can fall behind.

Each worker gets a fixed share of one core, enforced from outside with SIGSTOP and SIGCONT the way a
container's CPU quota is. Eight workers so fit on two cores without taking time from each other, and a fault
hits the whole worker: its tasks, its transfers and its heartbeats. The code under test is told nothing.
Linux only.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from multiprocessing.synchronize import Event
from typing import Self

TICK = 0.003
FOLLOW_SECONDS = 0.02
BURST = 0.008  # CPU seconds that an idle worker may save up
UNPACED = 100.0
MAX_PROCESSES = 8  # that make up one worker
NOBODY = 0  # in place of a pid; never signalled, because to kill(2) it means a whole process group


def cpu_seconds(pid: int) -> float:
    return time.clock_gettime((~pid << 3) | 2)  # what clock_getcpuclockid(3) returns


def _signal(pids: set[int], number: signal.Signals) -> None:
    for pid in pids - {NOBODY}:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def _pace(workers: Sequence[Sequence[int]], shares: Sequence[float], owner: int, pacing: Event) -> None:
    """Hold every worker to its share until the owner exits or clears `pacing`, then let them all go."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    used: dict[int, float] = {}
    credit = [0.0] * len(workers)
    stopped: set[int] = set()
    then = time.monotonic()
    pacing.set()
    while os.getppid() == owner and pacing.is_set():
        time.sleep(TICK)
        now, to_stop = time.monotonic(), set()
        for worker, share in enumerate(shares[:]):
            pids, earned = set(workers[worker][:]) - {NOBODY}, share * (now - then)
            for pid in pids:
                with contextlib.suppress(OSError):
                    cpu = cpu_seconds(pid)
                    earned -= cpu - used.get(pid, cpu)
                    used[pid] = cpu
            credit[worker] = min(BURST, credit[worker] + earned)
            if share == 0 or credit[worker] < 0:
                to_stop |= pids
        _signal(to_stop - stopped, signal.SIGSTOP)
        _signal(stopped - to_stop, signal.SIGCONT)
        then, stopped = now, to_stop
    _signal(stopped, signal.SIGCONT)


class PacedWorkers:
    """Numbered workers and their faults. A subclass starts them, and says which processes they are."""

    def __init__(self, workers: int = 8) -> None:
        self.size = workers
        # A fifth of the machine is left to the scheduler, the client and the pacer.
        self.share = min(1.0, 0.8 * len(os.sched_getaffinity(0)) / workers)

    def _start(self, stack: contextlib.ExitStack) -> None:
        raise NotImplementedError

    def _processes(self) -> list[list[int]]:
        """The pids of each worker as it is now, its main process first."""
        raise NotImplementedError

    def _settled(self) -> bool:
        """Whether every worker is there and has finished its tasks."""
        raise NotImplementedError

    def busy(self) -> list[int]:
        """The workers that have tasks right now, or all of them if none has."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._start(stack)
            spawn = multiprocessing.get_context("spawn")
            self._pids = [spawn.RawArray("i", MAX_PROCESSES) for _ in range(self.size)]
            self._shares = spawn.RawArray("d", [UNPACED] * self.size)
            pacing = spawn.Event()
            pacer = spawn.Process(target=_pace, args=(self._pids, self._shares, os.getpid(), pacing))
            pacer.start()
            stack.callback(pacer.join)
            stack.callback(pacing.clear)
            if not pacing.wait(60):
                pacer.kill()
                raise TimeoutError("the pacer did not start")
            closing = threading.Event()
            follower = threading.Thread(target=self._follow, args=(closing,), daemon=True)
            follower.start()
            stack.callback(follower.join)
            stack.callback(closing.set)
            self.heal()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _follow(self, closing: threading.Event) -> None:
        """Pace the successor of a worker that was killed, whether by a fault or by its cluster."""
        while True:
            for worker, pids in enumerate(self._processes()):
                replaced = self._pids[worker][0] not in (NOBODY, *pids[:1])
                self._pids[worker][:] = (pids + [NOBODY] * MAX_PROCESSES)[:MAX_PROCESSES]
                if replaced and self._shares[worker] == 0:
                    self._shares[worker] = self.share
            if closing.wait(FOLLOW_SECONDS):
                return

    def thaw(self) -> None:
        """Let every worker run at full speed."""
        self._shares[:] = [UNPACED] * self.size

    def pace(self) -> None:
        """Hold every worker to the same share."""
        self._shares[:] = [self.share] * self.size

    def heal(self, patience: float = 120) -> None:
        """End every fault and wait until all workers are back and have finished their tasks."""
        self.thaw()
        deadline = time.monotonic() + patience
        while not (self._settled() and all(pids[0] for pids in self._pids)):
            if time.monotonic() > deadline:
                raise TimeoutError("the cluster did not settle")
            time.sleep(0.05)
        self.pace()

    @contextlib.contextmanager
    def unpaced(self) -> Iterator[None]:
        """Run set-up work at full speed."""
        self.thaw()
        yield
        self.heal()

    def cpu_seconds(self, worker: int) -> float:
        return sum(cpu_seconds(pid) for pid in self._pids[worker] if pid != NOBODY)

    def slow(self, worker: int, factor: float) -> None:
        """Make a worker `factor` times slower; 1 restores it."""
        self._shares[worker] = self.share / factor

    def freeze(self, worker: int) -> None:
        self._shares[worker] = 0.0

    def kill(self, worker: int) -> None:
        _signal(set(self._pids[worker]), signal.SIGKILL)
