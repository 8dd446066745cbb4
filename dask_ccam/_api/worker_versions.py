"""Tell of workers that have another version of this package than their scheduler."""

from __future__ import annotations

import logging

from dask_ccam._compat.scheduler import SchedulerAdapter
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.health.agents import Agents
from dask_ccam._scheduler.plugin import StragglerPlugin
from dask_ccam._versions import VERSION, mismatch, version_in

logger = logging.getLogger(__name__)


class WorkerVersions(Extension):
    """Tells once of each other version that has made a worker refuse its agent."""

    def __init__(self, adapter: SchedulerAdapter, agents: Agents) -> None:
        self._adapter, self._agents = adapter, agents
        self._told: set[str] = set()
        self._in_use = False

    def admit_client(self) -> str | None:
        """What to tell a client that installs the plugin. One that is told nothing is warned later."""
        for version, workers in self._others().items():
            self._told.add(version)
            return _describe(version, workers)
        self._in_use = True
        return None

    def tick(self) -> None:
        others = self._others()
        for version in others.keys() - self._told:
            message = f"{_describe(version, others[version])} Such workers get none of its tasks."
            (self._adapter.warn if self._in_use else logger.info)(message)
        self._told = set(others)

    def _others(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for address in sorted(self._agents.failed):
            if version := version_in(self._agents.states[address].error):
                found.setdefault(version, []).append(address)
        return found


def _describe(version: str, workers: list[str]) -> str:
    more = f" and {len(workers) - 1} more" * (len(workers) > 1)
    return mismatch(version, f"the worker {workers[0]}{more}", VERSION, "the scheduler")


def extension(plugin: StragglerPlugin) -> list[Extension]:
    return [WorkerVersions(plugin.adapter, plugin.agents)]
