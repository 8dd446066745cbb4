"""The scheduler plugin: its parts, its life cycle, and Dask's calls to it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._compat.scheduler import Placement, SchedulerAdapter
from dask_ccam._config import read_seconds_or_auto
from dask_ccam._protocol import messages
from dask_ccam._protocol.snapshot import Snapshot
from dask_ccam._scheduler import invariants
from dask_ccam._scheduler.boundary import ErrorBoundary
from dask_ccam._scheduler.costs import Costs
from dask_ccam._scheduler.dispatcher import Dispatcher
from dask_ccam._scheduler.effects.hazards import Hazards
from dask_ccam._scheduler.effects.permits import Permits
from dask_ccam._scheduler.effects.repeats import Repeats
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.health.agents import Agents
from dask_ccam._scheduler.health.frequency import StragglerRate
from dask_ccam._scheduler.health.profiles import Profiles
from dask_ccam._scheduler.health.rows import worker_rows
from dask_ccam._scheduler.history import History
from dask_ccam._scheduler.observer import Observer
from dask_ccam._scheduler.placement.placer import Placer
from dask_ccam._scheduler.race.races import Races
from dask_ccam._scheduler.rescue.comebacks import Comebacks
from dask_ccam._scheduler.rescue.copies import Copies
from dask_ccam._scheduler.rescue.late import LateTasks
from dask_ccam._scheduler.rescue.rescuer import Rescuer
from dask_ccam._scheduler.rescue.routes import Routes
from dask_ccam._scheduler.rescue.stacks import Stacks
from dask_ccam._scheduler.rescue.versions import Versions
from dask_ccam._scheduler.rescue.waits import Waits
from dask_ccam._scheduler.side import SideTasks
from dask_ccam._scheduler.tasks import TrackedTasks

E = TypeVar("E", bound=Extension)


class StragglerPlugin(SchedulerPlugin):
    """Builds the core's parts and the features' extensions, and hands each what it needs."""

    name = messages.NAME

    def __init__(
        self, scheduler: Scheduler, features: Iterable[Callable[[StragglerPlugin], list[Extension]]]
    ) -> None:
        self.scheduler = scheduler
        self.on_stop: list[Callable[[], None]] = []
        self._stopped = False
        self._timer: asyncio.TimerHandle | None = None
        self.extensions: list[Extension] = []

        self.history = history = History()
        self.boundary = boundary = ErrorBoundary(
            lambda error: history.note("", f"plugin error: {error!r}"), self._stand_down
        )
        self.defer = defer = boundary.defer
        self.adapter = adapter = SchedulerAdapter(scheduler)
        self.tasks = tasks = TrackedTasks()
        self.profiles = profiles = Profiles(read_seconds_or_auto("unresponsive-after"))
        self.straggler_rate = rate = StragglerRate()
        self.hazards = hazards = Hazards(tasks, self.extensions)
        self.costs = costs = Costs(adapter, profiles, hazards)
        self.agents = agents = Agents(adapter, profiles, history)
        self.side = side = SideTasks(adapter, tasks, defer)
        self.basics = basics = (
            scheduler, adapter, boundary, defer, tasks, side, agents, profiles, costs, hazards, history,
            self.extensions,
        )  # fmt: skip
        self.waits = waits = Waits()
        self.races = races = Races(*basics)
        self.placer = placer = Placer(*basics, races)
        self.repeats = repeats = Repeats(adapter, tasks, side, hazards)
        self.permits = permits = Permits(adapter, tasks, hazards, repeats, agents, boundary, self.extensions)
        self.versions = versions = Versions(*basics, races)
        self.routes = routes = Routes(*basics, versions)
        self.copies = copies = Copies(*basics, permits, versions)
        self.observer = observer = Observer(*basics, rate)
        self.rescuer = rescuer = Rescuer(*basics, permits, waits, races, placer, copies)
        late, stacks = LateTasks(*basics, rate, placer, copies, waits), Stacks(*basics, waits)
        for feature in features:
            self.extensions += feature(self)
        self._dispatcher = Dispatcher(
            *basics, races, placer, observer, copies, rescuer, late, Comebacks(*basics), stacks,
            routes, versions, permits, repeats,
        )  # fmt: skip
        agents.modules = [module for each in self.extensions for module in each.worker_modules]
        agents.handlers = {op: name for each in self.extensions for op, name in each.worker_handlers.items()}

    def extension(self, kind: type[E]) -> E:
        """That of an earlier feature, for one that builds on it."""
        return next(each for each in self.extensions if isinstance(each, kind))

    @property
    def busy(self) -> bool:
        return self._dispatcher.busy

    def attach(self) -> None:
        scheduler, guarded = self.scheduler, self.boundary.handler
        handlers: dict[str, Callable[..., Any]] = {
            "gather": self.routes.gather,
            messages.REPORT: self.snapshot,
            messages.ALIVE: guarded(self.agents.alive),
            "who_has": self.routes.who_has,
            messages.PERMIT: self.permits.request,
            messages.EFFECT: self._effect,
            messages.TAKE_DIGESTS: self.versions.take_digests,
            messages.OFFER: self._offer,
            messages.WITNESSED: guarded(self.versions.witnessed),
            messages.STUCK: self.routes.stuck,
        }
        for extension in self.extensions:
            handlers |= extension.handlers
        self.adapter.hook(self, handlers)
        # These stay for good: an unknown message would close the stream of the worker that sent it.
        scheduler.stream_handlers[messages.PULSE] = guarded(self.agents.pulse)
        scheduler.stream_handlers[messages.ADOPTED] = self._adopted
        scheduler.stream_handlers[messages.SPOILED] = guarded(self._dispatcher.spoiled)
        scheduler.stream_handlers[messages.CHANGED] = guarded(self._dispatcher.changed)
        scheduler.add_plugin(self, name=self.name)
        for address in scheduler.workers:
            self.add_worker(scheduler, address)
        self.boundary.call(self._dispatcher.admit, list(scheduler.tasks.values()), "")
        self._wake(0.0)

    def detach(self) -> None:
        """Finish running jobs as plain Dask, and leave the scheduler as it was."""
        if self._stopped:
            return
        self.boundary.call(self._stand_down)
        self._tell("clear")
        self.side.release_all()
        self._stop()
        self.adapter.retire_owner()
        self.adapter.retry_all_held()

    def _stop(self) -> None:
        self._stopped = True
        if self._timer:
            self._timer.cancel()
        for extension in reversed(self.extensions):
            self.boundary.call(extension.close)
        self.boundary.close()
        self.permits.close()
        self.agents.dismiss()
        self.adapter.unhook()
        while self.on_stop:
            self.on_stop.pop()()
        self.scheduler.remove_plugin(self.name)

    def _stand_down(self) -> None:
        self._dispatcher.stand_down()

    def _tell(self, event: str, *args: Any) -> None:
        for extension in self.extensions:
            self.boundary.call(getattr(extension, event), *args)

    def snapshot(self, block: str = "") -> Snapshot:
        """Of the cluster, or of one `with protect():` block."""
        result = self.history.snapshot(worker_rows(self.profiles), self.observer.running())
        result["waiting"] = self.waits.rows(self.tasks)
        self._tell("describe", result)
        return self.history.narrow(result, block) if block else result

    def leftovers(self) -> list[object]:
        """State that belongs to a job, of which there is none once all jobs are gone."""
        return [*self._dispatcher.leftovers(), *(item for e in self.extensions for item in e.leftovers())]

    def validate_state(self) -> None:
        """Check the plugin against the scheduler. It holds between any two callbacks, until an error."""
        if not self._stopped:
            invariants.check_records(self.scheduler, self.tasks)
            invariants.check_attempts(self.scheduler, self.tasks, self.permits, self.placer)
            invariants.check_holds(self.adapter, self.tasks, self.races)
            invariants.check_side_tasks(self.scheduler, self.tasks, self.copies, self.races)
            invariants.check_workers(self.adapter, self.agents, self.profiles)

    def _wake(self, delay: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(delay, self._tick)

    def _tick(self) -> None:
        self.boundary.call(self._dispatcher.tick)
        self._wake(tuning.TICK if self.busy else tuning.SLOW_TICK)

    # Hooks and messages

    def place(self, ts: TaskState) -> Placement:
        record = self.tasks.active.get(ts)
        place: Callable[..., Any] = self._dispatcher.place
        return self.boundary.call(place, ts, record) if record else None

    def brief(self, ts: TaskState) -> messages.Orders | None:
        record = self.tasks.active.get(ts)
        return self.boundary.call(self._dispatcher.brief, ts, record) if record else None

    def must_keep(self, key: Key, worker: str) -> bool:
        return any(self.boundary.call(each.must_keep, key, worker) for each in self.extensions)

    async def before_retirement(self, ws: WorkerState) -> None:
        try:
            for extension in self.extensions:
                await extension.before_retirement(ws)
        except Exception as error:
            self.boundary.failed(error)

    def worker_leaving(self, ws: WorkerState, expected: bool) -> list[TaskState]:
        self.boundary.flush()
        return self.boundary.call(self._dispatcher.worker_leaving, ws, expected) or []

    def last_client_leaves(self, tasks: list[TaskState], client: str) -> None:
        self.boundary.call(self._dispatcher.last_client_leaves, tasks, client)

    def _effect(self, worker: str, key: Key, run_id: int, effect: str) -> bool:
        return self.boundary.call(self.permits.effect, worker, key, run_id, effect) is not False

    def _offer(self, worker: str, source: Key, digest: int | None) -> bool:
        self.boundary.flush()
        return bool(self.boundary.call(self.copies.offer, source, digest))

    def _adopted(self, worker: str, source: Key, filed: list[tuple[Key, dict[str, Any] | None]]) -> None:
        self.boundary.flush()  # what came before this message may have made the value unwanted
        self.boundary.call(self._dispatcher.adopted, worker, source, filed)

    # Dask's plugin interface

    def update_graph(
        self, scheduler: Scheduler, *, client: str, tasks: list[Key], stimulus_id: str, **kwargs: Any
    ) -> None:
        was_busy = self.busy
        submitted = [scheduler.tasks[key] for key in tasks]
        self.boundary.call(self._dispatcher.admit, submitted, stimulus_id, client)
        if not was_busy:
            self._wake(tuning.TICK)

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        try:  # `boundary.call`, without a call for every transition
            self._dispatcher.transition(key, start, finish, kwargs)
        except Exception as error:
            self.boundary.failed(error)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if worker in scheduler.workers and worker not in self.agents.states:
            if self.history.has_departed(str(scheduler.workers[worker].name)):
                self.history.note(worker, "a new worker has joined under this name")
            self.boundary.call(self.agents.add, scheduler.workers[worker])
            self.defer(partial(self._tell, "worker_added", worker))

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self.boundary.call(self._dispatcher.worker_removed, worker)
        self._tell("worker_removed", worker)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self.defer(partial(self._tell, "client_removed", client))

    def restart(self, scheduler: Scheduler) -> None:
        self.boundary.clear()
        self.tasks.clear()
        self.boundary.call(self._stand_down)
        self._tell("clear")

    async def before_close(self) -> None:
        self._stop()
