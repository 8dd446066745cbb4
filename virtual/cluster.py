"""A virtual cluster, and the faults that it can have."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import itertools
import logging
import math
import random
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextvars import Context
from types import ModuleType
from typing import Any, TypeVar

import dask
from distributed import Client, SchedulerPlugin
from distributed.core import Status

from virtual import checks, effects, standins
from virtual.loop import START, Loop
from virtual.network import Link, Network
from virtual.processes import Process
from virtual.servers import VirtualNanny, VirtualScheduler, VirtualWorker

T = TypeVar("T")

HEAD = "10.0.0.1"  # the host of the scheduler and the clients
CONFIG = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.diagnostics.computations.nframes": 0,
    "distributed.comm.offload": False,
}


class _Tracer(SchedulerPlugin):
    """Notes every transition on the scheduler."""

    def __init__(self, cluster: VirtualCluster) -> None:
        self._cluster = cluster

    def transition(self, key: Any, start: str, finish: str, *args: Any, stimulus_id: str, **_: Any) -> None:
        ts = self._cluster.scheduler.tasks.get(key)
        where = f" on {ts.processing_on.name}" if ts and ts.processing_on else ""
        self._cluster.note(f"{key}: {start} -> {finish}{where} ({stimulus_id.rpartition('-')[0]})")


class VirtualCluster:
    """Inside its `with` block, time passes only while the caller waits, and `client` is a blocking client.

    Each worker has a host of its own. `flops` is a core's speed at products, `limit` the seconds after which
    the run counts as hung, and `modules` are further ones whose clocks and threads are to be virtual.
    """

    def __init__(
        self,
        workers: int = 4,
        nthreads: int = 1,
        *,
        seed: int = 0,
        nannies: bool = False,
        validate: bool = True,
        flops: float = 1e10,
        limit: float = 600.0,
        config: Mapping[str, Any] | None = None,
        modules: Sequence[ModuleType] = (),
        **worker_options: Any,
    ) -> None:
        self._size, self._seed, self._with_nannies, self._validate = workers, seed, nannies, validate
        self._flops, self._limit, self._modules = flops, limit, modules
        self._worker_options = {"nthreads": nthreads} | worker_options
        validation = {f"distributed.{part}.validate": validate for part in ("scheduler", "worker")}
        self._config = CONFIG | validation | dict(config or {})
        self.trace: list[str] = []
        self.effects: list[effects.Effect] = []
        self._pids: dict[int, Process] = {}
        self._workers: list[VirtualWorker] = []
        self._nannies: dict[str, VirtualNanny] = {}  # by their addresses
        self._names = itertools.count()
        self._logged = checks.LoggedErrors()

    def __enter__(self) -> VirtualCluster:
        with contextlib.ExitStack() as stack:
            stack.enter_context(dask.config.set(self._config))
            self.loop = stack.enter_context(_own_loop())
            self.network = Network(self.loop, random.Random(self._seed))
            stack.enter_context(
                standins.installed(
                    self.network, self._pids, self.kill, self._seed, self._flops, self._modules
                )
            )
            stack.enter_context(self._process("client", HEAD).inside())
            stack.callback(self._close)
            logging.getLogger("distributed").addHandler(self._logged)
            effects.happened = self.effects
            self.loop.deadline = self.loop.now + self._limit
            self.run(self._start())
            self.client = Client(self.scheduler.address, loop=self.scheduler.loop)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.close()

    async def _start(self) -> None:
        process = self._process("scheduler", HEAD)
        with process.inside():
            self.scheduler = VirtualScheduler()
        self.scheduler.add_plugin(_Tracer(self), name="tracer")
        process.check = checks.SchedulerCheck(self.scheduler) if self._validate else None
        await self.scheduler
        for _ in range(self._size):
            await (self.new_nanny() if self._with_nannies else self.new_worker())

    def _process(self, name: str, host: str) -> Process:
        process = self._pids[len(self._pids)] = Process(self.loop, name, host, len(self._pids))
        return process

    def _host(self) -> tuple[int, str]:
        number = next(self._names)
        return number, f"10.1.{number // 250}.{number % 250 + 1}"

    def new_worker(self, **options: Any) -> VirtualWorker:
        """One that starts when it is awaited."""
        name, host = self._host()
        options = {"name": name} | self._worker_options | options
        process = self._process(str(options["name"]), options.pop("host", host))
        with process.inside():
            worker = VirtualWorker(self.scheduler.address, self.kill, **options)
        process.check = checks.WorkerCheck(worker) if self._validate else None
        self._workers.append(worker)
        return worker

    def new_nanny(self) -> VirtualNanny:
        """One that starts, with its worker, when it is awaited."""
        name, host = self._host()

        async def spawn(address: str) -> VirtualWorker:
            worker = await self.new_worker(name=name, host=host, nanny=address)
            self._nannies[address] = nanny
            if ws := self.scheduler.workers.get(worker.address):
                ws.pid = worker.process.pid
            return worker

        with self._process(f"nanny of {name}", host).inside():
            nanny = VirtualNanny(self.scheduler.address, spawn, self.kill)
        return nanny

    # Running

    @property
    def now(self) -> float:
        return self.loop.now - START

    @property
    def workers(self) -> list[VirtualWorker]:
        """Those that have started, and have not ended."""
        up = Status.running, Status.paused
        return [worker for worker in self._workers if worker.status in up and not worker.process.dead]

    def note(self, event: str) -> None:
        self.trace.append(f"{self.now:.7f} {event}")

    def note_state(self) -> None:
        """What each task is waiting for, and what the plugin says of it."""
        for ts in self.scheduler.tasks.values():
            places = [ws.name for ws in (ts.processing_on, *(ts.who_has or ())) if ws]
            self.note(f"STATE {ts.key}: {ts.state} {places} {[dep.key for dep in ts.waiting_on or ()]}")
        if plugin := self.scheduler.plugins.get("ccam"):
            snapshot = plugin.snapshot()  # type: ignore[attr-defined]
            for row in (*snapshot["events"], *snapshot["waiting"]):
                self.note(f"STATE {row}")

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return self.loop.wait_for(work)

    def sleep(self, seconds: float) -> None:
        self.loop.sleep(seconds)

    def after(self, seconds: float, action: Callable[..., object], *args: Any) -> Any:
        """Returns a timer, which can be cancelled."""
        return self.loop.call_later(seconds, action, *args, context=Context())

    def assert_clean(self, patience: float = 60.0) -> None:
        """Once every future has been dropped and every fault has ended."""
        deadline, pause = self.now + patience, 0.05
        while (left := checks.leftovers(self.scheduler, list(self.workers))) and self.now < deadline:
            del left
            gc.collect()
            self.sleep(pause := min(2 * pause, 2.0))
        checks.raise_errors(self.scheduler)
        assert not left, f"left behind: {left[:10]}"

    def surprises(self) -> list[BaseException]:
        """The exceptions that were only logged, or that nobody looked at."""
        return [*self._logged.errors, *filter(checks.is_unexplained, self.loop.unhandled)]

    # Faults. A process's `cpu` and `device` can also be slowed, hung and broken, and it can be stopped.

    def kill(self, process: Process, exit_code: int = -signal.SIGKILL) -> None:
        if process.dead:
            return
        self.note(f"{process.name} ends")
        process.stop()
        process.dead = True
        self.network.close_all_of(process)
        for nanny in self._nannies.values():
            if nanny.worker and nanny.worker.process is process:
                self.loop.create_task(nanny._on_worker_exit(exit_code), context=nanny.process.context())

    def give_notice(self, worker: VirtualWorker, seconds: float = 25.0) -> None:
        """What SIGTERM does. Without a steward, that is to end it at once."""

        async def leave() -> None:
            if steward := worker.plugins.get("ccam-steward"):
                await steward.take_notice(seconds)  # type: ignore[attr-defined]
            self.after(0, self.kill, worker.process, -signal.SIGTERM)

        self.loop.create_task(leave(), context=worker.process.context())

    def pause(self, worker: VirtualWorker, paused: bool = True) -> None:
        """As for want of memory."""

        def set_status() -> None:
            if worker.status in (Status.running, Status.paused):
                worker.status = Status.paused if paused else Status.running

        self.loop.call_soon(set_status, context=worker.process.context())

    def links_of(self, host: str) -> list[Link]:
        others = dict.fromkeys(process.host for process in self._pids.values() if process.host != host)
        return [self.network.link(host, other) for other in others]

    def _close(self) -> None:
        """Even the processes that have ended close their servers, which share this one with later runs."""
        logging.getLogger("distributed").removeHandler(self._logged)
        self.scheduler.plugins.pop("tracer")
        self._nannies.clear()
        self.loop.deadline, self.loop.steps_at_once = self.loop.now + 600, math.inf
        for process in self._pids.values():
            process.check = None
        self.run(self._close_servers())

    async def _close_servers(self) -> None:
        clients = [
            c for c in Client._instances if c.scheduler and c.scheduler.address == self.scheduler.address
        ]
        await asyncio.gather(*(client.close() for client in clients), return_exceptions=True)
        with _silence():
            for thread in list(self.loop.threads):
                thread.kill()
            for process in self._pids.values():
                process.dead = False
                process.resume()
            closing = [worker.close(timeout=1, nanny=False, executor_wait=False) for worker in self._workers]
            await asyncio.gather(self.scheduler.close(), *closing, return_exceptions=True)
            for _ in range(100):
                for task in asyncio.all_tasks() - {asyncio.current_task()}:
                    task.cancel()
                for thread in list(self.loop.threads):
                    thread.kill()
                await asyncio.sleep(0.001)
                if len(asyncio.all_tasks()) == 1 and not self.loop.threads:
                    break


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def _own_loop() -> Iterator[Loop]:
    """Garbage is collected only when a run asks for it, since a future's end releases its key."""
    assert Loop.current is None, "another virtual cluster is open"
    path = list(sys.path)  # each server adds its folder
    thresholds = gc.get_threshold()
    gc.set_threshold(0)  # Dask would undo `gc.disable()`
    gc.freeze()
    loop = Loop.current = Loop()
    asyncio.set_event_loop(loop)
    try:
        yield loop
    finally:
        loop.close()
        Loop.current, sys.path[:] = None, path
        asyncio.set_event_loop(None)
        gc.unfreeze()
        gc.set_threshold(*thresholds)
