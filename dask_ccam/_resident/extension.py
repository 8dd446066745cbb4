"""Resident data on the scheduler."""

from __future__ import annotations

from dask_ccam._resident.scheduler.placeholders import Placeholders
from dask_ccam._resident.scheduler.registry import ResidentRegistry
from dask_ccam._resident.steps.scheduler import StepRoutes
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.plugin import StragglerPlugin


def extension(plugin: StragglerPlugin) -> list[Extension]:
    residents = ResidentRegistry(plugin)
    placeholders = Placeholders(*plugin.basics, plugin.races, residents)
    return [residents, residents.chunks, placeholders, StepRoutes(*plugin.basics, residents)]
