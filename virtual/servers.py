"""Dask's own scheduler and worker without their web servers, and a nanny for a virtual process."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any

from distributed import Nanny, Scheduler, Worker
from distributed.core import Server, Status
from distributed.http.routing import RoutingApplication

from virtual import processes
from virtual.loop import running
from virtual.network import SCHEME
from virtual.processes import Process

RESTART_SECONDS = 1.0
_HOUSEKEEPING = ("tick", "ticks", "monitor", "shift_counters")  # most of the steps, and none of the decisions


class _InProcess(Server):
    """A server that belongs to the process in which it was made."""

    process: Process

    def start_http_server(self, routes: Any, *args: Any, **kwargs: Any) -> None:
        self.http_application = RoutingApplication(routes)

    async def start_unsafe(self) -> Any:
        for name in _HOUSEKEEPING:
            del self.periodic_callbacks[name]
        return await running().create_task(super().start_unsafe(), context=self.process.context())


class VirtualScheduler(_InProcess, Scheduler):
    """Dask's scheduler."""

    def __init__(self) -> None:
        self.process = processes.current()
        super().__init__(host=self.process.host, protocol=SCHEME, dashboard=False)


class VirtualWorker(_InProcess, Worker):
    """Dask's worker. It calls `on_exit` when it has closed, as its process would then end."""

    def __init__(self, scheduler: str, on_exit: Callable[[Process], None], **options: Any) -> None:
        self.process, self._on_exit = processes.current(), on_exit
        super().__init__(scheduler, **{"memory_limit": 0} | options | {"host": self.process.host})
        self.monitor.get_process_memory = lambda: self.state.nbytes  # type: ignore[method-assign]

    async def finished(self) -> None:
        if not self.process.dead:
            await super().finished()

    async def close(self, *args: Any, **kwargs: Any) -> Any:
        if self.process.dead:
            return None
        running().create_task(self._exit(), context=self.process.context())
        return await super().close(*args, **kwargs)

    async def _exit(self) -> None:
        await self.finished()
        await asyncio.sleep(0.01)
        self._on_exit(self.process)


class VirtualNanny(_InProcess):
    """Takes plugins as Dask's nanny does, and starts another worker when its own has ended."""

    plugin_add, plugin_remove = Nanny.plugin_add, Nanny.plugin_remove

    def __init__(
        self,
        scheduler: str,
        spawn: Callable[[str], Awaitable[VirtualWorker]],
        kill: Callable[[Process], None],
    ) -> None:
        self.process, self._spawn, self._kill = processes.current(), spawn, kill
        self.plugins: dict[str, Any] = {}
        self.worker: VirtualWorker | None = None
        self.restarts = True
        self.memory_manager = SimpleNamespace(_last_terminated_pid=-1)
        handlers = (self.plugin_add, self.plugin_remove, self.close_gracefully, self.kill)
        super().__init__({handler.__name__: handler for handler in handlers})
        self.scheduler, self.scheduler_addr = self.rpc(scheduler), scheduler

    @property
    def pid(self) -> int | None:
        return self.worker.process.pid if self.worker and not self.worker.process.dead else None

    @property
    def worker_address(self) -> str | None:
        return self.worker.address if self.worker else None

    async def start_unsafe(self) -> Any:
        await super().start_unsafe()
        with self.process.inside():
            await self.listen(f"{SCHEME}://")
        self.worker = await self._spawn(self.address)

    def close_gracefully(self, reason: str = "") -> None:
        self.restarts = False

    def kill(self, reason: str = "", **_: Any) -> None:
        assert self.worker
        self._kill(self.worker.process)

    async def _on_worker_exit(self, exitcode: int) -> None:
        with contextlib.suppress(OSError):
            goodbye = self.scheduler.unregister(address=self.worker_address, stimulus_id="nanny-close")
            await asyncio.wait_for(goodbye, 10)
        await asyncio.sleep(RESTART_SECONDS)
        if self.restarts and self.status == Status.running:
            with contextlib.suppress(RuntimeError):  # the scheduler still has one of that name
                self.worker = await self._spawn(self.address)
