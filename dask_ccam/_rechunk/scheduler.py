"""The coded rechunk on the scheduler: hold back each new chunk's own task, and deliver its value."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from dataclasses import dataclass

from dask.typing import Key
from distributed.scheduler import TaskState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.scheduler import HOLD, Placement
from dask_ccam._protocol.marks import find_marked
from dask_ccam._rechunk.race import OwedChunk
from dask_ccam._rechunk.sources import Sources
from dask_ccam._rechunk.spec import RechunkMark
from dask_ccam._resident.scheduler.chunks import PersistedChunk
from dask_ccam._resident.scheduler.registry import ResidentRegistry
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.plugin import StragglerPlugin
from dask_ccam._scheduler.race.delivery import Deliveries
from dask_ccam._scheduler.race.running import still_owed
from dask_ccam._scheduler.rescue.routes import Routes
from dask_ccam._scheduler.tasks import TaskRecord


def has_room(races: int, nbytes: int, threads: int) -> bool:
    """Whether one more chunk may start. This bounds the memory of pieces, and the work that a fault voids."""
    return races < tuning.FEWEST_IN_FLIGHT * threads or (
        races < tuning.MOST_IN_FLIGHT * threads and nbytes < tuning.RECHUNK_BYTES * threads
    )


@dataclass(eq=False)
class RechunkExtension(Deliveries[Sources, OwedChunk]):
    """Delivers the new chunks, a few for each thread at a time and in the graph's order."""

    residents: ResidentRegistry
    routes: Routes
    worker_modules = ("dask_ccam._rechunk.worker",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.residents.rebuilder.postpone_while(self._repair_can_wait)
        self._serial = itertools.count()
        self._due = False
        self.clear()

    def clear(self) -> None:
        super().clear()
        self._owed: set[Key] = set()  # each is open, queued or parked
        self._queue: list[tuple[tuple[float, ...], int, OwedChunk]] = []
        self._parked: defaultdict[Key, list[OwedChunk]] = defaultdict(list)  # by the old chunk awaited
        self._undecodable: set[Key] = set()
        self._repair_at: dict[Key, float] = {}
        self._plugin_errors = 0
        self._epoch = self.side.new_name()

    def view(self) -> Sources:
        return Sources(self.residents, self.costs, self._undecodable)

    def place(self, ts: TaskState, record: TaskRecord) -> Placement:
        return HOLD if isinstance(record.mark, RechunkMark) and self._request(ts) else None

    def transition(self, ts: TaskState, record: TaskRecord, start: str, finish: str) -> None:
        if finish == "waiting" and isinstance(record.mark, RechunkMark) and ts in self.tasks.active:
            self._request(ts)  # it is not placed while an old chunk is lost

    def rescue(self, ts: TaskState) -> bool:
        return bool(isinstance(self.tasks.peek(ts).mark, RechunkMark) and ts.who_has and self._request(ts))

    def tick(self) -> None:
        if self._owed:
            super().tick()
            self._unpark()
            self._advance()

    def ended(self, chunk: OwedChunk) -> None:
        if chunk.awaited is None:
            self._owed.remove(chunk.key)
        else:
            self._parked[chunk.awaited].append(chunk)
        self._wake()

    def stand_down(self) -> None:
        """A new chunk's own task fetches whole old ones, so it is left to Dask only if errors go on."""
        self._plugin_errors += bool(self._owed)
        if self._plugin_errors > tuning.MAX_ERRORS:
            self.clear()
            return
        for ts, record in list(self.tasks.records.items()):
            if isinstance(record.mark, RechunkMark):
                self.tasks.protect(ts, record.submission, record.mark.terms.rescue)

    def leftovers(self) -> list[object]:
        return [*self._owed, *self.open, *self._queue, *self._parked]

    def _repair_can_wait(self, chunk: PersistedChunk) -> bool:
        """Rebuilding a chunk reads k others. If only a rechunk reads it, that would merely compete."""
        ts = chunk.ts
        if chunk.key in self._parked or ts in self.routes.gathered:
            return False
        others = (waiter for waiter in ts.waiters or () if waiter.key not in self._owed)
        if self._owed.isdisjoint(dependent.key for dependent in ts.dependents) or not all(
            (side := self.tasks.side(other)) and side.home for other in others
        ):
            return False
        return monotonic() < self._repair_at.setdefault(chunk.key, monotonic() + chunk.owner.context.patience)

    def _request(self, ts: TaskState) -> bool:
        if ts.key not in self._owed:
            if (task := find_marked(ts.run_spec)) is None:
                return False  # it was persisted in turn, and is rebuilt from its own parity
            self._owed.add(ts.key)
            self._enqueue(OwedChunk(ts.key, task, ts.priority or (), self._epoch, self._undecodable))
            self._wake()
        return True

    def _enqueue(self, chunk: OwedChunk) -> None:
        chunk.awaited = None
        heapq.heappush(self._queue, (chunk.priority, next(self._serial), chunk))

    def _wake(self) -> None:
        if not self._due:
            self._due = True
            self.defer(self._advance)

    def _advance(self) -> None:
        self._due = False
        sizes = [chunk.nbytes for chunk in self.open.values() if not chunk.recomputes]
        races, nbytes, sources = len(sizes), sum(sizes), self.view()
        while self._queue and has_room(races, nbytes, max(1, self.scheduler.total_nthreads)):
            self.deliver_now(chunk := heapq.heappop(self._queue)[-1], sources)
            if chunk.is_racing:
                races, nbytes = races + 1, nbytes + chunk.nbytes
        if not self._owed:
            self.clear()

    def _unpark(self) -> None:
        sources = self.view()
        for key, parked in list(self._parked.items()):
            if sources.route(key) or len(still_owed(self.side, (c.key for c in parked))) < len(parked):
                for chunk in self._parked.pop(key):
                    self._enqueue(chunk)


def extension(plugin: StragglerPlugin) -> list[Extension]:
    return [RechunkExtension(*plugin.basics, plugin.races, plugin.extension(ResidentRegistry), plugin.routes)]
