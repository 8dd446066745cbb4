"""How safe a data set is, as it is reported."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from dask_ccam._protocol.snapshot import ResidentRow
from dask_ccam._resident.scheduler.layout import WorkerSets
from dask_ccam._resident.spec import host_of


class DatasetStatus(TypedDict):
    """What a client is told of its data set."""

    row: ResidentRow
    attached: bool  # the scheduler holds the source, so the client need not
    placed: int  # stripes or partitions
    total: int
    bytes_by_worker: dict[str, int]
    encodings: list[str]  # those made on demand
    loss: str
    error: dict[str, Any] | None  # what a task raised, if that is the cause of the loss


@dataclass(frozen=True)
class Condition:
    """A data set's state, and how many more workers or whole hosts it can lose."""

    state: str
    spare: int
    spare_hosts: int

    def fill(self, row: ResidentRow, redundancy: int, workers: WorkerSets) -> ResidentRow:
        row["state"], row["spare"], row["spare_hosts"] = self.state, self.spare, self.spare_hosts
        if redundancy and workers.present and not workers.surviving(redundancy).by_host:
            hosts = len(set(map(host_of, workers.present)))
            row["note"] = (
                f"survives losing {self._losses()}; surviving {_count(redundancy, 'host')} "
                f"takes {redundancy + 1}, and the cluster has {hosts}"
            )
        return row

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


def domain_views(workers: WorkerSets) -> tuple[WorkerSets, WorkerSets]:
    return replace(workers, by_host=False), replace(workers, by_host=True)


def judge(
    spares: Sequence[int], redundancy: int, workers: WorkerSets, working: bool, state: str
) -> Condition:
    """`spares` are counted in the `domain_views`. `state` is given where they do not decide it."""
    spare, spare_hosts = spares
    if not state:
        enough = (spare_hosts if workers.surviving(redundancy).by_host else spare) >= redundancy
        state = "healthy" if enough else "repairing" if working else "degraded"
    return Condition(state, max(0, spare), max(0, spare_hosts))
