"""The coded rechunk on the scheduler: hold back each new chunk's own task, and deliver its value."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from dask.typing import Key
from distributed.scheduler import TaskState

from dask_ccam._clock import monotonic
from dask_ccam._compat.scheduler import HOLD, UNFINISHED, Failure, Placement, failure_from
from dask_ccam._protocol.marks import MarkedTask, find_marked
from dask_ccam._rechunk.plan import ChunkPlan, Detour, Source
from dask_ccam._rechunk.race import PieceRace
from dask_ccam._rechunk.sources import Sources
from dask_ccam._rechunk.spec import RechunkMark
from dask_ccam._resident.scheduler.chunks import PersistedChunk
from dask_ccam._resident.scheduler.extension import ResidentExtension
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.plugin import StragglerPlugin
from dask_ccam._scheduler.race.running import RunningRace
from dask_ccam._scheduler.tasks import TaskRecord

MAX_ERRORS = 2  # of one chunk's races, or of the plugin during one rechunk
MAX_ROUNDS = 8  # of one chunk's races, with those that dying workers ended
_FEWEST_PER_THREAD = 2
_MOST_PER_THREAD = 4
_BYTES_PER_THREAD = 64 * 2**20
_FIRST_PAUSE = 0.05  # doubled with each new plan, in case it is the cutting that silences workers


def has_room(races: int, nbytes: int, threads: int) -> bool:
    """Whether one more chunk may start. This bounds the memory of pieces, and the work that a fault voids."""
    return races < _FEWEST_PER_THREAD * threads or (
        races < _MOST_PER_THREAD * threads and nbytes < _BYTES_PER_THREAD * threads
    )


@dataclass(eq=False)
class OwedChunk:
    """A new chunk whose value is still to be delivered."""

    task: MarkedTask
    replans: int = 0
    replan_at: float = 0.0
    recomputes: bool = False  # its race waits for an old chunk, which may itself come from a rechunk
    rounds: list[Failure | None] = field(default_factory=list)  # how each race that gave nothing ended

    @property
    def sources(self) -> list[Key]:
        return [ref.key for ref in self.task.arguments[1:]]

    @property
    def failure(self) -> Failure | None:
        errors = list(filter(None, self.rounds))
        if len(errors) < MAX_ERRORS and len(self.rounds) < MAX_ROUNDS:
            return None
        message = f"{self.task.key} lost a worker or a piece in each of {len(self.rounds)} attempts"
        return errors[-1] if errors else failure_from(RuntimeError(message))


class RechunkExtension(Extension):
    """Runs a race for each new chunk, a few for each thread at a time and in the graph's order."""

    worker_modules = ("dask_ccam._rechunk.worker",)

    def __init__(self, plugin: StragglerPlugin) -> None:
        self._plugin = plugin
        self._adapter, self._side, self._races = plugin.adapter, plugin.side, plugin.races
        self._residents = plugin.extension(ResidentExtension).residents
        self._residents.rebuilder.can_wait = self._repair_can_wait
        self._serial = itertools.count()
        self._due = False
        self._reset()

    def _reset(self) -> None:
        # An owed chunk is in exactly one of the next three.
        self._owed: dict[TaskState, OwedChunk] = {}
        self._queue: list[tuple[tuple[float, ...], int, TaskState]] = []
        self._racing: set[TaskState] = set()
        self._parked: defaultdict[Key, list[TaskState]] = defaultdict(list)  # by the old chunk awaited
        self._undecodable: set[Key] = set()
        self._repair_at: dict[Key, float] = {}
        self._plugin_errors = 0
        self._epoch = self._side.new_name()

    # What the core tells and asks

    def place(self, ts: TaskState, record: TaskRecord) -> Placement:
        return HOLD if isinstance(record.mark, RechunkMark) and self._request(ts) else None

    def transition(self, ts: TaskState, record: TaskRecord, start: str, finish: str) -> None:
        if not isinstance(record.mark, RechunkMark):
            return
        if finish == "waiting" and ts in self._plugin.tasks.active:
            self._request(ts)  # it is not placed while an old chunk is lost
        elif finish not in UNFINISHED and ts in self._owed:
            self._wake()

    def rescue(self, ts: TaskState) -> bool:
        record = self._plugin.tasks.records.get(ts)
        return bool(record and isinstance(record.mark, RechunkMark) and ts.who_has and self._request(ts))

    def tick(self) -> None:
        if self._owed:
            sources = self._sources()
            self._replan(sources)
            self._unpark(sources)
            self._advance()

    def stand_down(self) -> None:
        """A new chunk's own task fetches whole old ones, so it is left to Dask only if errors go on."""
        self._plugin_errors += bool(self._owed)
        if self._plugin_errors > MAX_ERRORS:
            self._reset()
            return
        for ts, record in list(self._plugin.tasks.records.items()):
            if isinstance(record.mark, RechunkMark):
                self._plugin.tasks.protect(ts, record.submission, record.mark.terms.rescue)
        self._racing.clear()
        self._parked.clear()
        self._queue.clear()
        for ts in self._owed:
            self._enqueue(ts)

    def clear(self) -> None:
        self._reset()

    def leftovers(self) -> list[object]:
        return [*self._owed, *self._queue, *self._racing, *self._parked]

    def _repair_can_wait(self, chunk: PersistedChunk) -> bool:
        """Rebuilding a chunk reads k others. If only a rechunk reads it, that would merely compete."""
        ts, plugin = chunk.ts, self._plugin
        if chunk.key in self._parked or ts in plugin.routes.gathered:
            return False
        others = (ts.waiters or set()).difference(self._owed)
        if self._owed.keys().isdisjoint(ts.dependents) or not all(
            (side := plugin.tasks.side(other)) and side.home for other in others
        ):
            return False
        return monotonic() < self._repair_at.setdefault(chunk.key, monotonic() + chunk.owner.patience)

    # Delivering

    def _request(self, ts: TaskState) -> bool:
        if ts not in self._owed:
            if (task := find_marked(ts.run_spec)) is None:
                return False  # it was persisted in turn, and is rebuilt from its own parity
            self._owed[ts] = OwedChunk(task)
            self._enqueue(ts)
            self._wake()
        return True

    def _enqueue(self, ts: TaskState) -> None:
        heapq.heappush(self._queue, (ts.priority or (), next(self._serial), ts))

    def _wake(self) -> None:
        if not self._due:
            self._due = True
            self._plugin.defer(self._advance)

    def _sources(self) -> Sources:
        return Sources(self._residents, self._plugin.costs, self._undecodable)

    def _advance(self) -> None:
        self._due = False
        for ts in list(self._racing):
            self._collect(ts)
        busy = [self._owed[ts] for ts in self._racing if self._races.of(ts)]
        sizes = [owed.task.mark.nbytes for owed in busy if not owed.recomputes]
        races, nbytes, sources = len(sizes), sum(sizes), self._sources()
        while self._queue and has_room(races, nbytes, max(1, self._adapter.scheduler.total_nthreads)):
            owed = self._owed[ts := heapq.heappop(self._queue)[-1]]
            if not self._side.wanted_by_user(ts):
                del self._owed[ts]
            elif self._start(ts, owed, sources):
                races, nbytes = races + 1, nbytes + owed.task.mark.nbytes
        if not self._owed:
            self._reset()

    def _collect(self, ts: TaskState) -> None:
        """Deal with a chunk whose race is over."""
        running, wanted = self._races.of(ts), self._side.wanted_by_user(ts)
        if running and wanted:
            return
        if running:
            self._races.stop(running)
        if wanted and (failure := self._owed[ts].failure):
            if ts.state != "no-worker":
                return  # only a task that is held back can be failed
            self._adapter.fail_held(ts, failure)
            wanted = False
        self._racing.remove(ts)
        if wanted:
            self._enqueue(ts)
        else:
            del self._owed[ts]

    def _plan(self, owed: OwedChunk, sources: Sources) -> ChunkPlan | Key:
        """A plan, or the key of an old chunk that can be neither read nor decoded."""
        routes: list[Source | Detour] = []
        for key in owed.sources:
            if (route := sources.route(key)) is None:
                return key
            routes.append(route)
        return ChunkPlan(owed.task.arguments[0], routes, owed.task.mark.terms.dtype.itemsize, sources.budget)

    def _start(self, ts: TaskState, owed: OwedChunk, sources: Sources) -> bool:
        if not isinstance(plan := self._plan(owed, sources), ChunkPlan):
            self._parked[plan].append(ts)
            return False
        mark, tasks = owed.task.mark, self._adapter.scheduler.tasks
        owed.replan_at = monotonic() + _FIRST_PAUSE * (2 ** min(owed.replans, 12) - 1)
        owed.recomputes = any(not tasks[b.keys[0]].who_has for b in plan.bundles if not b.home)
        self._racing.add(ts)
        self._races.start(
            PieceRace(ts.key, mark, plan, self._side.new_name(), self._epoch),
            f"rechunk-{mark.terms.token[:8]} {list(mark.block)}",
            {ts: ts.key},
            on_exhausted=partial(self._exhausted, owed),
            on_refused=partial(self._refused, owed, plan),
            prepare=_free_of_resources,
        )
        return True

    def _refused(self, owed: OwedChunk, plan: ChunkPlan, target: Key) -> None:
        sources = owed.sources
        self._undecodable.update(sources[i] for i in plan.recovered)

    def _exhausted(self, owed: OwedChunk, running: RunningRace) -> None:
        self._races.stop(running)
        owed.rounds.append(running.failure)
        self._wake()

    def _replan(self, sources: Sources) -> None:
        """Stop the races that wait for a straggler, unless a new choice of blocks would too."""
        tasks, healthy = self._adapter.scheduler.tasks, sources.workers.healthy
        for ts in self._racing:
            owed, running = self._owed[ts], self._races.of(ts)
            if running is None or monotonic() < owed.replan_at:
                continue
            awaited = set()
            for key, home in running.race.homes.items():
                # A finished block may have left its home.
                holders = {ws.address for ws in tasks[key].who_has or ()} if key in tasks else set()
                if healthy.isdisjoint(holders := holders or {home}):
                    awaited |= holders
            if not awaited:
                continue
            plan = self._plan(owed, sources)
            if not isinstance(plan, ChunkPlan) or awaited - {bundle.home for bundle in plan.bundles}:
                owed.replans += 1
                self._races.stop(running)

    def _unpark(self, sources: Sources) -> None:
        for key, parked in list(self._parked.items()):
            if sources.route(key) or not all(map(self._side.wanted_by_user, parked)):
                for ts in self._parked.pop(key):
                    self._enqueue(ts)


def _free_of_resources(ts: TaskState) -> None:
    """A cut runs where its blocks are, whatever resources the user asked for the new chunk."""
    ts.resource_restrictions = None


def extension(plugin: StragglerPlugin) -> Extension:
    return RechunkExtension(plugin)
