"""Let a worker that is out for its work show that it has recovered, on work that nobody waits for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._scheduler.health import progress
from dask_ccam._scheduler.health.durations import Estimate, Work
from dask_ccam._scheduler.health.progress import Timing
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.rescue import policy


@dataclass(slots=True)
class Trial:
    """A confined run, on a suspect, of a task that another worker is running."""

    key: Key
    work: Work
    estimate: Estimate
    began: float


@dataclass(eq=False)
class Comebacks(Part):
    """Where no task can be confined, the evidence against a worker expires instead."""

    def __post_init__(self) -> None:
        self.trials: dict[str, Trial] = {}
        self._next: dict[str, float] = {}
        self._last_wanted = 0.0

    def clear(self) -> None:
        for worker in list(self.trials):
            self._end(worker)
        self._next.clear()

    def review(self) -> None:
        now = monotonic()
        if len(self.tasks.active) > len(self.trials):
            self._last_wanted = now
        suspects = {ws.address: ws for ws in self.adapter.sidelined if self.profiles.is_on_trial(ws.address)}
        self._next = {worker: moment for worker, moment in self._next.items() if moment > now}
        for worker, trial in list(self.trials.items()):
            task = self.scheduler.tasks.get(trial.key)
            began = self.agents.running(task).get(trial.key) if task else None
            trial.began = began or trial.began
            if worker not in suspects or now > self._last_wanted + tuning.LISTEN_LINGER:
                self._end(worker)
            elif now - trial.began > policy.trial_seconds(trial.estimate):
                timing = progress.overtaken(trial.began, now, trial.estimate.usual, trial.work.kind)
                self._end(worker, timing if began else None)
            else:
                self.profiles.workers[worker].renew_evidence(now)
        for worker in suspects.keys() - self.trials.keys() - self._next.keys():
            self._begin(suspects[worker], now)

    def _begin(self, ws: WorkerState, now: float) -> None:
        self._next[ws.address] = now + tuning.SLOW_TICK
        if not ((ts := self._subject(ws)) and (estimate := self.costs.estimate(ts))):
            return
        assert ts.run_spec is not None
        key = f"ccam-trial-{self.side.new_name()}"
        self.trials[ws.address] = Trial(key, self.costs.work(ts), estimate, now)
        self.side.submit(
            {key: ts.run_spec},
            [key],
            on_done=partial(self._done, ws.address),
            like=ts.key,
            homes={key: ws.address},
            repeats=ts.key,
        )

    def _subject(self, ws: WorkerState) -> TaskState | None:
        """A running task of a kind at which the worker has done badly, as it may be good at all others."""
        kinds = {timing.kind for timing in self.profiles.workers[ws.address].timings if timing.pace < 1}
        for peer in self.adapter.some_workers(tuning.SHORTLIST):
            for key in () if peer in self.adapter.sidelined else self.agents.states[peer.address].running:
                ts = self.scheduler.tasks.get(key)
                if (
                    ts
                    and (record := self.tasks.active.get(ts))
                    and record.rescue
                    and not (record.side or record.mark)
                    and self.costs.work(ts).kind in kinds
                    and self.hazards.of(ts) is None
                    and not self.hazards.identity(ts).shuffles
                    and ws in self.adapter.eligible(ts)
                ):
                    return ts
        return None

    def _done(self, worker: str, key: Key, ok: bool) -> None:
        if (trial := self.trials.get(worker)) and trial.key == key:
            now = monotonic()
            seconds = now - trial.began - tuning.FORK_ALLOWANCE
            pace = 1.0 if seconds <= trial.estimate.limit else trial.estimate.limit / seconds
            self._end(worker, Timing(trial.began, now, pace, True, trial.work.kind) if ok else None)

    def spoiled(self, worker: str, raised: bool) -> None:
        trial = self.trials[worker]
        self._end(worker, Timing(trial.began, monotonic(), 0.0, True, trial.work.kind) if raised else None)

    def _end(self, worker: str, timing: Timing | None = None) -> None:
        if timing and worker in self.profiles.workers:
            self.profiles.record_timing(worker, timing)
        # One that said nothing is not repeated before the evidence has had time to expire.
        self._next[worker] = monotonic() + (tuning.RECONSIDER if timing else tuning.LONGEST_WAIT)
        self.side.release([self.trials.pop(worker).key])
