"""Protection's part on the scheduler."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.shuffle import ShuffleAdapter
from dask_ccam._config import read_flag, read_seconds
from dask_ccam._protect import label as labels
from dask_ccam._protect import policy
from dask_ccam._protect.backups.scheduler import Backups
from dask_ccam._protect.deaths import Deaths
from dask_ccam._protect.drains import Drains
from dask_ccam._protect.errands import Errands
from dask_ccam._protect.failures import Failures
from dask_ccam._protect.fences import Fences
from dask_ccam._protect.losses import Losses
from dask_ccam._protect.nannies import Nannies
from dask_ccam._protect.receipts import Receipts
from dask_ccam._protect.shuffles.ledgers import Ledgers
from dask_ccam._protect.shuffles.restarts import Restarts
from dask_ccam._protect.shuffles.shares import Shares
from dask_ccam._protect.shuffles.vetting import Vetting
from dask_ccam._protect.stewards import Stewards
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
    stewards: Stewards
    shares: Shares
    restarts: Restarts
    backups: Backups
    errands: Errands

    def __post_init__(self) -> None:
        self._running: list[Submission] = []
        self._used = False
        self._next_review = 0.0

    def receive(self, submission: Submission, label: str) -> None:
        if labels.is_ours(label):
            submission.whole, submission.fence_after = True, labels.fence_after(label)
            submission.blocks = labels.blocks(label)
        elif _protects_all():
            submission.whole, submission.fence_after = True, read_seconds("fence-after")
        else:
            return
        self._running.append(submission)
        if not self._used:
            self._used = True
            for address in self.scheduler.workers:
                self.worker_added(address)

    def worker_added(self, address: str) -> None:
        if self._used and (ws := self.scheduler.workers.get(address)):
            self.nannies.add(ws)
            self.stewards.add(address)

    def tick(self) -> None:
        if not self._used or (now := monotonic()) < self._next_review:
            return
        self._running = [submission for submission in self._running if submission.unfinished]
        if self._running:
            self._look_into_late_workers()
        self.shares.review(self.fences.evicted)
        self.restarts.review(self.fences.evicted)
        self.backups.review(bool(self._running))
        self.fences.review(self._running)
        self.errands.review()
        self._next_review = now + min(0.5, (monotonic() - now) / tuning.UPKEEP_SHARE)

    def _is_late(self, worker: str) -> bool:
        now, profile = monotonic(), self.profiles.workers[worker]
        owed = profile.heard < profile.asked < now - tuning.PULSE_INTERVAL
        return bool(self._running) and (
            owed or now - profile.heard > tuning.LATE_PULSES * self.agents.interval
        )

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
    nannies, stewards, backups = Nannies(*basics, losses), Stewards(*basics), Backups(*basics, plugin)
    dask, vetting = ShuffleAdapter(plugin.scheduler), Vetting(*basics, errands)
    ledgers = Ledgers(*basics, dask, stewards)
    backups.enabled = ledgers.enabled = read_flag("backups")
    shares = Shares(*basics, dask, ledgers, vetting, errands)
    restarts = Restarts(*basics, dask, rescuer, waits, errands, vetting, ledgers, shares)
    deaths = Deaths(*basics, nannies, stewards)
    fences = Fences(*basics, plugin.copies, waits, nannies, losses, restarts, errands, deaths)
    parts = nannies, fences, stewards, shares, restarts, backups, errands
    # A worker's end reaches the backups before the receipts, which stand in only for what is still needed.
    others = (
        Receipts(*basics),
        deaths,
        Drains(*basics, backups, shares),
        Failures(*basics, plugin.copies, errands),
    )
    return [ProtectExtension(*basics, *parts), *parts, *others]
