"""Everything of the real machine that Dask and the library touch, and what takes its place."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import importlib
import itertools
import pkgutil
import random
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import distributed
import numpy as np
import psutil
from distributed import worker_state_machine
from distributed.comm import parse_address
from distributed.comm.registry import backends

import dask_ccam
from dask_ccam import _events
from dask_ccam import _tuning as tuning
from dask_ccam._protect import nanny
from dask_ccam._protocol.marks import find_marked
from dask_ccam._worker import agent, watchdog
from dask_ccam._worker.confined import parent
from virtual import effects, processes, threads
from virtual.loop import Loop, owner, running
from virtual.network import SCHEME, Network
from virtual.processes import Process

EPOCH = 1e6  # small, so that a step still shows in a float
TASK_SECONDS = 0.0005  # that every task takes
STRIPS = 8  # between which a product notices that it is cancelled

_INSIDE = ("distributed", "dask.base", "dask.delayed", "dask.tokenize", "dask_ccam", "tornado.ioloop")
_OUTSIDE = ("dask_ccam._kernels", "dask_ccam._cli", "dask_ccam._views", "dask_ccam._simulation")
_WITH_THREADS = ("distributed.utils", "distributed.client", "distributed.worker", "dask_ccam")

_ids = random.Random()


def _virtual(real: Callable[..., Any], virtual: Callable[..., Any]) -> Callable[..., Any]:
    """Other real threads, and a module that is first imported during a run, must keep the real one."""

    @functools.wraps(real)
    def either(*args: Any, **kwargs: Any) -> Any:
        loop = Loop.current
        return (virtual if loop and loop.real_thread == threading.get_ident() else real)(*args, **kwargs)

    return either


def _cpu_time() -> float:
    process = owner.get()
    return process.cpu.used() if isinstance(process, Process) else 0.0


def _new_uuid(*_: object, **__: object) -> uuid.UUID:
    return uuid.UUID(int=_ids.getrandbits(128), version=4)


_FUNCTIONS: dict[Any, Any] = {
    time.monotonic_ns: lambda: int(1e9 * running().now),
    time.time: lambda: EPOCH + running().now,
    time.monotonic: lambda: running().now,
    time.perf_counter: lambda: running().now,
    time.process_time: _cpu_time,
    time.thread_time: lambda: 0.0,  # it is read for budgets of real work, which takes no time here
    time.sleep: lambda seconds: running().sleep(seconds),
    uuid.uuid4: _new_uuid,
    uuid.uuid1: _new_uuid,
    asyncio.run_coroutine_threadsafe: threads.run_coroutine_threadsafe,
}
_REPLACEMENTS = {id(real): _virtual(real, virtual) for real, virtual in _FUNCTIONS.items()}


def _bindings_in(module: ModuleType, with_threads: bool) -> list[tuple[Any, str, Any]]:
    replacements = _REPLACEMENTS | ({id(threading): threads.THREADING} if with_threads else {})
    return [
        (module, name, replacements[id(old)]) for name, old in vars(module).items() if id(old) in replacements
    ]


@functools.cache
def _bindings() -> list[tuple[Any, str, Any]]:
    """Modules bind the clocks as they are imported."""
    for module in pkgutil.walk_packages(dask_ccam.__path__, "dask_ccam."):
        if not module.name.startswith((*_OUTSIDE, "dask_ccam._worker.confined.kernel")):
            importlib.import_module(module.name)
    inside = [name for name in sys.modules if name.startswith(_INSIDE) and not name.startswith(_OUTSIDE)]
    return [
        binding
        for name in ("time", "uuid", "asyncio", *inside)
        for binding in _bindings_in(sys.modules[name], name.startswith(_WITH_THREADS))
    ]


class Monitor:
    """In place of a server's system monitor. A worker has no memory but its data."""

    count = 0

    def __init__(self) -> None:
        self.get_process_memory: Callable[[], int] = lambda: 0

    def recent(self) -> dict[str, float]:
        return {"cpu": 0.0, "memory": self.get_process_memory(), "time": time.time(), "num_fds": 0}

    def update(self) -> None: ...

    def close(self) -> None: ...


def _workspace(scratch: str, _: str) -> Any:
    """Without Dask's lock files, and its search for stale folders."""

    def new_work_dir(prefix: str) -> Any:
        return SimpleNamespace(dir_path=tempfile.mkdtemp(dir=scratch), release=lambda: None)

    return SimpleNamespace(new_work_dir=new_work_dir)


class ProcessHandle:
    """What a nanny's agent uses of `psutil.Process`."""

    def __init__(self, process: Process, kill: Callable[[Process], None]) -> None:
        self._process, self.pid = process, process.pid
        self.suspend, self.resume = process.stop, process.resume
        self.kill = functools.partial(kill, process)

    def is_running(self) -> bool:
        return not self._process.dead

    def status(self) -> str:
        return psutil.STATUS_RUNNING

    def cpu_times(self) -> tuple[float, float]:
        return self._process.cpu.used(), 0.0

    def num_ctx_switches(self) -> tuple[int, int]:
        return int(50 * self._process.seconds_awake()), 0  # Dask's tick

    def children(self, recursive: bool) -> list[ProcessHandle]:
        return []

    def open_files(self) -> list[object]:
        return []


def _charging(run_task: Callable[..., Any], flops: float) -> Callable[..., Any]:
    """The arithmetic of a product is real and small. Its time comes from the operations that it counts."""

    def charged(task: Any, data: Any) -> Any:
        processes.compute(TASK_SECONDS)
        marked, watch = find_marked(getattr(task, "spec", task)), _events.watch.get()
        for _ in range(STRIPS if marked and marked.mark.flops / flops > TASK_SECONDS else 0):
            if marked and not (watch and watch.cancelled()):
                processes.compute(marked.mark.flops / flops / STRIPS)
        return task(data)

    return lambda task, *args: run_task(functools.partial(charged, task), *args)


def _burn(seconds: float) -> None:
    with processes.current().cpu.busy():
        running().sleep(seconds)


@contextlib.contextmanager
def installed(
    network: Network,
    pids: Mapping[int, Process],
    kill: Callable[[Process], None],
    seed: int,
    flops: float,
    modules: Sequence[ModuleType],
) -> Iterator[None]:
    """`modules` are further ones whose clocks and threads are to be virtual."""

    async def probe(address: str) -> str:
        try:
            return await asyncio.wait_for(network.knock(parse_address(address)[1]), tuning.KNOCK_TIMEOUT)
        except TimeoutError:
            return "silent"

    handles = SimpleNamespace(**vars(psutil) | {"Process": lambda pid: ProcessHandle(pids[pid], kill)})
    scratch = tempfile.TemporaryDirectory(prefix="virtual-cluster-")
    bindings = [
        *_bindings(),
        *(binding for module in modules for binding in _bindings_in(module, with_threads=True)),
        (distributed.core, "SystemMonitor", Monitor),
        (distributed.core, "WorkSpace", functools.partial(_workspace, scratch.name)),
        (distributed.worker, "_run_task_simple", _charging(distributed.worker._run_task_simple, flops)),
        (worker_state_machine.TaskState, "__hash__", lambda ts: hash(ts.key)),  # and not its address
        (distributed.Future, "_uid", "virtual"),
        (distributed.Future, "_counter", itertools.count()),
        (distributed.utils_comm, "_round_robin_counter", [0]),  # of `scatter`
        (nanny, "psutil", handles),
        (nanny, "probe", probe),
        (agent, "_burn", _burn),
        (watchdog.Watchdog, "_main", lambda self: None),  # no event loop is late here while its process runs
        (parent, "run", effects.run_confined),
        (parent, "obstacle", lambda: ""),
    ]
    before = [(target, name, getattr(target, name)) for target, name, _ in bindings]
    draws = random.getstate(), np.random.get_state()
    for generator in (_ids, random, np.random):
        generator.seed(seed)
    backends[SCHEME] = network
    for target, name, value in bindings:
        setattr(target, name, value)
    try:
        yield
    finally:
        for target, name, value in before:
            setattr(target, name, value)
        del backends[SCHEME]
        scratch.cleanup()
        random.setstate(draws[0])
        np.random.set_state(draws[1])
