"""Reorder a product with a long inner axis, so that each input is loaded, used and freed at one go."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

from distributed.scheduler import TaskState

from dask_ccam._clou.policy.grouping import inner_axis_first
from dask_ccam._graph.marks import Mark


def _sweep(panels: list[tuple[TaskState, Mark]], sums: set[TaskState]) -> list[TaskState]:
    order: dict[TaskState, None] = {}
    for panel, _ in sorted(panels, key=lambda pair: (pair[1].block[:-2], pair[1].inner, pair[1].block)):
        pending = [panel]
        while pending:
            ts = pending[-1]
            if first := [dep for dep in ts.dependencies if dep.state == "released" and dep not in order]:
                pending.extend(sorted(first, key=lambda dep: dep.priority or (), reverse=True))
                continue
            order[pending.pop()] = None
            pending.extend(d for d in ts.dependents if d in sums and all(x in order for x in d.dependencies))
    return [ts for ts in order if ts.priority]


def sweeps(marked: Iterable[tuple[TaskState, Mark]]) -> list[list[TaskState]]:
    """For each new product that gains from it, its tasks and their new ancestors in the order to run."""
    products: defaultdict[str, list[tuple[TaskState, Mark]]] = defaultdict(list)
    for ts, mark in marked:
        if ts.state == "released":
            products[mark.terms.token].append((ts, mark))
    orders = []
    for tasks in products.values():
        panels = [(ts, mark) for ts, mark in tasks if mark.role == "panel"]
        sums = {ts for ts, mark in tasks if mark.role == "sum"}
        if not sums or not panels:
            continue
        first = panels[0][1].block
        heights = {mark.block[-2]: mark.shape[-2] for _, mark in panels}
        widths = {mark.block[-1]: mark.shape[-1] for _, mark in panels}
        inner = sum(
            mark.flops / max(1, 2 * math.prod(mark.shape)) for _, mark in panels if mark.block == first
        )
        if len(heights) * len(widths) > 1 and inner_axis_first(
            sum(heights.values()), sum(widths.values()), inner
        ):
            orders.append(_sweep(panels, sums))
    return orders
