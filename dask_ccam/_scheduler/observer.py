"""Turn finished and cancelled tasks into profiles, estimates and the timeline."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from distributed.scheduler import TaskState

from dask_ccam._clock import monotonic, time
from dask_ccam._compat.scheduler import UNFINISHED
from dask_ccam._protocol.snapshot import Span, SpanKind
from dask_ccam._scheduler.accounts import JobAccount
from dask_ccam._scheduler.health.frequency import StragglerRate
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.race.races import RACE
from dask_ccam._scheduler.rescue.copies import may_be_long_by_nature
from dask_ccam._scheduler.tasks import TaskRecord

_KINDS: dict[str, SpanKind] = {"encode": "parity", "parity": "parity", "decode": "decode", "help": "rescued"}

Interval = tuple[float, float]


def ending(ts: TaskState, state: str) -> str:
    """The state in which a task has ended. Empty if it is only released to be moved, or to adopt a result."""
    if state == "released" and ts.exception_blame:  # on its way to the error of one of its inputs
        return "erred"
    return "" if state in UNFINISHED or (state == "released" and (ts.waiters or ts.who_wants)) else state


def computing(startstops: Iterable[Mapping[str, Any]]) -> Interval | None:
    span = None
    for entry in startstops:
        if entry["action"] == "compute":
            span = entry["start"], entry["stop"]
    return span


@dataclass(eq=False)
class Observer(Part):
    """Learns from each tracked task as it leaves its worker."""

    straggler_rate: StragglerRate

    def _kind(self, ts: TaskState, record: TaskRecord) -> SpanKind:
        side, running = record.side, record.notes.get(RACE)
        if record.mark and record.mark.role == "decode":
            return "decode"
        if side and side.adopt_as:
            return "rescued"
        if record.mark is None:
            return "parity" if side else "other"  # storing redundancy is no work of the user's
        if running and side and side.home and running.blocks.index(running.members[ts]) < running.race.k:
            return "plain"  # the first k blocks that the workers keep are the work that had to be done anyway
        return _KINDS.get(record.mark.role, "parity" if side and not side.home else "plain")

    def _payer(self, ts: TaskState) -> JobAccount:
        return self.tasks.job_of(ts) or self.history.no_job

    def keep_account(self, ts: TaskState, record: TaskRecord, state: str) -> None:
        """Of a job's progress and memory. A task that has been done stays so, even if its result is lost."""
        if side := record.side:
            nbytes = max(0, ts.nbytes) * (state == "memory")
            if nbytes != side.nbytes:
                self._payer(ts).hold(nbytes - side.nbytes)
                side.nbytes = nbytes
        elif state == "waiting":
            job = record.submission.job
            if job and job is not record.counted_in and not record.owed:
                record.counted_in, record.owed = job, "result" if ts.who_wants else "step"
                job.progress.add()
        elif record.owed and record.counted_in and (end := ending(ts, state)):
            record.counted_in.progress.settle(end, record.owed == "result")
            record.owed = ""
            if state != "memory":
                record.counted_in = None

    def finished(self, ts: TaskState, record: TaskRecord, worker: str, span: Interval, steered: bool) -> None:
        mark, seconds = record.mark, span[1] - span[0]
        self.history.add_span(self._payer(ts), worker, ts.key, self._kind(ts, record), *span)
        # The plugin's own tasks are no user's like, and a confined run takes longer.
        if (
            (mark or not (record.side or record.is_repeating))
            and not steered
            and worker in self.profiles.workers
        ):
            self.costs.learn(ts, mark, worker, seconds, own_fault=may_be_long_by_nature(record))
        self._learn_rate(record, record.hit)

    def interrupted(self, ts: TaskState, record: TaskRecord, worker: str) -> None:
        """A task has been taken off its worker, or the worker has died."""
        agent = self.agents.states.get(worker)
        if agent:
            agent.ghosts.add(ts.key)
            self.agents.alike = False
        if agent and (since := agent.running.pop(ts.key, None)) is not None:
            elapsed = monotonic() - since
            agent.clogs.append(max(self.costs.seconds(ts) - elapsed, self.agents.interval))
            self.history.add_span(self._payer(ts), worker, ts.key, "cancelled", time() - elapsed, time())
        if record.hit or self.profiles.state(worker) != "healthy" or worker not in self.scheduler.workers:
            self._learn_rate(record, True)

    def _learn_rate(self, record: TaskRecord, hit: bool) -> None:
        if record.mark and record.mark.primary:
            self.straggler_rate.record(monotonic(), hit, record.progress)

    def running(self) -> list[Span]:
        now, clock = time(), monotonic()
        return [
            Span(
                worker=address, task=str(key), kind=self._kind(ts, self.tasks.active[ts]),
                start=now - (clock - since), stop=now, running=True, job=self._payer(ts).id,
            )
            for address, agent in self.agents.states.items()
            for key, since in agent.running.items()
            if (ts := self.scheduler.tasks.get(key)) in self.tasks.active
        ]  # fmt: skip
