"""How safe a data set is, as it is reported."""

from __future__ import annotations

from dataclasses import dataclass

from dask_ccam._resident.scheduler.layout import WorkerSets
from dask_ccam._resident.spec import host_of


@dataclass(frozen=True)
class Condition:
    """A data set's state, and how many more workers or whole hosts it can lose."""

    state: str
    spare: int
    spare_hosts: int

    def note(self, redundancy: int, workers: WorkerSets) -> str | None:
        """Why it does not survive that many hosts, if the cluster has too few."""
        if not (redundancy and workers.present) or workers.surviving(redundancy).by_host:
            return None
        return (
            f"survives losing {self._losses()}; surviving {_count(redundancy, 'host')} "
            f"takes {redundancy + 1}, and the cluster has {len(set(map(host_of, workers.present)))}"
        )

    def event(self, name: str, before: str) -> str | None:
        """What to tell of a change from that state, if anything."""
        if (
            self.state == before
            or self.state == "encoding"
            or (before, self.state) == ("encoding", "healthy")
        ):
            return None
        if self.state in ("lost", "recomputing"):
            outcome = "lost" if self.state == "lost" else "being recomputed"
            return f"{name} is {outcome}: more has failed than its redundancy covers"
        verb = {"healthy": "has been repaired", "repairing": "is being repaired", "degraded": "is degraded"}
        return f"{name} {verb[self.state]}; it survives losing {self._losses()}"

    def _losses(self) -> str:
        return f"{_count(self.spare, 'worker')} or {_count(self.spare_hosts, 'whole host')}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
