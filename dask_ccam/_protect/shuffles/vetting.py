"""Show that a shuffle's transfers can run again harmlessly, while their first worker lives."""

from __future__ import annotations

from dataclasses import dataclass

from distributed.scheduler import TaskState

from dask_ccam._protect.errands import Errands
from dask_ccam._scheduler.effects.hazards import sends_shards
from dask_ccam._scheduler.effects.policy import Hazard
from dask_ccam._scheduler.part import Part


@dataclass(frozen=True, slots=True)
class Obstacle:
    """What stands in the way."""

    reason: str
    lasting: bool = False


_AGAIN = Obstacle("the shuffle's inputs are being computed again")


def for_good(reason: str) -> Obstacle:
    return Obstacle(f"the shuffle cannot restart: {reason}", lasting=True)


@dataclass(eq=False)
class Vetting(Part):
    """Has the user's code before them run again under confinement, since sending cannot be undone."""

    errands: Errands

    def obstacle(self, transfers: list[TaskState], partly_read: bool) -> Obstacle | None:
        """Once some outputs are `partly_read`, the others must come from the same rows."""
        if isinstance(redo := self.costs.redo(transfers, through_shuffles=True), Hazard):
            return for_good(redo.reason)
        obstacle, is_doubtful = None, self.hazards.is_doubtful
        for ts in self.costs.lineage(transfers, stop=lambda ts: is_doubtful(ts) and not sends_shards(ts)):
            name = self.hazards.identity(ts).unknown
            if partly_read and any(map(self.hazards.has_differed, (ts, *ts.dependencies))):
                return for_good(f"an input of {ts.key} has come out differently, and some outputs are read")
            for dep in filter(self.errands.is_kept, ts.dependencies):
                self.errands.keep(dep)
                obstacle = obstacle if self.adapter.available(dep) else _AGAIN
            if not is_doubtful(ts):
                continue
            if not sends_shards(ts):
                self.errands.keep(ts)
                obstacle = _AGAIN
            elif partly_read and name:
                return for_good(f"{name} may not give the same rows again, and some outputs are read")
            elif not self.errands.prove(ts):
                obstacle = Obstacle(f"{name} is being tried under confinement")
        return obstacle
