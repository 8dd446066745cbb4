"""What a plan's parities cost beyond the plain product."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dask_ccam._codes import get_code
from dask_ccam._products.client.plan import Plan


@dataclass(frozen=True)
class Costs:
    groups: int
    flops: float
    transfer_bytes: int  # at most: as if no task found any of its inputs on its own worker
    memory_bytes: int  # for each group in progress


def parity_costs(plan: Plan, parities: int) -> Costs:
    """With this many parities in every group."""
    product = plan.product
    heights, widths = product.lengths[-2:]
    depth, panel_depth = sum(product.depths), max(sum(product.depths[i] for i in p) for p in plan.panels)
    size = product.partial_dtype.itemsize
    systematic = get_code(plan.settings.code, *plan.group_shape, parities).systematic
    groups, flops, transfer, memory = 0, 0.0, 0, 0
    for group in plan.groups():
        stack = math.prod(axis[index] for axis, index in zip(product.lengths, group.stack))
        rows, columns = [heights[i] for i in group.rows], [widths[j] for j in group.columns]
        # A coded block is as large as the largest of its group.
        edges, area = stack * (max(rows) + max(columns)), stack * max(rows) * max(columns)
        inputs = stack * (sum(rows) + sum(columns)) * depth
        coded = parities if systematic else group.k + parities
        replaced = 0 if systematic else 2.0 * stack * sum(rows) * sum(columns) * depth
        groups += 1
        flops += coded * 2.0 * (area * depth + inputs) - replaced
        transfer += coded * (inputs + edges * depth + area) * size
        memory = max(memory, coded * (edges * panel_depth + area) * size)
    return Costs(groups, flops, transfer, memory)
