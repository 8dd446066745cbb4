"""Maps on the scheduler."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial

from distributed.scheduler import TaskState

from dask_ccam._compat.scheduler import HOLD, Placement
from dask_ccam._polynomial.marks import MapMark, MapTask
from dask_ccam._polynomial.plan import choose_code
from dask_ccam._polynomial.race import races_of
from dask_ccam._protocol.marks import Mark, find_marked
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.plugin import StragglerPlugin
from dask_ccam._scheduler.race.groups import CodedGroups
from dask_ccam._scheduler.tasks import TaskRecord


class MapExtension(CodedGroups):
    """Starts a group's races when its first block is ready."""

    worker_modules = ("dask_ccam._polynomial.race",)

    def group_of(self, ts: TaskState, mark: Mark | None) -> Hashable | None:
        if isinstance(mark, MapMark) and mark.primary and mark.terms.redundancy:
            return ts.group.name, mark.group
        return None

    def place(self, ts: TaskState, record: TaskRecord) -> Placement:
        # It is held, or the core would not know to keep it apart from its rivals.
        return HOLD if self.undecided and self.begin(ts, ts) else None

    def start(self, blocks: list[TaskState]) -> None:
        specs = {ts: spec for ts in blocks if isinstance(spec := find_marked(ts.run_spec), MapTask)}
        if not specs:
            return
        states = {ts.key: ts for ts in sorted(specs, key=lambda ts: specs[ts].mark.block)}
        plain = {key: specs[ts] for key, ts in states.items()}
        terms = next(iter(plain.values())).mark.terms
        # Plain blocks go first: on a calm cluster the others are then cancelled before they start.
        rank = partial(self.adapter.set_rank, like=max(states.values(), key=lambda ts: ts.priority or ()))
        for race in races_of(plain, choose_code(len(plain), terms.redundancy, terms), self.side.new_name()):
            label = f"map-{terms.token[:8]} {list(plain[race.targets[0]].mark.block)}"
            self.races.start(race, label, {states[key]: key for key in race.targets}, rank)


def extension(plugin: StragglerPlugin) -> list[Extension]:
    return [MapExtension(*plugin.basics, plugin.races)]
