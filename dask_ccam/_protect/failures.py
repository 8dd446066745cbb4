"""Before an error that a machine may have caused reaches the user, have another worker try the task."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._protect.errands import Errands
from dask_ccam._protocol import messages
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.health.progress import Timing
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.rescue.copies import Copies, SecondCopy
from dask_ccam._scheduler.rescue.policy import overdue
from dask_ccam._scheduler.tasks import Note, TaskRecord


@dataclass(slots=True)
class Failure:
    """The first attempt of a task that has failed so."""

    worker: str
    run_id: int
    started: float
    quick: bool
    spent_copies: int  # before it failed
    copies: int = 0  # started since; one may be cancelled for its own worker's sake


_FAILURE = Note[Failure]()


@dataclass(eq=False)
class Failures(Part, Extension):
    """The agent keeps the error, and asks again and again whether to go on doing so.

    So the task stays where it is, and if nothing better comes Dask gets the error as it was.
    """

    copies: Copies
    errands: Errands

    def __post_init__(self) -> None:
        self.handlers = {messages.FAILED: self._keep_back}
        self._in_vain: tuple[Hashable, int] | None = None  # a kind of work, and how many of it were done
        self._times_in_vain = 0

    def _keep_back(self, worker: str, key: Key, run_id: int, seconds: float) -> bool:
        self.boundary.flush()
        ts = self.scheduler.tasks.get(key)
        if not (
            ts and self.adapter.is_current(key, worker, run_id) and (record := self.tasks.active.get(ts))
        ):
            return False
        if record.side or record.is_repeating or not (record.rescue and record.submission.whole):
            return False
        return bool(self.boundary.call(self._consider, ts, record, run_id, seconds))

    def _consider(self, ts: TaskState, record: TaskRecord, run_id: int, seconds: float) -> bool:
        ws, failure = ts.processing_on, record.notes.get(_FAILURE)
        assert ws
        record.avoid |= {ws.address}
        if failure is None:
            quick = seconds < tuning.QUICK_FAILURE
            failure = Failure(ws.address, run_id, monotonic() - seconds, quick, record.failed_copies)
            self.tasks.follow(ts).notes[_FAILURE] = failure
            if ts.retries or not self._may_be_the_worker(ts, ws, seconds):
                return False
        elif failure.run_id != run_id or ts.retries:
            return False
        if self._is_tried_elsewhere(ts, record, failure):
            return True
        self.copies.cancel(ts)
        self._times_in_vain = 1 + self._times_in_vain * (self._in_vain == self._progress(ts))
        self._in_vain = self._progress(ts)
        return False

    def _progress(self, ts: TaskState) -> tuple[Hashable, int]:
        work = self.costs.work(ts)
        return work.kind, self.profiles.durations.done(work)

    def _may_be_the_worker(self, ts: TaskState, ws: WorkerState, seconds: float) -> bool:
        """Not if all of its like fail. A long task runs again for its error only if some have not."""
        progress = self._progress(ts)
        if progress == self._in_vain and self._times_in_vain >= tuning.MAX_MISHAPS:
            return False
        return (seconds < tuning.LONGEST_WAIT or progress[1] > 0) and self.copies.has_elsewhere(ts, ws)

    def _is_tried_elsewhere(self, ts: TaskState, record: TaskRecord, failure: Failure) -> bool:
        # Two workers may be broken alike, so a copy that fails at once is tried on a third.
        if record.failed_copies > failure.spent_copies and not failure.quick:
            return False
        hazard = self.hazards.of(ts)
        if hazard and hazard.kind == "write":
            if self.errands.prove(ts):
                self.adapter.redo([ts])
                self.copies.count(ts, failure.worker, f"{ts.key} failed, and starts over elsewhere")
            self._make_room(self.errands.trial_of(ts))
            return True
        if not (hazard or ts in self.copies.running) and failure.copies < tuning.MAX_MISHAPS:
            failure.copies += 1
            self.copies.start(ts, self.scheduler.workers[failure.worker], doubted=True)
        copy = self.copies.running.get(ts)
        if hazard or copy is None or self._hangs(ts, copy.elder or copy):
            return False
        return self._make_room(copy.key)

    def _hangs(self, ts: TaskState, copy: SecondCopy) -> bool:
        """An error is better than that. A copy that is only late may be long by nature."""
        estimate = self.costs.estimate(ts)
        return bool(copy.began and estimate and overdue(monotonic() - copy.began, estimate.longest))

    def _make_room(self, key: Key | None) -> bool:
        """Every thread may be taken by a task that waits like this one. False if it is not about to run."""
        task = self.scheduler.tasks.get(key) if key else None
        if task and task.processing_on and self.agents.is_hired(task.processing_on.address):
            self.adapter.send(task.processing_on.address, messages.MAKE_ROOM)
        return task is not None and task.state != "no-worker"

    def transition(self, ts: TaskState, record: TaskRecord, start: str, finish: str) -> None:
        if finish in ("memory", "erred") and (failure := record.notes.pop(_FAILURE, None)):
            elsewhere = finish == "memory" and all(ws.address != failure.worker for ws in ts.who_has or ())
            if elsewhere and failure.worker in self.profiles.workers:
                timing = Timing(failure.started, monotonic(), 0.0, True, self.costs.work(ts).kind)
                self.profiles.record_timing(failure.worker, timing)
