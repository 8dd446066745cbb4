"""What the parts that act on the cluster have in common, in the core and in the features."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from distributed import Scheduler
from distributed.scheduler import TaskState

from dask_ccam._compat.scheduler import SchedulerAdapter
from dask_ccam._scheduler.accounts import JobAccount
from dask_ccam._scheduler.boundary import Defer, ErrorBoundary
from dask_ccam._scheduler.costs import Costs
from dask_ccam._scheduler.effects.hazards import Hazards
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.health.agents import Agents
from dask_ccam._scheduler.health.profiles import Profiles
from dask_ccam._scheduler.history import History
from dask_ccam._scheduler.side import SideTasks
from dask_ccam._scheduler.tasks import TrackedTasks


@dataclass(eq=False)
class Part:
    """Built from `plugin.basics`, and then the other parts that it calls, as further fields."""

    scheduler: Scheduler
    adapter: SchedulerAdapter
    boundary: ErrorBoundary
    defer: Defer
    tasks: TrackedTasks
    side: SideTasks
    agents: Agents
    profiles: Profiles
    costs: Costs
    hazards: Hazards
    history: History
    extensions: Sequence[Extension]

    def job_of(self, ts: TaskState | None) -> JobAccount:
        """The account in which to enter what is done for the task."""
        return self.tasks.job_awaiting(ts) or self.history.no_job
