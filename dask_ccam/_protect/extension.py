"""Protection's part on the scheduler."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._config import read_flag, read_seconds
from dask_ccam._protect import label as labels
from dask_ccam._protect import policy
from dask_ccam._protect.errands import Errands
from dask_ccam._protect.failures import Failures
from dask_ccam._protect.fences import Fences
from dask_ccam._protect.losses import Losses
from dask_ccam._protect.nannies import Nannies
from dask_ccam._protect.shuffles import Shuffles
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.plugin import StragglerPlugin
from dask_ccam._scheduler.tasks import Submission


def _protects_all() -> bool:
    return read_flag("protect") and read_flag("enabled") and read_flag("rescue")


@dataclass(eq=False)
class ProtectExtension(Part, Extension):
    """Widens the core's care to whole graphs, and frees their writes and shuffles."""

    nannies: Nannies
    fences: Fences
    shuffles: Shuffles
    errands: Errands

    def __post_init__(self) -> None:
        self._running: list[Submission] = []
        self._used = False
        self._next_review = 0.0

    def receive(self, submission: Submission, label: str) -> None:
        if labels.is_ours(label):
            submission.whole, submission.fence_after = True, labels.fence_after(label)
        elif _protects_all():
            submission.whole, submission.fence_after = True, read_seconds("fence-after")
        else:
            return
        self._running.append(submission)
        if not self._used:
            self._used = True
            for ws in self.scheduler.workers.values():
                self.nannies.add(ws)

    def worker_added(self, address: str) -> None:
        if self._used and (ws := self.scheduler.workers.get(address)):
            self.nannies.add(ws)

    def tick(self) -> None:
        if not self._used or (now := monotonic()) < self._next_review:
            return
        self._running = [submission for submission in self._running if submission.unfinished]
        if self._running:
            self._look_into_late_workers()
        self.shuffles.review(self.fences.evicted)
        self.fences.review(self._running)
        self.errands.review()
        self._next_review = now + min(0.5, (monotonic() - now) / tuning.UPKEEP_SHARE)

    def _is_late(self, worker: str) -> bool:
        silence = monotonic() - self.profiles.workers[worker].heard
        return bool(self._running) and silence > tuning.LATE_PULSES * self.agents.interval

    def _look_into_late_workers(self) -> None:
        for worker, state in self.nannies.states.items():
            if state.hired and self.agents.states[worker].hired and self._is_late(worker):
                usual = max(map(self.adapter.usual_seconds, state.worker.processing), default=0.0)
                self.nannies.look_into(state, partial(self._is_late, worker), policy.longest_excuse(usual))

    def stand_down(self) -> None:
        self._running.clear()


def extension(plugin: StragglerPlugin) -> list[Extension]:
    if _protects_all():
        read_seconds("fence-after")  # a bad setting is reported now, not at some later job
    basics, rescuer, waits = plugin.basics, plugin.rescuer, plugin.waits
    errands, losses = Errands(*basics), Losses(*basics, plugin.permits, plugin.versions)
    shuffles, nannies = Shuffles(*basics, rescuer, waits, errands), Nannies(*basics, losses)
    fences = Fences(*basics, plugin.copies, waits, nannies, losses, shuffles, errands)
    parts = nannies, fences, shuffles, errands
    return [ProtectExtension(*basics, *parts), *parts, Failures(*basics, plugin.copies, errands)]
