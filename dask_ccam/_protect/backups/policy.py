"""Which results are worth a backup, and how many losses it has to survive."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dask_ccam import _tuning as tuning


class Stake(NamedTuple):
    """The seconds behind a result, back to the nearest results that are safe."""

    depth: float  # along its longest path
    share: float  # of the work, where each input's is divided among its readers
    cone: float  # that its loss would repeat, which in a stencil grows with the square of the depth


def stake(seconds: float, inputs: Iterable[tuple[Stake, int]]) -> Stake:
    """Each input comes with the number of its readers. The inputs' own cones are taken to overlap."""
    depth = share = whole = overlap = 0.0
    for each, readers in inputs:
        depth, overlap = max(depth, each.depth), max(overlap, each.cone - each.share)
        share, whole = share + each.share / readers, whole + each.share
    return Stake(seconds + depth, seconds + share, seconds + whole + overlap)


def price(nbytes: float) -> float:
    """Of a backup, in the workers' CPU time."""
    return tuning.BACKUP_SECONDS + nbytes / tuning.BACKUP_RATE


def is_dear(at_stake: Stake, nbytes: float, threads: int, calm: float) -> bool:
    """Young's rule, for a loss every `calm` seconds, within what the workers and the scheduler can spare.

    It goes by depth, so that no path of a graph slips between its backups.
    """
    span, cost = max(at_stake.depth, at_stake.share), price(nbytes)
    affordable = span * tuning.BACKUP_PRICE >= max(cost, threads * tuning.BACKUP_BOOKKEEPING)
    return affordable and at_stake.cone * span >= 2 * cost * calm


def calm_seconds(now: float, watched_since: float, losses: Sequence[float]) -> float:
    """Between two losses, by the worst of the recent stretches. A first one is always taken to be due."""
    stretches = enumerate((*reversed(losses), watched_since), 1)
    return min((now - since) / count for count, since in stretches)


def burst(losses: Sequence[float]) -> int:
    """The most workers that have lately gone together, as far as that is covered."""
    sizes = range(tuning.MAX_BURST, 1, -1)
    together = (n for n in sizes if any(b - a < tuning.HICCUP for a, b in zip(losses, losses[n - 1 :])))
    return next(together, 1)
