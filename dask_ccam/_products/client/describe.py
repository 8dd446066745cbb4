"""What `explain` says of a plan."""

from __future__ import annotations

import math
from dataclasses import replace

from dask_ccam._codes import get_code
from dask_ccam._products.client.plan import Plan
from dask_ccam._protocol.summary import Summary, json_shape

_ON_DEMAND = "it starts with no parity; the scheduler adds parities where stragglers make them pay"


def describe_plan(name: str, plan: Plan) -> Summary:
    product = plan.product
    summary = Summary(
        name,
        json_shape(tuple(map(sum, product.chunks))),
        str(product.dtype),
        plan.reason,
        rewritten=True,
        rescue=plan.settings.rescue,
        panels=len(plan.panels),
        task_memory_bytes=plan.panel_memory,
    )
    if not plan.redundancy:
        return summary
    auto, parities = plan.redundancy == "auto", plan.settings.parities
    k = math.prod(plan.group_shape)
    return replace(
        _with_parity_costs(summary, plan, parities),
        reason=_ON_DEMAND if auto else f"the redundancy is {parities}",
        coded=True,
        code=plan.settings.code,
        redundancy=plan.redundancy,
        k=k,
        n=k + parities,
        losses_tolerated=0 if auto else parities,
        task_memory_bytes=plan.group_memory,
    )


def _with_parity_costs(summary: Summary, plan: Plan, parities: int) -> Summary:
    """Of this many parities in every group. Transfers are as if no task had an input on its own worker."""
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
    work = flops / product.flops
    return replace(
        summary, groups=groups, extra_work=work, extra_transfer_bytes=transfer, extra_memory_bytes=memory
    )
