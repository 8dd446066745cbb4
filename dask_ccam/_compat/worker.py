"""A worker's private state machine, as far as the agent needs it."""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from dask.typing import Key
from dask.utils import typename
from distributed import Worker
from distributed import worker as dask_worker
from distributed.protocol import pickle
from distributed.threadpoolexecutor import ThreadPoolExecutor
from distributed.worker_state_machine import (
    GatherDepNetworkFailureEvent,
    GatherDepSuccessEvent,
    RescheduleEvent,
    SecedeEvent,
    TaskState,
    UnpauseEvent,
)

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic, time
from dask_ccam._compat.patches import Patches
from dask_ccam._compat.pool import allow_threads

PRIVATE_NAMES = (
    "distributed.worker:Worker.execute(key, stimulus_id=)",
    "distributed.worker:Worker.gather_dep(worker, to_gather, total_nbytes, stimulus_id=, ...)",
    "distributed.worker:Worker.update_data(data, ...)",
    "distributed.worker:Worker.batched_send(msg, ...)",
    "distributed.worker:Worker.transfer_outgoing_count",
    "distributed.worker_state_machine:WorkerState.in_flight_tasks",
    "distributed.worker:Worker.active_threads",
    "distributed.worker_state_machine:SecedeEvent",
    "distributed.worker_state_machine:WorkerState.long_running",
    "distributed.worker_state_machine:WorkerState.nthreads",
    "distributed.worker_state_machine:WorkerState.ready",
    "distributed.worker_state_machine:WorkerState.constrained",
    "distributed.worker:_run_task(task, data, execution_state, key, active_threads, active_threads_lock, "
    "time_delay)",
    "distributed.worker_state_machine:TaskState.run_spec",
    "distributed.worker_state_machine:TaskState.run_id",
    "distributed.worker_state_machine:TaskState.metadata",
)

CANCELLED = ("cancelled", "resumed")  # the latter: now wanted as an input, from another worker

_SPARE = "ccam-spare"  # the name of an executor

Execute = Callable[[], Awaitable[Any]]

# In any other state something is still working on the key, and would trip over a value.
_CAN_TAKE_A_VALUE = {"released", "waiting", "ready", "constrained", "fetch", "missing"}


@dataclass
class Fetch:
    """A running transfer from one sender."""

    keys: Collection[Key]
    nbytes: int
    started: float
    task: asyncio.Future[Any]
    abandoned: bool = False


def rescheduled(key: Key) -> RescheduleEvent:
    """How a task ends that has not been run."""
    return RescheduleEvent(key=key, stimulus_id=f"ccam-reschedule-{time()}")


def result_of(work: asyncio.Future[Any]) -> Any:
    """Of a finished `WorkerAdapter.in_thread`."""
    if (outcome := work.result())["op"] != "task-finished":
        raise RuntimeError("the work has failed") from outcome["actual_exception"]
    return outcome["result"]


def unstarted(worker: Worker) -> list[Key]:
    return [key for key, ts in worker.state.tasks.items() if ts.state in ("waiting", "ready", "constrained")]


def _is_news(record: logging.LogRecord) -> bool:
    """A receiver that hangs up has found the data elsewhere, or will say itself what went wrong."""
    return not str(record.msg).startswith("failed during get data")


class WorkerAdapter:
    """Lets the agent watch a worker's tasks and transfers, abandon a transfer, and file a value."""

    def __init__(
        self,
        worker: Worker,
        around_execute: Callable[[TaskState, Execute], Awaitable[Any]],
        fetched: Callable[[str, Fetch, Mapping[Key, object]], None],
    ) -> None:
        self.worker = worker
        self.threads = worker.state.nthreads  # which is lower while one is borrowed
        self._borrowable, self._next_borrower = asyncio.Semaphore(self.threads), asyncio.Lock()
        self._hung: set[asyncio.Future[Any]] = set()
        self.fetches: dict[str, Fetch] = {}
        self.unreachable: set[str] = set()  # senders, until the agent has told of them
        self._fetched = fetched
        self._gather_dep = worker.gather_dep
        self._patches = Patches()
        self.execute = worker.execute

        async def watched_execute(key: Key, *, stimulus_id: str) -> Any:
            return await around_execute(
                worker.state.tasks[key], lambda: self.execute(key, stimulus_id=stimulus_id)
            )

        self._patches.set(worker, "execute", watched_execute)
        self._patches.set(worker, "gather_dep", self._fetch)
        self._filter = lambda record: _is_news(record)
        logging.getLogger("distributed.worker").addFilter(self._filter)

    def close(self) -> None:
        self._patches.undo()
        if spare := self.worker.executors.pop(_SPARE, None):
            spare.shutdown(wait=False)
        logging.getLogger("distributed.worker").removeFilter(self._filter)

    def answer(self, op: str, handler: Callable[..., Any]) -> None:
        self._patches.put(self.worker.handlers, op, handler)

    async def _fetch(self, worker: str, to_gather: Collection[Key], total_nbytes: int, **kwargs: Any) -> Any:
        task = asyncio.ensure_future(self._gather_dep(worker, to_gather, total_nbytes, **kwargs))
        fetch = self.fetches[worker] = Fetch(to_gather, total_nbytes, monotonic(), task)
        try:
            event = await task
        except asyncio.CancelledError:
            if not fetch.abandoned:
                raise
            return GatherDepNetworkFailureEvent(
                worker=worker, total_nbytes=total_nbytes, stimulus_id=f"ccam-abandon-{time()}"
            )
        finally:
            del self.fetches[worker]
        if isinstance(event, GatherDepSuccessEvent) and len(event.data) == len(to_gather):
            self._fetched(worker, fetch, event.data)
        elif isinstance(event, GatherDepNetworkFailureEvent):
            self.unreachable.add(worker)
        return event

    def abandon(self, sender: str) -> None:
        """End one transfer as if the network had failed. Other connections to the sender stay open."""
        if fetch := self.fetches.get(sender):
            fetch.abandoned = True
            fetch.task.cancel()

    def hang_up(self, peer: str) -> None:
        """Fail every request to another worker. A polite close would wait for it to read."""
        self.abandon(peer)
        for comm in list(self.worker.rpc.occupied.get(peer, ())):
            comm.abort()
        self.worker.rpc.remove(peer)

    def fetches_in_vain(self, sender: str) -> bool:
        """Whether the tasks that a transfer was for are gone. Dask lets it finish all the same."""
        fetch, tasks = self.fetches.get(sender), self.worker.state.tasks
        return bool(fetch and all(key in tasks and tasks[key].state == "cancelled" for key in fetch.keys))

    def sender_of(self, key: Key) -> str | None:
        return next((sender for sender, fetch in self.fetches.items() if key in fetch.keys), None)

    def in_flight(self, key: Key) -> bool:
        return self.worker.state.tasks.get(key) in self.worker.state.in_flight_tasks

    def store(self, key: Key, value: Any) -> dict[str, Any] | None:
        """File a value under `key`. Returns what the scheduler needs to know of it, if done."""
        tasks = self.worker.state.tasks
        if key in tasks and tasks[key].state not in _CAN_TAKE_A_VALUE:
            return None
        nbytes = self.worker.update_data({key: value})["nbytes"][key]
        if tasks[key].state != "memory":
            return None
        name = typename(type(value))
        try:
            pickled = pickle.dumps(type(value))
        except Exception:
            pickled = pickle.dumps(name)
        return {"nbytes": nbytes, "type": pickled, "typename": name}

    def runs_in_thread(self, ts: TaskState) -> bool:
        """Whether the task's `run_spec` can be wrapped: it stays in this process, and is no coroutine."""
        executor = self.worker.executors.get((ts.annotations or {}).get("executor", "default"))
        return "ThreadPoolExecutor" in type(executor).__name__ and not (
            ts.run_spec is None or ts.run_spec.is_coro
        )

    def run_out_of_turn(self, deserves: Callable[[TaskState], bool]) -> None:
        """Start one such ready task on a spare thread, if that is free and the others are not."""
        state = self.worker.state
        if not state.running or len(state.executing) != state.nthreads:
            return
        if (
            ts := next((ts for ts in state.ready.sorted() if deserves(ts) and self.runs_in_thread(ts)), None)
        ) is None:
            return
        if _SPARE not in self.worker.executors:
            self.worker.executors[_SPARE] = ThreadPoolExecutor(1, thread_name_prefix="Dask-Spare")
        state.ready.discard(ts)
        ts.priority, ts.annotations = (-sys.maxsize,), {**(ts.annotations or {}), "executor": _SPARE}
        state.ready.add(ts)
        state.nthreads += 1
        try:
            self.worker.handle_stimulus(UnpauseEvent(stimulus_id=f"ccam-spare-{time()}"))
        finally:
            state.nthreads -= 1

    @asynccontextmanager
    async def borrowed_thread(self, is_wanted: Callable[[], bool]) -> AsyncIterator[None]:
        """Take the next slot that a task gives up, ahead of those that wait. It is not waited for in vain."""
        state = self.worker.state
        async with self._borrowable, AsyncExitStack() as borrowed:
            async with self._next_borrower:  # two would each wait for both of their slots
                state.nthreads -= 1
                borrowed.callback(self._return_thread)
                while len(state.executing) > state.nthreads and is_wanted():
                    await asyncio.sleep(tuning.LATENCY)
            yield

    def _return_thread(self) -> None:
        state = self.worker.state
        state.nthreads += 1
        if state.running and (state.ready or state.constrained):
            self.worker.handle_stimulus(UnpauseEvent(stimulus_id=f"ccam-thread-{time()}"))

    def in_thread(self, name: str, task: Callable[..., Any], data: Mapping[Key, Any]) -> asyncio.Future[Any]:
        """As a task is run, so that `get_worker` works and Dask's profiler sees it. See `result_of`."""
        worker, loop = self.worker, asyncio.get_running_loop()
        run: Callable[..., Any] = dask_worker._run_task
        state = worker.execution_state, name, worker.active_threads, worker.active_threads_lock, 0.0
        return loop.run_in_executor(worker.executor, run, task, data, *state)

    def replace_thread(self, hung: asyncio.Future[Any]) -> None:
        """Let the pool start another beside that of an `in_thread`."""
        self._hung.add(hung)
        hung.add_done_callback(self._hung.discard)
        if isinstance(self.worker.executor, ThreadPoolExecutor):
            allow_threads(self.worker.executor, self._threads_in_use())

    def _threads_in_use(self) -> int:
        return self.threads + len(self.worker.state.long_running) + len(self._hung)

    def has_slot(self, ts: TaskState) -> bool:
        return ts not in self.worker.state.long_running

    def step_aside(self, ts: TaskState) -> None:
        """Do for a cancelled task what `secede` does, which only its own thread can call."""
        pool = self.worker.executors.get((ts.annotations or {}).get("executor", "default"))
        if pool is self.worker.executor and isinstance(pool, ThreadPoolExecutor):
            allow_threads(pool, self._threads_in_use() + 1)
            event = SecedeEvent(key=ts.key, compute_duration=0.0, stimulus_id=f"ccam-aside-{time()}")
            self.worker.handle_stimulus(event)

    def frames(self) -> dict[Key, FrameType]:
        """The innermost one of each running task."""
        frames, threads = sys._current_frames(), dict(self.worker.active_threads)
        return {key: frames[thread] for thread, key in threads.items() if thread in frames}

    def in_memory(self, key: Key) -> tuple[TaskState, Any] | None:
        """A result that can be had without reading it from disk."""
        data = getattr(self.worker.data, "fast", self.worker.data)
        return (self.worker.state.tasks[key], data[key]) if key in data else None

    def serving(self) -> bool:
        return bool(self.worker.transfer_outgoing_count)
