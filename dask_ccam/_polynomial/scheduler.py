"""Coded polynomial maps on the scheduler."""

from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.plugin import StragglerPlugin


def extension(plugin: StragglerPlugin) -> Extension:
    return Extension()
