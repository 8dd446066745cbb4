"""The strategies that are compared, and the groups and parities that each gives a product."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dask_ccam._products.client.plan import PlannedGroup, Settings, plan
from dask_ccam._products.client.product import Operand, Product
from dask_ccam._products.scheduler.redundancy import Situation, choose_redundancy
from dask_ccam._protocol.marks import Redundancy
from dask_ccam._simulation.job import Layout
from dask_ccam._simulation.remedies import RescueRemedy, SpeculationRemedy, detection_seconds
from dask_ccam._simulation.scenario import Scenario


@dataclass(frozen=True)
class Strategy:
    """One way of dealing with stragglers."""

    redundancy: Redundancy = 0  # parities in each group
    copies: int = 0  # of every block, from the start
    remedy: SpeculationRemedy | RescueRemedy | None = None


@dataclass(frozen=True)
class StragglerEstimate:
    """What the plugin has learned of how often, and how late in a block, faults strike."""

    chance: float
    progress: float


def standard_strategies(parities: int = 2, rescue: bool = True) -> dict[str, Strategy]:
    return {
        "uncoded": Strategy(),
        "replication": Strategy(copies=1),
        "speculation": Strategy(remedy=SpeculationRemedy(0.9, 3.0)),
        "old-speculation": Strategy(remedy=SpeculationRemedy(0.75, 1.5)),
        "rescue": Strategy(remedy=RescueRemedy()),
        "fixed": Strategy(parities, remedy=RescueRemedy(rescue)),
        "adaptive": Strategy("auto", remedy=RescueRemedy(rescue)),
    }


def planned_groups(s: Scenario) -> list[PlannedGroup]:
    """The groups that the planner gives a float64 product with chunks and blocks of these sizes."""
    dtype = np.dtype(float)
    side = max(1, math.isqrt(int(s.block_bytes) // dtype.itemsize))
    inner = max(1, int(s.chunk_bytes) // dtype.itemsize // side)
    left = Operand("left", ((side,) * s.grid[0], (inner,)), dtype)
    right = Operand("right", ((inner,), (side,) * s.grid[1]), dtype)
    return list(plan(Product(left, right, dtype), Settings(redundancy=1)).groups())


def layouts(
    s: Scenario, groups: list[PlannedGroup], redundancy: Redundancy, estimate: StragglerEstimate
) -> list[Layout]:
    if redundancy != "auto":
        return [(group.rows, group.columns, redundancy) for group in groups]
    result, tasks = [], s.blocks
    for group in groups:
        situation = Situation(
            rows=len(group.rows),
            columns=len(group.columns),
            block_seconds=s.block_seconds * (1 + s.jitter),
            input_bytes=2 * s.chunk_bytes,
            block_bytes=s.block_bytes,
            bandwidth=s.bandwidth,
            threads=s.workers,
            other_tasks=tasks,
            chance=estimate.chance,
            recomputable=s.load_seconds is not None,
            detection=detection_seconds(s),
            progress=estimate.progress,
            combine_rate=s.combine_rate,
        )
        parities = choose_redundancy(situation).parities if s.workers > 1 else 0
        result.append((group.rows, group.columns, parities))
        tasks += parities
    return result
