"""Products on the scheduler."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from distributed.scheduler import TaskState

from dask_ccam._compat.scheduler import HOLD, UNFINISHED, Placement
from dask_ccam._products.marks import ProductMark
from dask_ccam._products.scheduler.groups import Groups
from dask_ccam._products.scheduler.rows import ProductRows
from dask_ccam._products.scheduler.sharing import Sharing
from dask_ccam._products.scheduler.streams import Streams
from dask_ccam._protocol.marks import Mark
from dask_ccam._protocol.snapshot import Snapshot
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.plugin import StragglerPlugin
from dask_ccam._scheduler.tasks import TaskRecord


@dataclass(eq=False)
class ProductExtension(Extension):
    """Gives groups their parities as they start, streams large products, and shares out late panels."""

    groups: Groups
    streams: Streams
    rows: ProductRows
    sharing: Sharing
    worker_modules = ("dask.array", "dask_ccam._products.coding.static", "dask_ccam._products.client.layer")

    def admit(self, submitted: Sequence[TaskState], marked: Sequence[tuple[TaskState, Mark]]) -> None:
        ours = [(ts, mark) for ts, mark in marked if isinstance(mark, ProductMark)]
        self.streams.admit(ours)
        for ts, mark in ours:
            if ts.state in UNFINISHED:
                self.rows.needed(ts, mark)
        self.groups.admit(submitted, ours)

    def place(self, ts: TaskState, record: TaskRecord) -> Placement:
        mark = record.mark
        is_panel = isinstance(mark, ProductMark) and mark.primary and not record.side
        return HOLD if is_panel and self.groups.panel_ready(ts) else None

    def transition(self, ts: TaskState, record: TaskRecord, start: str, finish: str) -> None:
        if start == "processing":
            self.sharing.ended(ts)
        if not isinstance(mark := record.mark, ProductMark) or record.side:
            return
        self.groups.transition(ts, record, start, finish)
        if finish == "waiting" and record.protected:
            self.rows.needed(ts, mark)
        elif finish not in UNFINISHED:
            self.rows.ended(ts, mark, done=finish == "memory")
            if finish == "memory":
                self.streams.finished(ts, record)

    def tick(self) -> None:
        self.sharing.review()

    def describe(self, snapshot: Snapshot) -> None:
        snapshot["products"] += self.rows.all()

    def stand_down(self) -> None:
        self.groups.stand_down()
        self.sharing.clear()

    def clear(self) -> None:
        self.rows.clear()

    def leftovers(self) -> list[object]:
        return [*self.groups.undecided, *self.sharing.shared]


def extension(plugin: StragglerPlugin) -> Extension:
    rows = ProductRows(plugin.tasks)
    groups = Groups(plugin.races, plugin.agents, plugin.profiles, plugin.costs, plugin.straggler_rate, rows)
    sharing = Sharing(
        plugin.adapter, plugin.tasks, plugin.side, plugin.agents, plugin.profiles, plugin.costs,
        plugin.placer, plugin.history, plugin.defer,
    )  # fmt: skip
    streams = Streams(plugin.adapter, plugin.tasks, plugin.hazards, plugin.defer)
    return ProductExtension(groups, streams, rows, sharing)
