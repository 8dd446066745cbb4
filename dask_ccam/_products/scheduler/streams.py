"""Keep a large product's memory near the size of one operand.

Its panels run in a fixed sweep and wait in Dask's queue for a free thread, and copies of its inputs are
dropped once they have been read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from distributed.scheduler import TaskState, WorkerState

from dask_ccam._products.marks import ProductMark, find_product_task
from dask_ccam._products.scheduler import ordering
from dask_ccam._products.scheduler import streaming as policy
from dask_ccam._products.scheduler.streaming import Sweep
from dask_ccam._protocol.marks import Mark
from dask_ccam._scheduler.costs import recomputable
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.tasks import Note, TaskRecord

Marked = list[tuple[TaskState, ProductMark]]


@dataclass(frozen=True)
class Stream:
    """The order of one streamed product."""

    sweep: Sweep
    panels_per_step: int


_STREAM = Note[Stream]()  # of a panel


def _best_holders(chunk: TaskState, last_reader: WorkerState) -> list[WorkerState]:
    """A chunk's last reader is likely to read it next. One with no readers left stays where there is room."""
    readers = {waiter.processing_on for waiter in chunk.waiters or ()}
    return sorted(
        chunk.who_has or (),
        key=lambda ws: (ws not in readers, ws is not last_reader or not chunk.waiters, ws.nbytes, ws.address),
    )


class Streams(Part, Extension):
    """Orders a product's panels, has large ones queued, and drops copies that they have read."""

    def admit(self, submitted: Sequence[TaskState], marked: Sequence[tuple[TaskState, Mark]]) -> None:
        products: defaultdict[str, Marked] = defaultdict(list)
        for ts, mark in marked:
            if isinstance(mark, ProductMark) and ts.state == "released":
                products[mark.terms.token].append((ts, mark))
        for tasks in products.values():
            if panels := [(ts, mark) for ts, mark in tasks if mark.role == "panel"]:
                self._arrange(panels, {ts for ts, mark in tasks if mark.role == "sum"})

    def _arrange(self, panels: Marked, sums: set[TaskState]) -> None:
        first, threads = panels[0][1], self.scheduler.total_nthreads
        heights = {mark.block[-2]: mark.shape[-2] for _, mark in panels}
        widths = {mark.block[-1]: mark.shape[-1] for _, mark in panels}
        if len(heights) * len(widths) == 1:
            return
        depths = [mark.depth for _, mark in panels if mark.block == first.block]
        sweep = policy.sweep(sum(heights.values()), sum(widths.values()), sum(depths) if sums else 0)
        # A promised parity reads a whole group's rows and columns, so those products keep Dask's order.
        streamed = first.terms.redundancy in ("auto", 0) and policy.worth_streaming(
            len(panels), max(mark.input_bytes for _, mark in panels), threads
        )
        if streamed or sweep == "inner":
            order = [ts for ts, mark in sorted(panels, key=lambda pair: ordering.position(pair[1], sweep))]
            self.adapter.reorder(ordering.with_inputs_and_sums(order, sums, 2 * threads * streamed))
        if streamed:
            stream = Stream(sweep, len(depths) * len(heights if sweep == "columns" else widths))
            for ts, _ in panels:
                record = self.tasks.record(ts)
                record.queues, record.notes[_STREAM] = True, stream

    def transition(self, ts: TaskState, record: TaskRecord, start: str, finish: str) -> None:
        if finish == "memory" and record.queues and ts.who_has:
            self.defer(
                partial(self._trim, ts, min(ts.who_has, key=lambda ws: ws.address), record.notes[_STREAM])
            )

    def _trim(self, panel: TaskState, worker: WorkerState, stream: Stream) -> None:
        """Drop the copies of a finished panel's inputs that nobody is about to read."""
        spec = find_product_task(panel.run_spec)
        if spec is None or self.adapter.sidelined or not self.adapter.drops_replicas():
            return
        lefts, rights = spec.operand_keys()
        staying = {"inner": [], "rows": rights, "columns": lefts}[stream.sweep]
        for dep in panel.dependencies:
            wanted = policy.copies(len(self.scheduler.running), stream.panels_per_step) if dep.waiters else 1
            if len(dep.who_has or ()) <= wanted or (dep.waiters and dep.key not in staying):
                continue
            if self.hazards.of(dep) is None and recomputable(dep):
                self.adapter.drop_idle_replicas(dep, keep=_best_holders(dep, worker)[:wanted])
