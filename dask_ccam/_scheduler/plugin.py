"""The scheduler plugin: its life cycle, and the fence that keeps its errors from reaching a job."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.metrics import time
from distributed.scheduler import TaskState, WorkerState

from dask_ccam._compat.scheduler import Placement
from dask_ccam._protocol import messages
from dask_ccam._protocol.snapshot import Snapshot
from dask_ccam._scheduler.context import Context
from dask_ccam._scheduler.dispatcher import Director

logger = logging.getLogger(__name__)

BUSY_TICK = 0.04
MAX_FLUSH = 10_000  # deferred calls in a row; then the scheduler gets a turn, even if they never end
IDLE_TICK = 0.2

T = TypeVar("T")


class Clou(SchedulerPlugin):
    name = messages.NAME

    def __init__(self, scheduler: Scheduler) -> None:
        self.errors: deque[Exception] = deque(maxlen=20)
        self.on_stop: list[Callable[[], None]] = []
        self._scheduler = scheduler
        self._loop = asyncio.get_running_loop()
        self._deferred: deque[Callable[[], None]] = deque()
        self._flush_due = False
        self._stopped = False
        self._timer: asyncio.TimerHandle | None = None
        self.context = Context(scheduler, self._defer)
        self.director = Director(self.context)

    def attach(self) -> None:
        scheduler, director = self._scheduler, self.director
        handlers: dict[str, Callable[..., Any]] = {
            "gather": director.routes.gather,
            "ccam_report": self.snapshot,
            messages.ALIVE: self._alive,
        }
        self.context.adapter.hook(self, handlers | director.residents.handlers)
        # These two stay for good: an unknown message would close the stream of the worker that sent it.
        scheduler.stream_handlers[messages.PULSE] = self._pulse
        scheduler.stream_handlers[messages.ADOPTED] = self._adopted
        scheduler.add_plugin(self, name=self.name)
        for ws in scheduler.workers.values():
            director.worker_added(ws)
        self._fenced(director.admit, list(scheduler.tasks.values()))
        self._wake(0.0)

    def detach(self) -> None:
        """Finish running jobs as plain Dask, and leave the scheduler as it was."""
        if self._stopped:
            return
        self._fenced(self.director.stand_down)
        self._fenced(self.director.residents.clear)
        self.context.side.release(list(self.context.side.tasks))
        self._stop()
        self._scheduler.remove_plugin(self.name)
        self.context.adapter.retire_owner()
        self.context.adapter.retry_held(list(self._scheduler.unrunnable))

    def _stop(self) -> None:
        self._stopped = True
        if self._timer:
            self._timer.cancel()
        self._deferred.clear()
        self.context.fleet.dismiss()
        self.context.adapter.unhook()
        while self.on_stop:
            self.on_stop.pop()()

    def snapshot(self) -> Snapshot:
        return self.director.snapshot()

    # The fence

    def _fenced(self, func: Callable[..., T], *args: Any) -> T | None:
        try:
            return func(*args)
        except Exception as error:
            logger.exception("dask_ccam's plugin failed; the running jobs go on as plain Dask")
            self.errors.append(error)
            self.context.history.note(time(), "", f"plugin error: {error!r}")
            if func != self.director.stand_down and self.director.stand_down not in self._deferred:
                self._defer(self.director.stand_down)
            return None

    def _defer(self, func: Callable[[], None]) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)
        self._deferred.append(func)

    def _flush(self) -> None:
        for _ in range(MAX_FLUSH):
            if not self._deferred or self._stopped:
                self._flush_due = False
                return
            self._fenced(self._deferred.popleft())
        self._loop.call_soon(self._flush)

    def _wake(self, delay: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(delay, self._tick)

    def _tick(self) -> None:
        self._fenced(self.director.tick)
        self._wake(BUSY_TICK if self.director.busy else IDLE_TICK)

    # Hooks and messages

    def place(self, ts: TaskState) -> Placement:
        if ts not in self.context.protection.charges:
            return None
        return self._fenced(self.director.place, ts)

    def brief(self, ts: TaskState) -> messages.Orders | None:
        return self._fenced(self.director.brief, ts) if ts in self.context.protection.charges else None

    def may_steal(self, ts: TaskState, thief: WorkerState) -> bool:
        return self.director.may_steal(ts, thief)

    def _pulse(self, worker: str, pulse: messages.Pulse) -> None:
        self._fenced(self.context.fleet.pulse, worker, pulse)

    def _alive(self, worker: str, wall: float, cpu: float) -> None:
        self._fenced(self.context.fleet.alive, worker, wall, cpu)

    def _adopted(self, worker: str, source: Key, key: Key, stored: dict[str, Any] | None) -> None:
        self._flush()  # what came before this message may have made the value unwanted
        self._fenced(self.director.adopted, worker, source, key, stored)

    # Dask's plugin interface

    def update_graph(self, scheduler: Scheduler, *, tasks: list[Key], **kwargs: Any) -> None:
        was_busy = self.director.busy
        self._fenced(self.director.admit, map(scheduler.tasks.__getitem__, tasks))
        if not was_busy:
            self._wake(BUSY_TICK)

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        self._fenced(self.director.transition, key, start, finish, kwargs)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if worker in scheduler.workers and worker not in self.context.fleet.posts:
            self._fenced(self.director.worker_added, scheduler.workers[worker])

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._fenced(self.director.worker_removed, worker)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self._defer(partial(self.director.residents.client_removed, client))

    def restart(self, scheduler: Scheduler) -> None:
        self._deferred.clear()
        self.context.side.tasks.clear()
        self.context.protection.clear()
        self._fenced(self.director.stand_down)
        self._fenced(self.director.residents.clear)

    async def before_close(self) -> None:
        self._stop()
        self._scheduler.remove_plugin(self.name)
