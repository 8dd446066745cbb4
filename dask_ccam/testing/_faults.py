"""Faults that strike a whole worker process on this machine."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Iterator
from numbers import Real

import psutil
from distributed import Client, Scheduler, Worker

from dask_ccam._api.clients import require_client

SLICE = 0.005  # seconds that a slowed worker runs at a time

_processes: weakref.WeakKeyDictionary[Client, dict[str, psutil.Process]] = weakref.WeakKeyDictionary()


def _address_of(worker: object, dask_scheduler: Scheduler) -> str | None:
    return next(
        (ws.address for ws in dask_scheduler.workers.values() if worker in (ws.address, ws.name)), None
    )


def _identify(dask_worker: Worker) -> tuple[int, float]:
    return os.getpid(), psutil.Process().create_time()


def _process(client: Client, worker: object) -> psutil.Process:
    client = require_client(client, "dask_ccam.testing")
    if client.asynchronous:
        raise TypeError("worker faults need a synchronous client")
    address = client.run_on_scheduler(_address_of, worker)
    if address is None:
        raise ValueError(f"the cluster has no worker {worker!r}")
    known = _processes.setdefault(client, {})
    if address not in known:  # remembered, because a worker that is frozen already cannot be asked
        pid, created = client.run(_identify, workers=[address])[address]
        # The start time tells the worker from a stranger that has its pid on this machine.
        if not psutil.pid_exists(pid) or abs(psutil.Process(pid).create_time() - created) > 0.05:
            raise ValueError(f"worker {address} does not run on this machine")
        if pid == os.getpid():
            raise ValueError(f"worker {address} shares this process; start the cluster with processes=True")
        known[address] = psutil.Process(pid)
    return known[address]


@contextlib.contextmanager
def freeze(client: Client, worker: object) -> Iterator[None]:
    """Stop a worker, given by address or name, until the block ends."""
    process = _process(client, worker)
    try:
        process.suspend()
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def _throttle(process: psutil.Process, factor: float, done: threading.Event) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        ran = SLICE
        while not done.is_set():
            try:
                process.suspend()
                done.wait(ran * (factor - 1))
            finally:
                process.resume()
            resumed = time.monotonic()
            done.wait(SLICE)
            ran = min(time.monotonic() - resumed, 4 * SLICE)


@contextlib.contextmanager
def slow(client: Client, worker: object, factor: float = 10.0) -> Iterator[None]:
    """Let a worker run only one part in `factor` of the time, until the block ends."""
    if not (isinstance(factor, Real) and 1 <= float(factor) < math.inf):
        raise ValueError(f"factor must be at least 1 and finite, not {factor!r}")
    done = threading.Event()
    thread = threading.Thread(target=_throttle, args=(_process(client, worker), factor, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def kill(client: Client, worker: object) -> None:
    """Kill a worker without warning. Its nanny, if it has one, starts another."""
    _process(client, worker).kill()
