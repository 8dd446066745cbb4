"""The scheduler's private state machine, as far as the plugin needs it.

Except for the hooks, call it only from outside a transition.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
import pickle
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Protocol

from dask.typing import Key
from distributed import WorkerPlugin
from distributed.protocol.pickle import dumps
from distributed.scheduler import Scheduler, TaskState, WorkerState, heartbeat_interval
from distributed.utils_comm import gather_from_workers

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic, time
from dask_ccam._compat.departures import DepartureHooks, hook_departures
from dask_ccam._compat.direct import raise_if_error
from dask_ccam._compat.holds import Hold, Holds
from dask_ccam._compat.patches import Patches
from dask_ccam._versions import SameVersion

if TYPE_CHECKING:
    from dask_ccam._compat.task_spec import GraphNode

logger = logging.getLogger("dask_ccam")

_IN_SCHEDULER = (
    "_TRANSITIONS_TABLE", "_active_graph_updates", "_instances", "idle_task_count", "queued", "unrunnable",
    "_add_to_memory(ts, ws, recommendations, client_msgs, type, typename, ...)",
    "_add_to_processing(ts, ws, stimulus_id, ...)",
    "_get_prefix_duration(prefix, ...)",
    "_task_to_msg(ts, ...)",
    "_transition(key, finish, stimulus_id, ...)",
    "_transition_no_worker_processing(key, stimulus_id)",
    "_transition_queued_processing(key, stimulus_id)",
    "_transition_waiting_processing(key, stimulus_id)",
    "_transitions(recommendations, client_msgs, worker_msgs, stimulus_id, ...)",
    "check_idle_saturated(ws, ...)",
    "decide_worker_non_rootish(ts, ...)",
    "decide_worker_rootish_queuing_disabled(ts, ...)",
    "gather(keys, serializers)",
    "get_who_has(keys)",
    "handle_worker_status_change(status, worker, stimulus_id, ...)",
    "is_rootish(ts, ...)",
    "new_task(key, spec, state, ...)",
    "request_acquire_replicas(addr, keys, stimulus_id=, ...)",
    "request_remove_replicas(addr, keys, stimulus_id=, ...)",
    "stimulus_queue_slots_maybe_opened(stimulus_id=, ...)",
    "valid_workers(ts, ...)",
)  # fmt: skip
PRIVATE_NAMES = (
    *(f"distributed.scheduler:Scheduler.{name}" for name in _IN_SCHEDULER),
    *(f"distributed.scheduler:TaskState.{name}" for name in ("_queueable", "run_id", "suspicious")),
    *(f"distributed.scheduler:WorkerState.{name}" for name in ("_network_occ", "needs_what")),
    "distributed.stealing:WorkStealing._get_thief(scheduler, ts, potential_thieves, occupancies=, ...)",
    "distributed.stealing:WorkStealing.in_flight",
    "distributed.stealing:WorkStealing.in_flight_tasks",
    "distributed.stealing:WorkStealing.move_task_request(ts, victim, thief, ...)",
    "distributed.stealing:WorkStealing.remove_key_from_stealable(ts, ...)",
    "distributed.spans:SpansSchedulerExtension.observe_tasks(tss, code, span_metadata, ...)",
)

OWNER = "dask-ccam"  # the client in whose name side tasks are wanted
UNFINISHED = frozenset({"waiting", "queued", "no-worker", "processing"})
TIED_TO_SHUFFLE = "shuffle_original_restrictions"
HOLD = Hold.FEATURE
QUEUE: Literal["queue"] = "queue"

Placement = WorkerState | Hold | Literal["queue"] | None

Failure = tuple[Any, Any]  # an exception and its traceback, serialized


class Hooks(DepartureHooks, Protocol):
    """Called from inside the scheduler's transitions and handlers. They never raise."""

    name: str  # of the annotation that carries a task's orders

    def place(self, ts: TaskState) -> Placement:
        """A worker for a ready task, a Hold, QUEUE to await a thread, or None for Dask's way.

        A task that leaves the queue cannot be kept back.
        """

    def brief(self, ts: TaskState) -> Mapping[str, Any] | None: ...

    def must_keep(self, key: Key, worker: str) -> bool: ...


def receiving_scheduler() -> Scheduler | None:
    """The scheduler that is taking in a graph on this thread, if one is."""
    receiving = (s for s in list(Scheduler._instances) if getattr(s, "_active_graph_updates", 0))
    return next((s for s in receiving if s.loop.asyncio_loop is asyncio._get_running_loop()), None)


def failure_from(error: BaseException) -> Failure:
    return pickle.dumps(error), None


def failure_of(ts: TaskState) -> Failure | None:
    """What an erred task's code raised. None if it has not erred, or only lost its worker."""
    blamed = ts.exception_blame
    return (blamed.exception, blamed.traceback) if blamed and blamed.exception_text else None


def has_run(ts: TaskState) -> bool:
    """Whether the task has ever finished."""
    return ts.nbytes >= 0


def caused_by_us(stimulus_id: str) -> bool:
    return stimulus_id.startswith(("ccam-redo", "ccam-adopt", "ccam-restart"))


def came_from_its_worker(stimulus_id: str) -> bool:
    """Whether a task is to run again because its attempt has ended in an error, or in `Reschedule`."""
    return stimulus_id.startswith(("task-erred", "reschedule", "ccam-reschedule"))


def stimulus(what: str) -> str:
    return f"ccam-{what}-{time()}"


def _store_adopted(
    state: Scheduler, key: Key, stimulus_id: str, *, worker: str, nbytes: int, type: bytes, typename: str
) -> Any:
    ts = state.tasks[key]
    ts.set_nbytes(nbytes)
    recommendations: dict[Key, Any] = {}
    client_msgs: dict[str, Any] = {}
    state._add_to_memory(
        ts, state.workers[worker], recommendations, client_msgs, type=type, typename=typename
    )
    return recommendations, client_msgs, {}


class SchedulerAdapter:
    """Hooks into a scheduler, and changes its state for the plugin."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.sidelined: frozenset[WorkerState] = frozenset()
        self.doubted: set[str] = set()  # workers to fetch from only if no other will do
        self.holds = Holds()
        self._patches = Patches()
        self._turn = 0
        self._stealing = scheduler.extensions.get("stealing")

    # Hooks

    def hook(self, hooks: Hooks, handlers: Mapping[str, Callable[..., Any]]) -> None:
        try:
            self._hook_transitions(hooks)
            self._hook_messages(hooks)
            self._hook_late_reports()
            self._hook_sidelining(hooks)
            hook_departures(self.scheduler, self._patches, hooks)
        except Exception:
            self.unhook()
            raise
        for name, handler in handlers.items():
            self._patches.put(self.scheduler.handlers, name, handler)

    def unhook(self) -> None:
        self.sideline(frozenset())
        self.holds.clear()
        self._patches.undo()

    def _hook_transitions(self, hooks: Hooks) -> None:
        s = self.scheduler
        table: dict[Any, Any] = dict(s._TRANSITIONS_TABLE)

        def start(by_dask: Callable[..., Any], _: Scheduler, key: Key, stimulus_id: str) -> Any:
            ts = s.tasks[key]
            choice = hooks.place(ts)
            if isinstance(choice, Hold):
                self.holds.add(ts, choice)
                return {key: "no-worker"} if ts.state == "waiting" else {}, {}, {}
            if self.holds.reasons:
                self.holds.discard(ts)
            if choice is None:
                return by_dask(s, key, stimulus_id)
            s.unrunnable.pop(ts, None)
            if choice == QUEUE:
                ts.state = "queued"
                s.queued.add(ts)
                return {}, {}, {}
            s.queued.discard(ts)
            return s._add_to_processing(ts, choice, stimulus_id=stimulus_id)

        for ready in ("waiting", "no-worker", "queued"):
            table[ready, "processing"] = partial(start, table[ready, "processing"])
        table["released", "memory"] = _store_adopted
        self._patches.set(s, "_TRANSITIONS_TABLE", table)

    def _hook_messages(self, hooks: Hooks) -> None:
        task_to_msg = self.scheduler._task_to_msg

        def with_orders(ts: TaskState, *args: Any, **kwargs: Any) -> dict[str, Any]:
            msg = task_to_msg(ts, *args, **kwargs)
            if (orders := hooks.brief(ts)) is not None:
                msg["annotations"] = {**msg["annotations"], hooks.name: orders}
                if self.sidelined or self.doubted:
                    msg["who_has"] = {dep.key: self.sources(dep) for dep in ts.dependencies}
            return msg

        self._patches.set(self.scheduler, "_task_to_msg", with_orders)

    def _hook_late_reports(self) -> None:
        """Dask has a worker drop a key whose earlier attempt it reports, even if it is fetching that key.

        Its reader there would wait for ever. The attempt's own result went when its task was taken away.
        """
        s, by_dask = self.scheduler, self.scheduler.stream_handlers["task-finished"]

        def finished(key: Key, worker: str, run_id: int, **message: Any) -> None:
            ts = s.tasks.get(key)
            readers = ts.waiters if ts and ts.state == "memory" and ts.run_id != run_id else None
            if not (
                readers and any(ts.processing_on and ts.processing_on.address == worker for ts in readers)
            ):
                by_dask(key=key, worker=worker, run_id=run_id, **message)

        self._patches.put(s.stream_handlers, "task-finished", finished)

    def _hook_sidelining(self, hooks: Hooks) -> None:
        s = self.scheduler
        check_idle, remove_replicas = s.check_idle_saturated, s.request_remove_replicas

        def check_idle_unless_sidelined(ws: WorkerState, *args: Any, **kwargs: Any) -> None:
            check_idle(ws, *args, **kwargs)
            if self.sidelined and ws in self.sidelined:  # so that the queue of root tasks does not feed it
                s.idle_task_count.discard(ws)

        def remove_spare_replicas(addr: str, keys: list[Key], **kwargs: Any) -> None:
            keys = [key for key in keys if not hooks.must_keep(key, addr)]
            if self.sidelined and s.workers[addr] not in self.sidelined:
                keys = [key for key in keys if len((s.tasks[key].who_has or set()) - self.sidelined) > 1]
            if keys:
                remove_replicas(addr, keys, **kwargs)

        self._patches.set(s, "check_idle_saturated", check_idle_unless_sidelined)
        self._patches.set(s, "request_remove_replicas", remove_spare_replicas)
        if self._stealing:
            get_thief = self._stealing._get_thief

            def thief_in_good_standing(
                state: Any, ts: TaskState, thieves: set[WorkerState], **kwargs: Any
            ) -> Any:
                able = thieves - self.sidelined if self.sidelined else thieves
                return get_thief(state, ts, able, **kwargs) if able else None

            self._patches.set(self._stealing, "_get_thief", thief_in_good_standing)

    # Workers

    def sideline(self, workers: frozenset[WorkerState]) -> None:
        changed, self.sidelined = workers ^ self.sidelined, workers
        for ws in changed:
            if self.scheduler.workers.get(ws.address) is ws:
                self.scheduler.check_idle_saturated(ws)
        if changed:
            self.fill_slots()

    def fill_slots(self) -> None:
        self.scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus("fill"))

    def send(self, worker: str, op: str, **fields: Any) -> None:
        if worker in self.scheduler.stream_comms:
            self.scheduler.worker_send(worker, {"op": op, **fields})

    async def ask(self, address: str, op: str, **fields: Any) -> Any:
        """Make a request of a worker or a nanny."""
        return await getattr(self.scheduler.rpc(address), op)(**fields)

    async def insist(self, address: str, op: str, **fields: Any) -> Any:
        """Ask until it answers. It may be frozen; if it is removed, the caller cancels this."""
        while True:
            try:
                return await self.ask(address, op, **fields)
            except OSError:
                await asyncio.sleep(tuning.RETRY_PAUSE)

    def some_workers(self, count: int) -> list[WorkerState]:
        """So many with a free slot, and as many others in turn, however large the cluster is."""
        workers = self.scheduler.workers.values()
        self._turn += count
        others = [workers[(self._turn + i) % len(workers)] for i in range(count)]  # type: ignore[index]
        return [*itertools.islice(self.scheduler.idle_task_count, count), *others]

    def dask_choice(self, ts: TaskState) -> WorkerState | None:
        """The worker that Dask would give a task that it does not queue."""
        s = self.scheduler
        return (
            s.decide_worker_rootish_queuing_disabled(ts)
            if s.is_rootish(ts) and not math.isfinite(s.WORKER_SATURATION)
            else s.decide_worker_non_rootish(ts)
        )

    def heartbeat_interval(self) -> float:
        return heartbeat_interval(len(self.scheduler.workers))

    async def add_plugin(self, address: str, plugin: Any) -> None:
        """Not through `register_worker_plugin`, which kills a joining worker that lacks the package."""
        op = "plugin-add" if isinstance(plugin, WorkerPlugin) else "plugin_add"
        pickled = dumps(SameVersion(plugin, "the scheduler", f"the worker {address}"))
        raise_if_error(await self.insist(address, op, plugin=pickled, name=plugin.name))

    def warn(self, message: str) -> None:
        """In the scheduler's log, and as a warning on every client."""
        logger.warning(message)
        self.scheduler.log_event("warn", {"message": dumps(message)})

    def warn_client(self, client: str, message: str) -> None:
        event = time(), {"message": dumps(message)}
        self.scheduler.client_send(client, {"op": "event", "topic": "warn", "event": event})

    async def fetch(self, who_has: Mapping[Key, list[str]], serializers: list[str] | None) -> dict[Key, Any]:
        """Those of the results that their holders deliver."""
        return (await gather_from_workers(who_has, rpc=self.scheduler.rpc, serializers=serializers))[0]

    def awaited(self, ws: WorkerState) -> Collection[TaskState]:
        """The inputs that the worker has yet to fetch."""
        return ws.needs_what

    def awaited_bytes(self, ws: WorkerState) -> float:
        """What the worker has yet to fetch for its tasks."""
        return ws._network_occ

    def available(self, ts: TaskState) -> bool:
        """Whether a worker in good standing holds the result."""
        return bool(ts.who_has) and not self.sidelined.issuperset(ts.who_has or ())

    def stranded(self, ts: TaskState) -> bool:
        """Whether only sidelined workers hold the result."""
        return bool(ts.who_has) and not self.available(ts)

    def holds_up_readers(self, ws: WorkerState) -> bool:
        """Whether it has a result that is still to be read, and that no worker in good standing has."""
        suspects = self.sidelined | {ws}
        stranded = (ts for ts in ws.has_what if suspects.issuperset(ts.who_has or ()))
        return any(waiter.state != "no-worker" for ts in stranded for waiter in ts.waiters or ())

    def eligible(self, ts: TaskState, straggler: WorkerState | None = None) -> Collection[WorkerState]:
        """The workers that the task's restrictions allow. Loose ones yield if only stragglers are left."""
        valid = self.scheduler.valid_workers(ts)
        if valid is None:
            return self.scheduler.running
        sound = (
            ws for ws in valid if not (ws is straggler or ws in self.sidelined or ws.address in self.doubted)
        )
        loose = ts.loose_restrictions and not ts.resource_restrictions
        return self.scheduler.running if loose and not any(sound) else valid

    def would_queue(self, ts: TaskState) -> bool:
        """Whether Dask holds this task back until a thread is free, which bounds memory."""
        return (
            math.isfinite(self.scheduler.WORKER_SATURATION)
            and self.scheduler.is_rootish(ts)
            and ts._queueable
        )

    def must_wait_for_slot(self, ts: TaskState) -> bool:
        """Whether every worker is full, and Dask's queue can take the task."""
        s = self.scheduler
        restricted = ts.worker_restrictions or ts.host_restrictions or ts.resource_restrictions
        full = not s.idle_task_count and not s.running <= self.sidelined
        return full and not restricted and math.isfinite(s.WORKER_SATURATION)

    def sources(self, ts: TaskState) -> list[str]:
        """Where to fetch a result from."""
        holders = ts.who_has or set()
        addresses = [ws.address for ws in holders - self.sidelined or holders]
        return [address for address in addresses if address not in self.doubted] or addresses

    def refresh_sources(self, ws: WorkerState, tasks: Iterable[TaskState]) -> None:
        if who_has := {ts.key: self.sources(ts) for ts in tasks}:
            self.send(ws.address, "refresh-who-has", who_has=who_has, stimulus_id=stimulus("refresh"))

    def copy_to(self, ws: WorkerState, *tasks: TaskState) -> None:
        keys = [ts.key for ts in tasks]
        self.scheduler.request_acquire_replicas(ws.address, keys, stimulus_id=stimulus("copy"))

    def drop_replica(self, ts: TaskState, ws: WorkerState) -> None:
        """Drop one copy of a result, unless it is the only one or a task on that worker reads it."""
        if ws in (ts.who_has or ()) and len(ts.who_has or ()) > 1 and not self._read_on(ts, ws):
            self.scheduler.remove_replica(ts, ws)
            self.send(ws.address, "free-keys", keys=[ts.key], stimulus_id=stimulus("drop"))

    def drops_replicas(self) -> bool:
        """Users who want their copies kept turn Dask's active memory manager off."""
        manager = self.scheduler.extensions.get("amm")
        return bool(manager and manager.running)

    def drop_idle_replicas(self, ts: TaskState, keep: Collection[WorkerState]) -> None:
        """Drop the copies that no task is reading, except on `keep`. Not while one is being fetched."""
        holders = ts.who_has or set()
        readers = {waiter.processing_on for waiter in ts.waiters or () if waiter.processing_on}
        if readers <= holders:
            for ws in holders.difference(readers, keep):
                self.scheduler.request_remove_replicas(ws.address, [ts.key], stimulus_id=stimulus("drop"))

    @staticmethod
    def _read_on(ts: TaskState, ws: WorkerState) -> bool:
        return any(waiter.processing_on is ws for waiter in ts.waiters or ())

    # Tasks

    def usual_seconds(self, ts: TaskState) -> float:
        return self.scheduler._get_prefix_duration(ts.prefix)

    def keep_from_thieves(self, ts: TaskState) -> None:
        if self._stealing:
            self._stealing.remove_key_from_stealable(ts)

    def ask_to_move(self, ts: TaskState, thief: WorkerState) -> bool:
        """Move a task only if its worker confirms that it has not started."""
        if not self._stealing or ts.actor or ts.resource_restrictions:
            return False
        self._stealing.move_task_request(ts, ts.processing_on, thief)
        return True

    def moving(self) -> Collection[TaskState]:
        """The tasks whose workers have been asked to give them up, and have not answered yet."""
        return self._stealing.in_flight if self._stealing else ()

    def leaving_tasks(self, ws: WorkerState) -> int:
        """How many more tasks a worker is to lose by such moves than to gain."""
        return max(0, -self._stealing.in_flight_tasks.get(ws, 0)) if self._stealing else 0

    def reorder(self, tasks: list[TaskState]) -> None:
        """Deal these tasks' own ranks out again, in the order given. None may have started."""
        ranks = sorted(ts.priority[2:] for ts in tasks if ts.priority)
        for ts, rank in zip(tasks, ranks):
            assert ts.priority
            ts.priority = (*ts.priority[:2], *rank)

    def add_tasks(
        self, tasks: Mapping[Key, GraphNode], like: TaskState | None, homes: Mapping[Key, str]
    ) -> list[TaskState]:
        """Create tasks with the priority and restrictions of `like`. `want` starts them."""
        s = self.scheduler
        priority = like.priority if like and like.priority else (0, s.generation, 0)
        created = [s.new_task(key, spec, "released") for key, spec in tasks.items() if key not in s.tasks]
        for ts in created:
            ts.priority = priority
            if like:
                ts.annotations = dict(like.annotations or {})
                ts.resource_restrictions = like.resource_restrictions
            if ts.key in homes:
                ts.worker_restrictions = {homes[ts.key]}
            elif like:
                ts.worker_restrictions, ts.host_restrictions = (
                    like.worker_restrictions,
                    like.host_restrictions,
                )
                ts.loose_restrictions = like.loose_restrictions
            if like and TIED_TO_SHUFFLE in (ts.annotations or {}):
                ts.worker_restrictions = ts.annotations.pop(TIED_TO_SHUFFLE)  # type: ignore[union-attr]
            for key in tasks[ts.key].dependencies:
                ts.add_dependency(s.tasks[key])
        # A worker whose heartbeat mentions a task without a span is shut down.
        if like and like.group.span_id:
            for ts in created:
                ts.group.span_id = like.group.span_id
        elif spans := s.extensions.get("spans"):
            spans.observe_tasks(created, code=(), span_metadata=None)
        return created

    @staticmethod
    def add_input(pin: TaskState, ts: TaskState) -> None:
        """Have a task that never runs keep one more result in memory."""
        pin.add_dependency(ts)
        ts.waiters = ts.waiters or set()
        ts.waiters.add(pin)

    def remove_inputs(self, pin: TaskState, tasks: Iterable[TaskState]) -> None:
        """Those that nothing else needs then go, as when a client releases them."""
        recommendations: dict[Key, Any] = {}
        for ts in tasks:
            for edges, end in (
                (pin.dependencies, ts),
                (pin.waiting_on, ts),
                (ts.dependents, pin),
                (ts.waiters, pin),
            ):
                if edges:
                    edges.discard(end)
            if not (ts.who_wants or ts.waiters):
                recommendations[ts.key] = "released" if ts.dependents else "forgotten"
        if pin.state == "waiting" and not pin.waiting_on:
            recommendations[pin.key] = "processing"
        self._move(recommendations, "release")

    def set_rank(self, ts: TaskState, like: TaskState) -> None:
        """Make a new task run just after `like`."""
        assert like.priority
        ts.priority = (*like.priority[:-1], like.priority[-1] + 0.5)

    def rank_before(self, ts: TaskState, others: Iterable[TaskState]) -> None:
        """Make a new task run ahead of `others`; an earlier graph's input may rank behind its readers."""
        first = min((other.priority for other in others if other.priority), default=None)
        if first and ts.priority and first <= ts.priority:
            ts.priority = (*first[:-1], first[-1] - 0.5)

    def want(self, keys: Collection[Key]) -> None:
        s = self.scheduler
        s.client_desires_keys(keys=keys, client=OWNER)
        self._move({key: "waiting" for key in keys if s.tasks[key].state == "released"}, "submit")

    def unwant(self, keys: Collection[Key]) -> None:
        if OWNER in self.scheduler.clients:
            self.scheduler.client_releases_keys(list(keys), OWNER, stimulus("release"))

    def forget(self, keys: Iterable[Key]) -> None:
        """Forget new tasks that nothing turned out to need."""
        tasks = (ts for key in keys if (ts := self.scheduler.tasks.get(key)))
        self._move({ts.key: "forgotten" for ts in tasks if not ts.dependents and not ts.who_wants}, "forget")

    def retire_owner(self) -> None:
        owner = self.scheduler.clients.get(OWNER)
        if owner and not owner.wants_what:
            del self.scheduler.clients[OWNER]

    def _move(self, recommendations: dict[Key, Any], why: str) -> None:
        if recommendations:
            stimulus_id = stimulus(why)
            self.scheduler.transitions(recommendations, stimulus_id)
            self.scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus_id)

    def redo(self, tasks: Iterable[TaskState]) -> None:
        """Release tasks. Those still needed start again and are placed anew."""
        self._move({ts.key: "released" for ts in tasks}, "redo")

    def retry_held(self, tasks: Iterable[TaskState]) -> None:
        held = sorted((ts for ts in tasks if ts.state == "no-worker"), key=lambda ts: ts.priority or ())
        self._move({ts.key: "processing" for ts in reversed(held)}, "retry")

    def retry_all_held(self) -> None:
        self.retry_held(list(self.scheduler.unrunnable))

    def excuse_held(self) -> None:
        """Keep `no-workers-timeout` from failing tasks that the plugin holds on purpose."""
        unrunnable = self.scheduler.unrunnable
        for ts in filter(self.eligible, self.holds.reasons) if self.scheduler.no_workers_timeout else ():
            del unrunnable[ts]
            unrunnable[ts] = monotonic()

    def on_last_life(self, ts: TaskState) -> bool:
        """Whether one more death of its worker would fail the task with KilledWorker."""
        return bool(ts.suspicious) and ts.suspicious >= self.scheduler.allowed_failures

    def begin_retirement(self, ws: WorkerState) -> None:
        """Have a worker start no further task, and be sent none."""
        stimulus_id = stimulus("notice")
        self.scheduler.handle_worker_status_change("closing_gracefully", ws, stimulus_id)
        self.send(ws.address, "worker-status-change", status=ws.status.name, stimulus_id=stimulus_id)

    async def remove_worker(self, ws: WorkerState) -> None:
        if ws.address in self.scheduler.workers:
            await self.scheduler.remove_worker(ws.address, stimulus_id=stimulus("fence"), close=False)

    def fail_held(self, ts: TaskState, failure: Failure) -> None:
        exception, traceback = failure
        recommendations = self.scheduler.transition(
            ts.key, "erred", stimulus("fail"), cause=ts.key, exception=exception, traceback=traceback
        )
        self._move(recommendations, "fail")

    def give_up(self, ts: TaskState) -> None:
        """Fail a held task whose worker has died, without the error that Dask would log."""
        if ts.state == "no-worker":
            self.fail_held(ts, failure_from(RuntimeError(f"the worker of {ts.key} died")))

    def fail_waiting(self, tasks: Iterable[TaskState]) -> None:
        """Fail tasks whose inputs will not be made."""
        failing = [ts for ts in tasks if ts.state == "waiting"]
        for ts in failing:
            ts.exception_blame = ts
            ts.exception, ts.traceback = failure_from(
                RuntimeError(f"an input of {ts.key} cannot be made again")
            )
        self._move({ts.key: "erred" for ts in failing}, "fail")

    def is_current(self, key: Key, worker: str, run_id: int) -> bool:
        """Whether this is the attempt that the scheduler is waiting for."""
        ts = self.scheduler.tasks.get(key)
        return bool(ts and ts.processing_on and (ts.processing_on.address, ts.run_id) == (worker, run_id))

    def adopt(self, ts: TaskState, ws: WorkerState, stored: Mapping[str, Any]) -> None:
        """Accept the value that `ws` has filed under `ts`'s key, and cancel what was computing it."""
        s, stimulus_id = self.scheduler, stimulus("adopt")
        ts.run_id = -1  # or a late word from the first attempt would make its worker a holder
        if ts.state == "memory":
            s.add_replica(ts, ws)
            return
        recommendations, _, worker_msgs = s._transition(ts.key, "released", stimulus_id)
        recommendations.pop(ts.key, None)
        worker_msgs.pop(ws.address, None)  # it would free the value just filed
        more, client_msgs, _ = s._transition(ts.key, "memory", stimulus_id, worker=ws.address, **stored)
        s._transitions(recommendations | more, client_msgs, worker_msgs, stimulus_id)
        s.send_all(client_msgs, worker_msgs)
        s.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus_id)

    def decline(self, key: Key, ws: WorkerState) -> None:
        """Deal with a value that `ws` filed under `key` after it had stopped being needed."""
        ts = self.scheduler.tasks.get(key)
        if ts and (ts.processing_on is ws or ws in (ts.who_has or ())):
            return
        if ts and ts.state == "memory" and self._read_on(ts, ws):
            self.scheduler.add_replica(ts, ws)
        else:
            self.send(ws.address, "free-keys", keys=[key], stimulus_id=stimulus("decline"))
