"""Products on the scheduler: stream large ones, give groups their parities, and share out late panels."""

from __future__ import annotations

from dask_ccam._products.scheduler.groups import Groups
from dask_ccam._products.scheduler.rows import ProductRows
from dask_ccam._products.scheduler.sharing import Sharing
from dask_ccam._products.scheduler.streams import Streams
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.plugin import StragglerPlugin


def extension(plugin: StragglerPlugin) -> list[Extension]:
    rows = ProductRows(plugin.tasks)
    groups = Groups(*plugin.basics, plugin.races, plugin.straggler_rate, rows)
    return [Streams(*plugin.basics), rows, groups, Sharing(*plugin.basics, plugin.races, plugin.placer)]
