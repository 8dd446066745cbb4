"""What the parts of the plugin share."""

from __future__ import annotations

from collections.abc import Callable

from distributed.scheduler import Scheduler

from dask_ccam._clou.adapters.scheduler import SchedulerAdapter
from dask_ccam._clou.costs import Costs
from dask_ccam._clou.fleet import Fleet
from dask_ccam._clou.history import History
from dask_ccam._clou.policy.profiles import Profiles
from dask_ccam._clou.policy.redundancy import Weather
from dask_ccam._clou.protection import Protection
from dask_ccam._clou.side import SideTasks


class Context:
    def __init__(self, scheduler: Scheduler, defer: Callable[[Callable[[], None]], None]) -> None:
        self.scheduler = scheduler
        self.defer = defer  # runs a function once the scheduler's current transitions are over
        self.adapter = SchedulerAdapter(scheduler)
        self.profiles = Profiles()
        self.weather = Weather()
        self.history = History()
        self.protection = Protection()
        self.costs = Costs(self.adapter, self.profiles)
        self.fleet = Fleet(self.adapter, self.profiles, self.history)
        self.side = SideTasks(self.adapter, defer)
