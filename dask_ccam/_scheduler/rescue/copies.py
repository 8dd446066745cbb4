"""Second copies: each runs beside its task's first attempt, and whichever is ready first counts."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from dataclasses import dataclass, replace

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam._clock import monotonic
from dask_ccam._compat.scheduler import has_run
from dask_ccam._compat.task_spec import Task
from dask_ccam._scheduler.effects.permits import Permits
from dask_ccam._scheduler.effects.policy import SHUFFLE, Hazard
from dask_ccam._scheduler.health import progress
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.rescue.policy import Allowance
from dask_ccam._scheduler.rescue.versions import DIFFERENT, Versions
from dask_ccam._scheduler.tasks import Note, TaskRecord

RESTRICTED = Hazard("fixed", "no other worker may run it")


@dataclass(slots=True)
class SecondCopy:
    """The side task that stands in for a task which a straggler holds up."""

    key: Key
    straggler: str
    doubted: bool  # it is wanted for the first attempt's sake, whatever the verdict on the worker
    reproducible: bool
    patience: float | None = None  # the seconds that it may run, if it only tries its luck
    trial: bool = False  # it stops short of the task's write, which then starts over elsewhere
    began: float | None = None
    accepted: bool = False  # its result is being filed
    elder: SecondCopy | None = None  # one that is late, but may still finish first


@dataclass(slots=True)
class Tried:
    """What has been done for one task so far."""

    moves: int = 0
    copies: int = 0  # made while its worker was not silent
    late_copies: int = 0
    evacuated: bool = False


_TRIED = Note[Tried]()


def may_be_long_by_nature(record: TaskRecord) -> bool:
    return bool((tried := record.notes.get(_TRIED)) and tried.late_copies)


@dataclass(eq=False)
class Copies(Part):
    """Starts, cancels and accepts them. Whether one is worth its work is for the caller to say."""

    permits: Permits
    versions: Versions

    def __post_init__(self) -> None:
        self.running: dict[TaskState, SecondCopy] = {}
        self.allowance = Allowance()

    def clear(self) -> None:
        for ts in list(self.running):
            self.cancel(ts)

    def tried(self, ts: TaskState) -> Tried:
        return self.tasks.record(ts).notes.setdefault(_TRIED, Tried())

    def has_elsewhere(self, ts: TaskState, straggler: WorkerState) -> bool:
        sidelined = self.adapter.sidelined
        return any(
            ws is not straggler and ws not in sidelined and self.agents.can_run(ws.address, adopting=True)
            for ws in self.adapter.eligible(ts, straggler)
        )

    def start(
        self,
        ts: TaskState,
        ws: WorkerState,
        doubted: bool = False,
        patience: float | None = None,
        trial: bool = False,
        avoid: Iterable[str] = (),
    ) -> None:
        """Of a task that may be repeated, or that has left a receipt."""
        record = self.tasks.record(ts)
        if ts in self.running or (record.side and record.side.repeats) or record.adopt_as:
            return
        reproducible = has_run(ts) and not record.receipt and self.costs.is_reproducible(ts)
        self._submit(
            ts, SecondCopy(self._new_key(), ws.address, doubted, reproducible, patience, trial), avoid
        )

    def add_rival(self, ts: TaskState, patience: float) -> None:
        elder = self.running[ts]
        self._submit(ts, replace(elder, key=self._new_key(), patience=patience, began=None, elder=elder))

    def _new_key(self) -> Key:
        return f"ccam-rescue-{self.side.new_name()}"

    def _submit(self, ts: TaskState, copy: SecondCopy, avoid: Iterable[str] = ()) -> None:
        record = self.tasks.record(ts)
        assert ts.run_spec is not None
        self.running[ts] = copy
        self._doubt()
        elder = self.scheduler.tasks.get(copy.elder.key) if copy.elder else None
        taken = [task.processing_on.address for task in (ts, elder) if task and task.processing_on]

        def prepare(task: TaskState) -> None:
            self.tasks.record(task).avoid = record.avoid.union(taken, avoid)
            self.adapter.rank_before(task, self.tasks.active.keys() & (ts.waiters or ()))

        self.side.submit(
            {copy.key: Task(copy.key, pickle.loads, record.receipt) if record.receipt else ts.run_spec},
            [copy.key],
            on_done=lambda key, ok: self._done(ts, key, ok),
            like=ts.key,
            adopt_as=None if copy.trial else ts.key,
            identical=bool(record.receipt),
            repeats=None if record.receipt or record.side else ts.key,
            prepare=prepare,
        )

    def _find(self, ts: TaskState | None, key: Key) -> SecondCopy | None:
        copy = self.running.get(ts) if ts else None
        return next((each for each in (copy, copy and copy.elder) if each and each.key == key), None)

    def _done(self, ts: TaskState, key: Key, ok: bool) -> None:
        if not ok and self.side.wanted_by_user(ts):
            self.hazards.spoil(ts, "its second copies failed", final=False)
        if (copy := self._find(ts, key)) is None:
            return
        record = self.tasks.record(ts)
        if ok and copy.trial and record.is_preparing and not self.hazards.is_unproven(ts):
            self._win(ts, copy)
            self.adapter.redo([ts])
            self.count(ts, copy.straggler, f"{ts.key} starts over elsewhere, ahead of its write")
        self.cancel(ts)

    def reconsider(self, ts: TaskState) -> None:
        """Cancel a second copy that is no longer needed, or has not begun when its straggler is back."""
        copy = self.running.get(ts)
        if copy is None:
            return
        task = self.scheduler.tasks.get(copy.key)
        running = task and (task.state == "memory" or task.key in self.agents.running(task))
        begun = copy.accepted or copy.elder or running
        suspect = self.scheduler.workers.get(copy.straggler) in self.adapter.sidelined
        stranded = task is not None and self.adapter.stranded(task)  # its worker stopped before filing it
        wanted = self.side.wanted_by_user(ts) and (begun or suspect or copy.doubted)
        if stranded or not wanted or self._is_unsafe(ts, copy):
            self.cancel(ts)

    def _is_unsafe(self, ts: TaskState, copy: SecondCopy) -> bool:
        side, hazard = self.tasks.side(self.scheduler.tasks.get(copy.key)), self.hazards.of(ts)
        if copy.trial:
            return not (hazard and hazard.kind == "write" and self.tasks.peek(ts).is_preparing)
        return not (side and side.identical) and hazard not in (None, SHUFFLE)

    def retreat(self, ts: TaskState) -> None:
        """Cancel a task's youngest copy."""
        copy = self.running.pop(ts)
        if copy.elder:
            self.running[ts] = copy.elder
        if copy.patience and copy.began and not copy.accepted:
            self.allowance.waste(monotonic() - copy.began)
        self.side.release([copy.key])
        self._doubt()

    def cancel(self, ts: TaskState) -> None:
        while ts in self.running:
            self.retreat(ts)

    def _doubt(self) -> None:
        """A copy is not to run on, or wait for its inputs on, a worker that a copy stands in for."""
        self.adapter.doubted = {copy.straggler for copy in self.running.values() if copy.doubted}

    def offer(self, source: Key, digest: int | None) -> bool:
        """Whether a second copy's result may be filed. If so, no other attempt can count."""
        side = self.tasks.side(self.scheduler.tasks.get(source))
        ts = self.scheduler.tasks.get(side.repeats) if side and side.repeats else None
        if ts is None or (copy := self._find(ts, source)) is None:
            return False
        if copy is not self.running[ts]:
            self.retreat(ts)
        elif copy.elder:
            self.side.release([copy.elder.key])
            copy.elder = None
        # The first attempt may have finished meanwhile, or begun to write.
        if self.side.wanted_by_user(ts) and self.hazards.of(ts) in (None, SHUFFLE):
            self.tasks.record(ts).shown_pure = copy.accepted = True
            if self.versions.allow(ts, digest, copy.reproducible):
                self.permits.give_up(ts.key)
                if ts.processing_on:
                    self._win(ts, copy)
                    self.adapter.redo([ts])
                return True
            self.hazards.spoil(ts, DIFFERENT, final=True)
        self.cancel(ts)
        return False

    def _win(self, ts: TaskState, copy: SecondCopy) -> None:
        """A copy that overtakes an attempt settles that its worker is to blame, and not the task."""
        copy.accepted = True
        self.allowance.gain(copy.patience or 0.0)
        record, now, started = self.tasks.record(ts), monotonic(), self.agents.running(ts).get(ts.key)
        if not (ts.processing_on and started) or (worker := ts.processing_on.address) in record.avoid:
            return  # it has not begun, or has failed
        record.avoid |= {worker}
        elsewhere = now - copy.began if copy.began else self.costs.seconds(ts)
        explained = self.profiles.state(worker) != "healthy" and not self.profiles.is_on_trial(worker)
        if copy.patience and not explained and now - started > elsewhere:
            timing = progress.overtaken(started, now, elsewhere, self.costs.work(ts).kind)
            self.profiles.record_timing(worker, timing)

    def is_being_replaced(self, ts: TaskState) -> bool:
        return ts in self.running and self.running[ts].accepted and not self.running[ts].trial

    def overtaken(self, ts: TaskState) -> bool:
        """Whether the task's second copy has finished."""
        copy = self.scheduler.tasks.get(self.running[ts].key) if ts in self.running else None
        return self.is_being_replaced(ts) or (copy is not None and copy.state == "memory")

    def credit(self, source: TaskState, target: TaskState) -> None:
        if (copy := self._find(target, source.key)) is None:
            return
        if (side := self.tasks.side(source)) and side.identical:
            self.job_of(target).count("restored_results")
            message = f"the result of {target.key} was restored from its receipt; the task did not run again"
            self.history.note(copy.straggler, message, self.job_of(target))
        else:
            self.count(target, copy.straggler, f"a second copy of {target.key} finished first")

    def count(self, ts: TaskState, straggler: str, message: str) -> None:
        job = self.job_of(ts)
        job.count("rescued_tasks")
        self.history.note(straggler, message, job)
        if profile := self.profiles.workers.get(straggler):
            profile.rescued_tasks += 1
            if profile.state == "slow" and not self.agents.states[straggler].lost:  # the others are timed
                threads = self.scheduler.workers[straggler].nthreads
                job.count("avoided_seconds", self.costs.seconds(ts) * (1 / profile.speed - 1) / threads)
