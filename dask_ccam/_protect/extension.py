"""Protection's part on the scheduler."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.scheduler import SchedulerAdapter
from dask_ccam._config import read_flag, read_seconds
from dask_ccam._protect import label as labels
from dask_ccam._protect import policy
from dask_ccam._protect.errands import Errands
from dask_ccam._protect.fences import Fences
from dask_ccam._protect.losses import Losses
from dask_ccam._protect.nannies import Nannies
from dask_ccam._protect.shuffles import Shuffles
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.health.agents import Agents
from dask_ccam._scheduler.health.profiles import Profiles
from dask_ccam._scheduler.plugin import StragglerPlugin
from dask_ccam._scheduler.tasks import Submission


def _protects_all() -> bool:
    return read_flag("protect") and read_flag("enabled") and read_flag("rescue")


class ProtectExtension(Extension):
    """Widens the core's care to whole graphs, and frees their writes and shuffles."""

    def __init__(
        self,
        adapter: SchedulerAdapter,
        agents: Agents,
        profiles: Profiles,
        nannies: Nannies,
        fences: Fences,
        shuffles: Shuffles,
        errands: Errands,
    ) -> None:
        self._adapter, self._agents, self._profiles = adapter, agents, profiles
        self._nannies, self._fences, self._shuffles = nannies, fences, shuffles
        self._errands = errands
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
            for ws in self._adapter.scheduler.workers.values():
                self._nannies.add(ws)

    def can_unpack(self, barrier: TaskState) -> bool:
        return self._shuffles.can_unpack(barrier)

    def to_save(self, ws: WorkerState) -> Collection[TaskState]:
        return self._fences.evicted.get(ws, ())

    async def before_start(self, ts: TaskState, worker: str) -> None:
        await self._fences.before_write(ts, worker)

    def worker_added(self, address: str) -> None:
        if self._used and (ws := self._adapter.scheduler.workers.get(address)):
            self._nannies.add(ws)

    def worker_removed(self, address: str) -> None:
        self._nannies.remove(address)

    def tick(self) -> None:
        if not self._used or (now := monotonic()) < self._next_review:
            return
        self._running = [submission for submission in self._running if submission.unfinished]
        if self._running:
            self._look_into_late_workers()
        self._shuffles.review(self._fences.evicted)
        self._fences.review()
        self._errands.review()
        self._next_review = now + min(0.5, (monotonic() - now) / tuning.UPKEEP_SHARE)

    def _is_late(self, worker: str) -> bool:
        silence = monotonic() - self._profiles.workers[worker].heard
        return bool(self._running) and silence > tuning.LATE_PULSES * self._agents.interval

    def _look_into_late_workers(self) -> None:
        for worker, state in self._nannies.states.items():
            if state.hired and self._agents.states[worker].hired and self._is_late(worker):
                usual = max(map(self._adapter.usual_seconds, state.worker.processing), default=0.0)
                self._nannies.look_into(state, partial(self._is_late, worker), policy.longest_excuse(usual))

    def stand_down(self) -> None:
        self._running.clear()
        self._fences.evicted.clear()
        self._errands.clear()

    def leftovers(self) -> list[object]:
        return self._errands.leftovers()

    def close(self) -> None:
        self._shuffles.close()
        self._nannies.dismiss()


def extension(plugin: StragglerPlugin) -> Extension:
    if _protects_all():
        read_seconds("fence-after")  # a bad setting is reported now, not at some later job
    p = plugin
    errands = Errands(p.tasks, p.side, p.hazards)
    shuffles = Shuffles(
        p.adapter, p.tasks, p.agents, p.profiles, p.costs, p.hazards, p.rescuer, p.waits, p.history, errands,
        p.boundary,
    )  # fmt: skip
    losses = Losses(p.adapter, p.tasks, p.agents, p.hazards, p.permits, p.costs, p.versions, p.extensions)
    nannies = Nannies(p.adapter, p.profiles, p.boundary, lambda ws: bool(losses.writes(ws)))
    fences = Fences(
        p.adapter, p.tasks, p.agents, p.profiles, p.rescuer, p.waits, p.history, nannies, losses,
        shuffles, errands,
    )  # fmt: skip
    return ProtectExtension(p.adapter, p.agents, p.profiles, nannies, fences, shuffles, errands)
