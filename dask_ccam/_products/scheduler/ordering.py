"""Put a product's tasks in order, so that each input is loaded, used and freed at one go."""

from __future__ import annotations

from collections.abc import Sequence

from distributed.scheduler import TaskState

from dask_ccam._products.marks import ProductMark
from dask_ccam._products.scheduler.streaming import Sweep


def position(mark: ProductMark, sweep: Sweep) -> tuple[object, ...]:
    """Where a panel comes in its product."""
    *stack, i, j = mark.block
    places = {"inner": (mark.inner, i, j), "rows": (i, mark.inner, j), "columns": (j, mark.inner, i)}
    return stack, places[sweep]


def _add_ancestors(order: dict[TaskState, None], panel: TaskState) -> None:
    pending = [panel]
    while pending:
        ts = pending[-1]
        if first := [dep for dep in ts.dependencies if dep.state == "released" and dep not in order]:
            pending.extend(sorted(first, key=lambda dep: dep.priority or (), reverse=True))
        elif pending.pop() is not panel:
            order[ts] = None


def with_inputs_and_sums(panels: Sequence[TaskState], sums: set[TaskState], lead: int) -> list[TaskState]:
    """The panels, each `lead` panels after its new ancestors and just before the sums that it completes."""
    order: dict[TaskState, None] = {}
    for panel in panels[:lead]:
        _add_ancestors(order, panel)
    for index, panel in enumerate(panels):
        if index + lead < len(panels):
            _add_ancestors(order, panels[index + lead])
        done = [panel]
        while done:
            order[ts := done.pop()] = None
            done.extend(d for d in ts.dependents if d in sums and all(x in order for x in d.dependencies))
    return [ts for ts in order if ts.priority]
