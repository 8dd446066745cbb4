"""The worker's side of a confined run: fork, watch over the child, and take its result."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import pickle
import select
import signal
import socket
import sys
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import psutil

from dask_ccam import _events
from dask_ccam._compat.spilling import memory_limit
from dask_ccam._worker.confined import child, downloads, forking
from dask_ccam._worker.confined.child import Job, Mishap, Spoiled

POLL = 0.01
WATCH_SHARE = 0.05  # of the time, that measuring a child's memory may take
MEMORY_SHARE = 0.8  # of a worker's limit, at which Dask would pause it
DEADLOCK = 1.0  # seconds
FORKS = 3
PIPE_BYTES = 1 << 20

_DEATHS = {
    "SIGSYS": "it tried to write, send or start something from compiled code",
    "SIGSEGV": "it wrote to shared memory, or crashed",
}


class _Deadlock(Exception):
    """The child waits for a lock or a thread that the fork left behind."""


@functools.cache
def obstacle() -> str:
    """Why nothing can be confined here, if so."""
    if sys.platform != "linux":
        return "only Linux can confine a second copy"
    try:
        importlib.import_module("dask_ccam._worker.confined.kernel")
    except (ImportError, RuntimeError, OSError) as error:
        return f"a second copy cannot be confined without libseccomp ({error})"
    return ""


def run(job: Job) -> Any:
    """The job's result, if it had no effect. Otherwise it raises `Spoiled`, and has still had none."""
    if obstacle():
        raise Mishap(obstacle())
    with forking.only_waiting():
        for _ in range(FORKS):
            try:
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with ours, theirs:
                    return _run_once(job, ours, theirs)
            except _Deadlock:
                continue
            except OSError as error:
                raise Mishap(f"its worker cannot fork: {error}") from None
    raise Mishap("it waits for another thread of its worker")


def _run_once(job: Job, channel: socket.socket, its_end: socket.socket) -> Any:
    import fcntl

    parent = os.getpid()
    limit = memory_limit(job.worker) if job.worker else 0
    pid, pipe = forking.fork(job.worker.thread_id if job.worker else None, _events.checkpoint)
    if not pid:
        child.main(job, pipe, its_end.fileno(), parent)
    with contextlib.closing(_Child(pid, pipe, channel, limit)) as process:
        with contextlib.suppress(OSError):  # a larger pipe is only faster
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        header = pickle.loads(process.read(int.from_bytes(process.read(8))))
        if isinstance(header, Spoiled):
            raise header
        process.check_memory(sum(header))
        body, *buffers = map(process.read, header)
    try:
        return pickle.loads(body, buffers=buffers)
    except Exception as error:
        raise Spoiled(f"its result cannot be unpickled: {type(error).__name__}") from None


class _Child:
    """A confined process, which is killed when its task is cancelled or it takes too much memory."""

    def __init__(self, pid: int, pipe: int, channel: socket.socket, memory_limit: int) -> None:
        self._pid, self._pipe, self._channel, self._memory_limit = pid, pipe, channel, memory_limit
        self._poller = select.poll()
        self._poller.register(pipe, select.POLLIN)
        self._poller.register(channel, select.POLLIN)
        self._status: int | None = None
        self._next_measure = 0.0
        self._inherited = 0  # bytes of its memory that it shares with the worker
        self._last_free = monotonic()

    def close(self) -> None:
        os.close(self._pipe)
        self._end()
        _taken.pop(self, None)

    def _end(self) -> int:
        if self._status is None:
            self._status = 0
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._pid, signal.SIGKILL)
                self._status = os.waitpid(self._pid, 0)[1]
        return self._status

    def read(self, size: int) -> memoryview:
        whole = rest = memoryview(np.empty(size, np.uint8))  # type: ignore[arg-type]
        while rest:
            while self._pipe not in (ready := dict(self._poller.poll(POLL * 1000))):
                if ready:
                    downloads.serve(self._channel)
                self._watch()
            if not (count := os.readv(self._pipe, [rest])):
                status = self._end()
                name = signal.Signals(os.WTERMSIG(status)).name if os.WIFSIGNALED(status) else ""
                raise Spoiled(_DEATHS.get(name, "it ended its process"))
            rest = rest[count:]
        return whole

    def _watch(self) -> None:
        _events.checkpoint()
        self.check_memory()
        if monotonic() > self._last_free + DEADLOCK / 2 and not self._waits_for_ever():
            self._last_free = monotonic()
        if monotonic() > self._last_free + DEADLOCK:
            raise _Deadlock

    def check_memory(self, to_come: int = 0) -> None:
        """The nanny counts only the worker's own memory, so the children are counted here."""
        if not self._memory_limit:
            return
        with contextlib.suppress(psutil.Error):
            process, start = psutil.Process(self._pid), monotonic()
            if start > self._next_measure:  # slow, but it sees the pages that were copied on writing
                full = process.memory_full_info()
                self._inherited = full.rss - full.uss
                self._next_measure = start + (monotonic() - start) / WATCH_SHARE
            _taken[self] = process.memory_info().rss - self._inherited + to_come
            if (
                psutil.Process().memory_info().rss + sum([*_taken.values()])
                > MEMORY_SHARE * self._memory_limit
            ):
                raise Mishap("a confined copy needs more memory than its worker has to spare")

    def _waits_for_ever(self) -> bool:
        """Whether each of its threads waits on a futex, with no timeout."""
        from dask_ccam._worker.confined.kernel import FUTEX

        try:
            calls = [
                (task / "syscall").read_text().split() for task in Path(f"/proc/{self._pid}/task").iterdir()
            ]
        except OSError:
            return False
        return all(call[0] == str(FUTEX) and call[4] == "0x0" for call in calls)


_taken: dict[_Child, int] = {}  # bytes
