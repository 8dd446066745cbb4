"""Fork a process that has threads, without hanging it."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

QUIET = 0.01  # seconds
# Threads that do no linear algebra.
_HARMLESS = ("ccam-", "Profile", "IO loop", "TCP-Executor", "AsyncProcess", "Dask-Offload")

_waiting: set[threading.Thread] = set()
_one_at_a_time = threading.Lock()  # or a child would inherit the end of another's pipe

warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning, __name__)


@contextlib.contextmanager
def only_waiting() -> Iterator[None]:
    """This thread runs no user's code in the block."""
    _waiting.add(thread := threading.current_thread())
    try:
        yield
    finally:
        _waiting.discard(thread)


@functools.cache
def _blas_has_threads() -> bool:
    """By the environment that the process began with, since OpenBLAS reads it only once."""
    start = psutil.Process().environ()
    return (start.get("OPENBLAS_NUM_THREADS") or start.get("OMP_NUM_THREADS")) != "1"


def _sleeps(thread: threading.Thread) -> bool:
    return Path(f"/proc/self/task/{thread.native_id}/stat").read_text().rpartition(")")[2].split()[0] == "S"


def _cpu_times(threads: list[threading.Thread]) -> list[int]:
    # The clock that Linux gives each thread. Reading it does not release the GIL.
    return [time.clock_gettime_ns(~(thread.native_id or 0) << 3 | 6) for thread in threads]


def _others_are_at_rest(loop_thread: int | None) -> bool:
    """If so, none can enter BLAS before this thread next releases the GIL."""

    def others() -> list[threading.Thread]:
        threads = set(threading.enumerate()) - _waiting
        return [t for t in threads if t.ident != loop_thread and not t.name.startswith(_HARMLESS)]

    try:
        threads = others()
        before = _cpu_times(threads)
        time.sleep(QUIET)
        return all(map(_sleeps, threads)) and set(others()) <= set(threads) and _cpu_times(threads) == before
    except OSError:  # one has ended
        return False


def fork(loop_thread: int | None, meanwhile: Callable[[], None]) -> tuple[int, int]:
    """Returns 0 and the end of a pipe to write to in the child, and its id and the other end in the parent.

    OpenBLAS stops its threads before a fork, and waits for ever if a call is using them.
    """
    while True:
        with _one_at_a_time:
            reading, writing = os.pipe()
            try:
                safe = not _blas_has_threads() or _others_are_at_rest(loop_thread)
                pid = os.fork() if safe else None
            except OSError:
                os.close(reading)
                os.close(writing)
                raise
            if pid == 0:
                return 0, writing
            os.close(writing)
            if pid:
                return pid, reading
            os.close(reading)
        meanwhile()
