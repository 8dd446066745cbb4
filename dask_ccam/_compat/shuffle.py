"""Dask's peer-to-peer shuffles, as far as the plugin steers them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol, cast
from weakref import WeakSet

from dask.typing import Key
from distributed import Scheduler, Worker
from distributed.core import error_message
from distributed.protocol.serialize import ToPickle
from distributed.scheduler import TaskState
from distributed.shuffle._core import P2PBarrierTask, barrier_key, id_from_key
from distributed.shuffle._exceptions import P2PConsistencyError, P2POutOfDiskError

from dask_ccam._clock import time
from dask_ccam._compat.patches import Patches
from dask_ccam._compat.scheduler import TIED_TO_SHUFFLE, UNFINISHED
from dask_ccam._compat.shuffle_run import HookedSpec, RunHooks
from dask_ccam._compat.task_spec import Alias

_IN_PLUGIN = (
    "active_shuffles",
    "barrier(id, run_id, consistent)",
    "get(id, worker)",
    "transition",
    "_set_restriction(ts, worker)",
    "_unset_restriction(ts)",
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


def aliases_of(ts: TaskState) -> list[TaskState]:
    """A task that Dask has fused has a new key, and an alias has its old one."""
    return [reader for reader in ts.dependents if isinstance(reader.run_spec, Alias)]


def barriers_after(ts: TaskState) -> list[TaskState]:
    """Those of the shuffles that this task is a transfer of."""
    return [reader for each in (ts, *aliases_of(ts)) for reader in each.dependents if is_barrier(reader)]


def barriers_of(ts: TaskState) -> set[TaskState]:
    return set(filter(is_barrier, (ts, *ts.dependencies))).union(barriers_after(ts))


def transfers_of(barrier: TaskState) -> set[TaskState]:
    """With their aliases."""
    aliases = (ts for ts in barrier.dependencies if isinstance(ts.run_spec, Alias))
    return barrier.dependencies.union(*(alias.dependencies for alias in aliases))


def shuffle_id(barrier: TaskState) -> str | None:
    return id_from_key(barrier.key)


def siblings(barrier: TaskState) -> set[TaskState]:
    """It, and the other barrier of a merge, which has the same outputs."""
    return {barrier}.union(*(filter(is_barrier, output.dependencies) for output in barrier.dependents))


@dataclass(frozen=True)
class ActiveShuffle:
    """A shuffle that has begun. Its barrier depends on its transfers, and its outputs on the barrier."""

    barrier: TaskState
    participants: Collection[str]
    receivers: Collection[str]  # of its outputs


class ShuffleHooks(Protocol):
    """Each `barrier` is that of a shuffle which `is_protected`."""

    def is_protected(self, barrier: TaskState) -> bool: ...

    def receivers(self, barrier: TaskState) -> list[str] | None:
        """Of its outputs, each as often as its share asks. None leaves that to Dask."""

    def begun(self, barrier: TaskState, run_id: int, receivers: set[str]) -> None: ...

    def restarting(self, barrier: TaskState) -> None: ...

    def goes_on(self, barrier: TaskState) -> bool:
        """Whether its run outlives a barrier that has to start over."""

    async def run_hooks(self, barrier: TaskState, worker: str) -> Callable[..., RunHooks] | None: ...

    def start_over(self, failed: TaskState, barriers: set[TaskState]) -> None:
        """It may restart the shuffles in which a task has failed, which spares the job the error."""

    def keep_back(self, failed: TaskState, report: Callable[[], None]) -> bool:
        """It may put off the call that reports a full disk, and the task then seems to run on."""


class ShuffleAdapter:
    """Chooses the workers that get a shuffle's outputs, and says when a shuffle restarts."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._restarted: WeakSet[TaskState] = WeakSet()
        self._plugin = cast(Any, scheduler.plugins.get("shuffle"))
        self._patches = Patches()
        self._barriers: dict[str, asyncio.Future[None]] = {}

    def hook(self, hooks: ShuffleHooks, call: Callable[..., Any]) -> None:
        """`call(func, *args)` runs a hook, and gives None if that fails."""
        scheduler, self._hooks, self._call = self._scheduler, hooks, call
        if self._plugin:
            self._dask_workers = self._plugin._calculate_worker_for
            self._dask_recommendations = self._plugin._restart_recommendations
            self._dask_transition = self._plugin.transition
            self._by_dask = scheduler.handlers | scheduler.stream_handlers
            self._patches.set(self._plugin, "_calculate_worker_for", self._calculate_worker_for)
            self._patches.set(self._plugin, "_restart_recommendations", self._restart_recommendations)
            self._patches.set(self._plugin, "transition", self._transition)
            self._patches.put(scheduler.handlers, "shuffle_barrier", self._barrier)
            self._patches.put(scheduler.handlers, "shuffle_get", self._get)
            self._patches.put(scheduler.handlers, "shuffle_get_or_create", self._join)
            self._patches.put(scheduler.stream_handlers, "task-erred", self._task_erred)

    def close(self) -> None:
        self._patches.undo()

    def barrier_of(self, shuffle_id: Any) -> TaskState | None:
        return self._scheduler.tasks.get(barrier_key(shuffle_id))

    def _ours(self, shuffle_id: Any) -> TaskState | None:
        barrier = self.barrier_of(shuffle_id)
        return barrier if barrier and self._hooks.is_protected(barrier) else None

    def _state(self, barrier: TaskState) -> Any:
        return self._plugin.active_shuffles.get(id_from_key(barrier.key)) if self._plugin else None

    def run_id(self, barrier: TaskState) -> int | None:
        """None unless the shuffle is active."""
        return state.run_id if (state := self._state(barrier)) else None

    def excuse(self, barrier: TaskState, worker: str) -> None:
        """Its leaving is not to restart the shuffle."""
        self._state(barrier).participating_workers.discard(worker)

    def tie(self, output: TaskState, worker: str) -> None:
        self._plugin._unset_restriction(output)
        self._plugin._set_restriction(output, worker)

    def untie(self, output: TaskState, worker: str) -> bool:
        """Whether it was tied to this worker."""
        if tied := output.worker_restrictions == {worker} and TIED_TO_SHUFFLE in (output.annotations or ()):
            self._plugin._unset_restriction(output)
        return tied

    async def inputs_done(self, barrier: TaskState, worker: str) -> None:
        """Returns once the worker has sent all of its shards."""
        state = self._state(barrier)
        await self._scheduler.rpc(worker).shuffle_inputs_done(shuffle_id=state.id, run_id=state.run_id)

    def active(self) -> list[ActiveShuffle]:
        """Of all jobs."""
        return [
            ActiveShuffle(barrier, state.participating_workers, set(state.run_spec.worker_for.values()))
            for shuffle_id, state in (self._plugin.active_shuffles.items() if self._plugin else ())
            if (barrier := self._scheduler.tasks.get(barrier_key(shuffle_id)))
        ]

    def restart(self, barrier: TaskState, why: str) -> None:
        """Dask's own way, when a worker has left."""
        name, stimulus_id = shuffle_id(barrier), f"ccam-restart-{time()}"
        if state := self._state(barrier):
            self._plugin._fail_on_workers(state, why)
            self._plugin._clean_on_scheduler(name, stimulus_id)
            self._plugin._restart_shuffle(name, self._scheduler, stimulus_id=stimulus_id)
        if waiting := self._barriers.get(str(name)):
            waiting.cancel()

    def _calculate_worker_for(self, spec: Any) -> Any:
        barrier = self._ours(spec.id)
        if not (barrier and (receivers := self._call(self._hooks.receivers, barrier))):
            return self._dask_workers(spec)
        # Dask makes a list of the barrier's restrictions, and deals the outputs out over that.
        restrictions, barrier.worker_restrictions = barrier.worker_restrictions, receivers
        try:
            return self._dask_workers(spec)
        finally:
            barrier.worker_restrictions = restrictions

    def _restart_recommendations(self, shuffle_id: Any) -> dict[Key, str]:
        """Dask would release finished outputs too, and so cancel and repeat the writes that read them."""
        recommendations = self._dask_recommendations(shuffle_id)
        if barrier := self._ours(shuffle_id):
            self._restarted.add(barrier)
            self._call(self._hooks.restarting, barrier)
            for output in barrier.dependents:
                if output.who_has:
                    recommendations.pop(output.key, None)
        return recommendations

    async def _barrier(self, id: str, run_id: int, consistent: bool) -> None:
        """It waits for every participant, and holds a thread of its own worker meanwhile."""
        if (barrier := self._ours(id)) and self.run_id(barrier) != run_id:
            raise P2PConsistencyError(f"run {run_id} of shuffle {id} is over")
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

    async def _join(self, shuffle_id: str, key: Key, worker: str) -> Any:
        """A worker that thaws runs the transfers that were taken from it. They must join no later run."""
        ts = self._scheduler.tasks.get(key)
        if self._ours(shuffle_id) and not (ts and ts.processing_on and ts.processing_on.address == worker):
            return error_message(P2PConsistencyError(f"{key} is no longer to run on {worker}"))
        is_new = shuffle_id not in self._plugin.active_shuffles
        reply = self._by_dask["shuffle_get_or_create"](shuffle_id=shuffle_id, key=key, worker=worker)
        if is_new and (barrier := self._ours(shuffle_id)) and (state := self._state(barrier)):
            self._call(self._hooks.begun, barrier, state.run_id, set(state.run_spec.worker_for.values()))
        return await self._with_hooks(reply, shuffle_id, worker)

    async def _get(self, id: str, worker: str) -> Any:
        return await self._with_hooks(self._by_dask["shuffle_get"](id=id, worker=worker), id, worker)

    async def _with_hooks(self, reply: dict[str, Any], shuffle_id: str, worker: str) -> dict[str, Any]:
        barrier = self.barrier_of(shuffle_id)
        if reply["status"] != "OK" or not (
            barrier and (hooks := await self._hooks.run_hooks(barrier, worker))
        ):
            return reply
        run = reply["run_spec"].data
        hooked = SimpleNamespace(**vars(run) | {"spec": HookedSpec(run.spec, hooks)})
        return reply | {"run_spec": ToPickle(hooked)}

    def _transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        """Dask ends a run whose barrier is released, as it is when its worker or an input's is lost."""
        if finish in UNFINISHED or finish == "memory":
            return  # as Dask's does
        if finish == "released" and start in UNFINISHED and id_from_key(key):
            barrier = self._scheduler.tasks[key]
            if barrier.waiters and self._call(self._hooks.goes_on, barrier):
                return
        self._dask_transition(key, start, finish, *args, **details)

    def _task_erred(self, key: Key, **message: Any) -> None:
        """A result of the old run that was in transit can reach the new one, and fail it.

        Each restart excuses one error, so a shuffle that is really broken still fails.
        """
        ts, run_id = self._scheduler.tasks.get(key), message.get("run_id")
        report, text = partial(self._by_dask["task-erred"], key=key, **message), message["exception_text"]
        if ts and ts.processing_on and ts.run_id == run_id:
            if text.startswith(_OUT_OF_DISK) and self._call(self._hooks.keep_back, ts, report):
                return
            if text.startswith(_SHUFFLE_ERRORS) and self._restarted & (barriers := barriers_of(ts)):
                self._call(self._hooks.start_over, ts, barriers)
                self._restarted -= barriers
                if not ts.processing_on or ts.run_id != run_id:
                    return
        report()
