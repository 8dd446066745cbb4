"""A bounded record of what happened, for `report()` and the dashboard."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable
from typing import Any, cast

from dask_ccam import _tuning as tuning
from dask_ccam._clock import time
from dask_ccam._protocol import snapshot
from dask_ccam._protocol.blocks import Blocks
from dask_ccam._protocol.snapshot import Event, GroupRow, JobRow, Snapshot, Span, SpanKind, WorkerRow
from dask_ccam._scheduler.accounts import Account, JobAccount

_MOST_LASTING = 20


class History:
    """The accounts of the cluster, its blocks and its jobs; and the latest races, tasks and events."""

    def __init__(self) -> None:
        self._cluster = Account()
        self.no_job = JobAccount([self._cluster])
        self.jobs: dict[int, JobAccount] = {}
        self.groups: deque[GroupRow] = deque(maxlen=tuning.HISTORY)
        self._ids = itertools.count(1)
        self._latest: dict[tuple[str, Blocks, str], JobAccount] = {}
        self._blocks: dict[str, Account] = {}
        self._departed: dict[str, str] = {}
        self._timeline: deque[tuple[str, object, SpanKind, float, float, int]]
        self._timeline = deque(maxlen=tuning.LONG_HISTORY)
        self._events: deque[Event] = deque(maxlen=tuning.HISTORY)
        self._lasting: deque[Event] = deque(maxlen=_MOST_LASTING)

    @property
    def useful_seconds(self) -> float:
        return self._cluster.totals["useful_seconds"]

    def job(self, name: str, client: str, blocks: Blocks) -> JobAccount:
        """Work of one name that a client submits without a pause, as in a loop, is one job."""
        job = self._latest.get((client, blocks, name))
        if job and job.id in self.jobs:
            state, ended = job.progress.state, job.progress.finished or 0.0
            if state == "running" or (state == "finished" and time() < ended + tuning.LISTEN_LINGER):
                return job
        above = [self._cluster, *(self._blocks.setdefault(block, Account()) for block in blocks)]
        job = self._latest[client, blocks, name] = JobAccount(above, next(self._ids), name, client)
        job.blocks, self.jobs[job.id] = blocks, job
        if len(self.jobs) > tuning.HISTORY:
            ended_first = (each for each in self.jobs.values() if not each.progress.pending)
            oldest = self.jobs.pop(next(ended_first).id)
            if self._latest.get(key := (oldest.client, oldest.blocks, oldest.name)) is oldest:
                del self._latest[key]
        while len(self._blocks) > tuning.LONG_HISTORY:
            del self._blocks[next(iter(self._blocks))]
        return job

    def count_for(self, jobs: Iterable[JobAccount], name: str, amount: float = 1) -> None:
        Account.joint([self.no_job, *jobs]).count(name, amount)

    def note(self, worker: str, message: str, job: JobAccount | None = None, lasting: bool = False) -> None:
        """A `lasting` event is not pushed out by the rescues that follow it."""
        event = Event(time=time(), worker=worker, message=message, job=job.id if job else 0, lasting=lasting)
        (self._lasting if lasting else self._events).append(event)

    def add_span(
        self, job: JobAccount, worker: str, task: object, kind: SpanKind, start: float, stop: float
    ) -> None:
        self._timeline.append((worker, task, kind, start, stop, job.id))
        job.count("useful_seconds" if kind in ("plain", "other") else "redundant_seconds", stop - start)

    def depart(self, address: str, name: str) -> None:
        self._departed[address] = name
        if len(self._departed) > tuning.HISTORY:
            del self._departed[next(iter(self._departed))]

    def has_departed(self, name: str) -> bool:
        return name in self._departed.values()

    def snapshot(self, workers: dict[str, WorkerRow], running: list[Span]) -> Snapshot:
        result = snapshot.empty()
        result.update(cast(Any, self._cluster.totals))
        result["departed"] = dict(self._departed)
        result["jobs"] = list(map(_row, self.jobs.values()))
        result["groups"] = [row.copy() for row in self.groups]
        result["timeline"] = [
            Span(worker=worker, task=str(task), kind=kind, start=start, stop=stop, running=False, job=job)
            for worker, task, kind, start, stop, job in self._timeline
        ] + running
        result["events"] = sorted([*self._events, *self._lasting], key=lambda event: event["time"])
        result["workers"] = workers
        return result

    def narrow(self, whole: Snapshot, block: str) -> Snapshot:
        """The part of a snapshot that is about one block, with what befell the workers meanwhile."""
        jobs = [row for row in whole["jobs"] if block in self.jobs[row["id"]].blocks]
        ids, totals = {row["id"] for row in jobs}, self._blocks.get(block, Account()).totals
        part: Any = snapshot.empty() | totals | {name: whole[name] for name in ("workers", "departed")}
        for name in ("waiting", "groups", "timeline", *snapshot.FEATURES_ROWS):
            part[name] = [row for row in cast(Any, whole)[name] if row["job"] in ids]
        start = min((row["started"] for row in jobs), default=whole["time"])
        end = max((row["finished"] or whole["time"] for row in jobs), default=0.0)
        part["jobs"], part["events"] = (
            jobs,
            [
                event
                for event in whole["events"]
                if event["job"] in ids
                or (not event["job"] and event["worker"] and start <= event["time"] <= end)
            ],
        )
        return part


def _row(job: JobAccount) -> JobRow:
    progress = job.progress
    return JobRow(
        id=job.id, name=job.name, state=progress.state, done=progress.done, total=progress.total,
        started=progress.started, finished=progress.finished,
        totals={name: amount for name, amount in job.totals.items() if amount},
    )  # fmt: skip
