"""What the parts of the plugin share."""

from __future__ import annotations

from collections.abc import Callable

from distributed.scheduler import Scheduler

from dask_ccam._compat.scheduler import SchedulerAdapter
from dask_ccam._scheduler.costs import Costs
from dask_ccam._scheduler.health.agents import Fleet
from dask_ccam._scheduler.health.frequency import StragglerRate
from dask_ccam._scheduler.health.profiles import Profiles
from dask_ccam._scheduler.history import History
from dask_ccam._scheduler.side import SideTasks
from dask_ccam._scheduler.tasks import Protection


class Context:
    def __init__(self, scheduler: Scheduler, defer: Callable[[Callable[[], None]], None]) -> None:
        self.scheduler = scheduler
        self.defer = defer  # runs a function once the scheduler's current transitions are over
        self.adapter = SchedulerAdapter(scheduler)
        self.profiles = Profiles()
        self.weather = StragglerRate()
        self.history = History()
        self.protection = Protection()
        self.costs = Costs(self.adapter, self.profiles)
        self.fleet = Fleet(self.adapter, self.profiles, self.history)
        self.side = SideTasks(self.adapter, defer)
