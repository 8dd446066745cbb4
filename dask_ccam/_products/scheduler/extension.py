"""Products on the scheduler."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from distributed.scheduler import TaskState

from dask_ccam._compat.scheduler import HOLD, UNFINISHED, Placement
from dask_ccam._products.marks import ProductMark
from dask_ccam._products.scheduler.groups import Groups
from dask_ccam._products.scheduler.rows import ProductRows
from dask_ccam._products.scheduler.streams import Streams
from dask_ccam._protocol.marks import Mark
from dask_ccam._protocol.snapshot import Snapshot
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.plugin import StragglerPlugin
from dask_ccam._scheduler.tasks import TaskRecord


@dataclass(eq=False)
class ProductExtension(Extension):
    """Gives a product's groups their parities as they start, and streams large products."""

    groups: Groups
    streams: Streams
    rows: ProductRows
    worker_modules = ("dask.array", "dask_ccam._products.coding.static", "dask_ccam._products.client.layer")

    def admit(self, submitted: Sequence[TaskState], marked: Sequence[tuple[TaskState, Mark]]) -> None:
        ours = [(ts, mark) for ts, mark in marked if isinstance(mark, ProductMark)]
        self.streams.admit(ours)
        for ts, mark in ours:
            if ts.state in UNFINISHED:
                self._needed(ts, mark)

    def _needed(self, ts: TaskState, mark: ProductMark) -> None:
        self.rows.needed(ts, mark)
        self.groups.waiting(ts, mark)

    def place(self, ts: TaskState, record: TaskRecord) -> Placement:
        mark = record.mark
        is_panel = isinstance(mark, ProductMark) and mark.primary and not record.side
        return HOLD if is_panel and self.groups.panel_ready(ts) else None

    def transition(self, ts: TaskState, record: TaskRecord, start: str, finish: str) -> None:
        if not isinstance(mark := record.mark, ProductMark) or record.side:
            return
        if finish == "waiting" and record.protected:
            self._needed(ts, mark)
        elif finish not in UNFINISHED:
            self.rows.ended(ts, mark, done=finish == "memory")
            self.groups.finished(ts, mark)
            if finish == "memory":
                self.streams.finished(ts, record)

    def describe(self, snapshot: Snapshot) -> None:
        snapshot["products"] += self.rows.all()

    def stand_down(self) -> None:
        self.groups.clear()

    def clear(self) -> None:
        self.rows.clear()

    def leftovers(self) -> list[object]:
        return [*self.groups.undecided]


def extension(plugin: StragglerPlugin) -> Extension:
    rows = ProductRows(plugin.tasks)
    groups = Groups(
        plugin.adapter, plugin.tasks, plugin.side, plugin.races, plugin.agents, plugin.profiles, plugin.costs,
        plugin.straggler_rate, rows, plugin.defer,
    )  # fmt: skip
    return ProductExtension(groups, Streams(plugin.adapter, plugin.tasks, plugin.hazards, plugin.defer), rows)
