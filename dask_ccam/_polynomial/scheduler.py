"""Maps on the scheduler."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from distributed.scheduler import TaskState

from dask_ccam._compat.scheduler import HOLD, UNFINISHED, Placement, SchedulerAdapter
from dask_ccam._polynomial.marks import MapMark, MapTask
from dask_ccam._polynomial.plan import choose_code
from dask_ccam._polynomial.race import races_of
from dask_ccam._protocol.marks import Mark, find_marked
from dask_ccam._scheduler.boundary import Defer
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.plugin import StragglerPlugin
from dask_ccam._scheduler.race.races import Races
from dask_ccam._scheduler.side import SideTasks
from dask_ccam._scheduler.tasks import Note, TaskRecord, TrackedTasks

_RACED = Note[bool]()  # so that a block which is only moved is not coded again

GroupId = tuple[str, int]


def _group_id(ts: TaskState, mark: Mark | None) -> GroupId | None:
    """None unless this is a block of a map that wants coding."""
    if isinstance(mark, MapMark) and mark.primary and mark.terms.redundancy:
        return ts.group.name, mark.group
    return None


@dataclass(eq=False)
class MapExtension(Extension):
    """Starts a group's races when its first block is ready, among those blocks that the job needs."""

    adapter: SchedulerAdapter
    tasks: TrackedTasks
    side: SideTasks
    races: Races
    defer: Defer
    _unstarted: defaultdict[GroupId, set[TaskState]] = field(default_factory=lambda: defaultdict(set))
    worker_modules = ("dask_ccam._polynomial.race",)

    def admit(self, submitted: Sequence[TaskState], marked: Sequence[tuple[TaskState, Mark]]) -> None:
        for ts, mark in marked:
            if ts.state in UNFINISHED and (group := _group_id(ts, mark)):
                self._unstarted[group].add(ts)

    def place(self, ts: TaskState, record: TaskRecord) -> Placement:
        group = _group_id(ts, record.mark)
        if group is None or ts not in self._unstarted.get(group, ()):
            return None
        self.defer(partial(self._start, group))
        return HOLD  # or the core would not know to keep it apart from its rivals

    def transition(self, ts: TaskState, record: TaskRecord, start: str, finish: str) -> None:
        if record.side or (group := _group_id(ts, record.mark)) is None:
            return
        if finish == "waiting" and record.protected and not self.races.of(ts) and _RACED not in record.notes:
            self._unstarted[group].add(ts)
        elif finish not in UNFINISHED:
            if finish != "released" or not (ts.waiters or ts.who_wants):
                record.notes.pop(_RACED, None)
            if group in self._unstarted:
                self._unstarted[group].discard(ts)
                if not self._unstarted[group]:
                    del self._unstarted[group]

    def _start(self, group: GroupId) -> None:
        blocks = self._unstarted.pop(group, set())
        specs = {ts: spec for ts in blocks if isinstance(spec := find_marked(ts.run_spec), MapTask)}
        for ts in blocks:
            self.tasks.record(ts).notes[_RACED] = True
        if specs:
            states = {ts.key: ts for ts in sorted(specs, key=lambda ts: specs[ts].mark.block)}
            plain = {key: specs[ts] for key, ts in states.items()}
            terms = next(iter(plain.values())).mark.terms
            code = choose_code(len(plain), terms.redundancy, terms)
            for race in races_of(plain, code, self.side.new_name()):
                members = {states[key]: key for key in race.targets}
                label = f"map-{terms.token[:8]} {list(plain[race.targets[0]].mark.block)}"
                # Plain blocks go first: on a calm cluster the others are then cancelled before they start.
                last = max(states.values(), key=lambda ts: ts.priority or ())
                self.races.start(race, label, members, prepare=partial(self.adapter.set_rank, like=last))
        self.adapter.retry_held(blocks)

    def stand_down(self) -> None:
        self._unstarted.clear()

    def leftovers(self) -> list[object]:
        return [*self._unstarted]


def extension(plugin: StragglerPlugin) -> Extension:
    return MapExtension(plugin.adapter, plugin.tasks, plugin.side, plugin.races, plugin.defer)
