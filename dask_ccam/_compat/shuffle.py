"""Dask's peer-to-peer shuffles, as far as the plugin steers them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, cast
from weakref import WeakSet

from dask.typing import Key
from distributed import Scheduler, Worker
from distributed.core import error_message
from distributed.scheduler import TaskState
from distributed.shuffle._core import P2PBarrierTask, barrier_key, id_from_key
from distributed.shuffle._exceptions import P2PConsistencyError, P2POutOfDiskError

from dask_ccam._clock import time
from dask_ccam._compat.patches import Patches

_IN_PLUGIN = (
    "active_shuffles",
    "barrier(id, run_id, consistent)",
    "get_or_create(shuffle_id, key, worker)",
    "_calculate_worker_for(spec)",
    "_clean_on_scheduler(id, stimulus_id, ...)",
    "_fail_on_workers(shuffle, message, ...)",
    "_restart_recommendations(id)",
    "_restart_shuffle(id, scheduler, stimulus_id=, ...)",
)
PRIVATE_NAMES = (
    *(f"distributed.shuffle._scheduler_plugin:ShuffleSchedulerPlugin.{name}" for name in _IN_PLUGIN),
    *(f"distributed.shuffle._core:{name}" for name in ("P2PBarrierTask", "barrier_key", "id_from_key")),
    "distributed.shuffle._core:SchedulerShuffleState.participating_workers",
    "distributed.shuffle._core:ShuffleRunSpec.worker_for",
    "distributed.shuffle._core:ShuffleSpec.disk",
    "distributed.shuffle._exceptions:P2PConsistencyError",
    "distributed.shuffle._exceptions:P2POutOfDiskError",
    "distributed.shuffle._worker_plugin:ShuffleWorkerPlugin.shuffle_runs",
    "distributed.shuffle._worker_plugin:_ShuffleRunManager._active_runs",
    "distributed.shuffle._core:ShuffleRun._disk_buffer",
    "distributed.shuffle._buffer:ShardsBuffer._exception",
    "distributed.scheduler:Scheduler.handle_task_erred(key, stimulus_id, ...)",
)
_SHUFFLE_ERRORS = ("P2PConsistencyError(", "RuntimeError('P2P ")  # how their text starts
_OUT_OF_DISK = "P2POutOfDiskError("


def is_barrier(ts: TaskState) -> bool:
    return isinstance(ts.run_spec, P2PBarrierTask)


def is_unpacking(func: object) -> bool:
    """Whether this function reads one of a shuffle's outputs."""
    name = f"{getattr(func, '__module__', '')}.{getattr(func, '__name__', '')}"
    return name.startswith("distributed.shuffle.") and name.endswith("_unpack")


def keeps_shards(barrier: TaskState) -> bool:
    """Whether an output can be unpacked twice. Shards in memory are gone after the first time."""
    return barrier.run_spec.spec.disk  # type: ignore[union-attr]


def is_own_error(error: BaseException) -> bool:
    return repr(error).startswith((*_SHUFFLE_ERRORS, _OUT_OF_DISK))


def is_out_of_disk(worker: Worker) -> bool:
    """The error itself strikes whichever worker next sends to this one, and does not name it."""
    plugin = cast(Any, worker.plugins.get("shuffle"))
    runs = plugin.shuffle_runs._active_runs.values() if plugin else ()
    return any(isinstance(run._disk_buffer._exception, P2POutOfDiskError) for run in runs)


def barriers_of(ts: TaskState) -> set[TaskState]:
    return set(filter(is_barrier, (ts, *ts.dependencies, *ts.dependents)))


@dataclass(frozen=True)
class ActiveShuffle:
    """A shuffle that has begun. Its barrier depends on its transfers, and its outputs on the barrier."""

    barrier: TaskState
    participants: Collection[str]
    receivers: Collection[str]  # of its outputs


class ShuffleAdapter:
    """Chooses the workers that get a shuffle's outputs, and restarts a shuffle while its workers all stay."""

    def __init__(
        self,
        scheduler: Scheduler,
        is_ours: Callable[[TaskState], bool],
        receivers: Callable[[TaskState], list[str] | None],
        start_over: Callable[[TaskState, set[TaskState]], None],
        keep_back: Callable[[TaskState, Callable[[], None]], bool | None],
    ) -> None:
        """The first two functions take a barrier.

        `start_over` may restart the shuffles in which a task has failed, which spares the job the error.
        `keep_back` may put off the call that reports a full disk, and the task then seems to run on.
        """
        self._scheduler, self._is_ours, self._receivers = scheduler, is_ours, receivers
        self._start_over, self._keep_back = start_over, keep_back
        self._restarted: WeakSet[TaskState] = WeakSet()
        self._plugin = cast(Any, scheduler.plugins.get("shuffle"))
        self._patches = Patches()
        self._barriers: dict[str, asyncio.Future[None]] = {}
        if self._plugin:
            self._dask_workers = self._plugin._calculate_worker_for
            self._dask_recommendations = self._plugin._restart_recommendations
            self._by_dask = scheduler.handlers | scheduler.stream_handlers
            self._patches.set(self._plugin, "_calculate_worker_for", self._calculate_worker_for)
            self._patches.set(self._plugin, "_restart_recommendations", self._restart_recommendations)
            self._patches.put(scheduler.handlers, "shuffle_barrier", self._barrier)
            self._patches.put(scheduler.handlers, "shuffle_get_or_create", self._join)
            self._patches.put(scheduler.stream_handlers, "task-erred", self._task_erred)

    def close(self) -> None:
        self._patches.undo()

    def _ours(self, shuffle_id: Any) -> TaskState | None:
        barrier = self._scheduler.tasks.get(barrier_key(shuffle_id))
        return barrier if barrier and self._is_ours(barrier) else None

    def active(self) -> list[ActiveShuffle]:
        """Of all jobs."""
        return [
            ActiveShuffle(barrier, state.participating_workers, set(state.run_spec.worker_for.values()))
            for shuffle_id, state in (self._plugin.active_shuffles.items() if self._plugin else ())
            if (barrier := self._scheduler.tasks.get(barrier_key(shuffle_id)))
        ]

    def restart(self, barrier: TaskState, why: str) -> None:
        """Dask's own way, when a worker has left."""
        shuffle_id, stimulus_id = id_from_key(barrier.key), f"ccam-restart-{time()}"
        if state := self._plugin.active_shuffles.get(shuffle_id):
            self._plugin._fail_on_workers(state, why)
            self._plugin._clean_on_scheduler(shuffle_id, stimulus_id)
            self._plugin._restart_shuffle(shuffle_id, self._scheduler, stimulus_id=stimulus_id)
        if waiting := self._barriers.get(str(shuffle_id)):
            waiting.cancel()

    def _calculate_worker_for(self, spec: Any) -> Any:
        barrier = self._ours(spec.id)
        if not (barrier and (receivers := self._receivers(barrier))):
            return self._dask_workers(spec)
        # Dask makes a list of the barrier's restrictions, and deals the outputs out over that.
        restrictions, barrier.worker_restrictions = barrier.worker_restrictions, receivers  # type: ignore[assignment]
        try:
            return self._dask_workers(spec)
        finally:
            barrier.worker_restrictions = restrictions

    def _restart_recommendations(self, shuffle_id: Any) -> dict[Key, str]:
        """Dask would release finished outputs too, and so cancel and repeat the writes that read them."""
        recommendations = self._dask_recommendations(shuffle_id)
        if barrier := self._ours(shuffle_id):
            self._restarted.add(barrier)
            for output in barrier.dependents:
                if output.who_has:
                    recommendations.pop(output.key, None)
        return recommendations

    async def _barrier(self, id: str, run_id: int, consistent: bool) -> None:
        """It waits for every participant, and holds a thread of its own worker meanwhile."""
        waiting = self._barriers[id] = asyncio.ensure_future(
            self._by_dask["shuffle_barrier"](id=id, run_id=run_id, consistent=consistent)
        )
        try:
            await asyncio.wait([waiting])
        finally:
            if self._barriers.get(id) is waiting:
                del self._barriers[id]
        if not waiting.cancelled():
            waiting.result()

    def _join(self, shuffle_id: str, key: Key, worker: str) -> Any:
        """A worker that thaws runs the transfers that were taken from it. They must join no later run."""
        ts = self._scheduler.tasks.get(key)
        if self._ours(shuffle_id) and not (ts and ts.processing_on and ts.processing_on.address == worker):
            return error_message(P2PConsistencyError(f"{key} is no longer to run on {worker}"))
        return self._by_dask["shuffle_get_or_create"](shuffle_id=shuffle_id, key=key, worker=worker)

    def _task_erred(self, key: Key, **message: Any) -> None:
        """A result of the old run that was in transit can reach the new one, and fail it.

        Each restart excuses one error, so a shuffle that is really broken still fails.
        """
        ts, run_id = self._scheduler.tasks.get(key), message.get("run_id")
        report, text = partial(self._by_dask["task-erred"], key=key, **message), message["exception_text"]
        if ts and ts.processing_on and ts.run_id == run_id:
            if text.startswith(_OUT_OF_DISK) and self._keep_back(ts, report):
                return
            if text.startswith(_SHUFFLE_ERRORS) and self._restarted & (barriers := barriers_of(ts)):
                self._start_over(ts, barriers)
                self._restarted -= barriers
                if not ts.processing_on or ts.run_id != run_id:
                    return
        report()
