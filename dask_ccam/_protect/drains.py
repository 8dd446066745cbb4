"""Empty a worker that has had notice, or that retires from a shuffle."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._config import read_seconds
from dask_ccam._protect.backups.scheduler import Backups
from dask_ccam._protect.shuffles.shares import Shares
from dask_ccam._protect.signals import NOTICE
from dask_ccam._protect.worker import UNSTARTED
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part


@dataclass(eq=False)
class Drain:
    """One worker's last seconds."""

    deadline: float
    copies: dict[TaskState, tuple[WorkerState, float]] = field(default_factory=dict)  # to whom, and when
    emptying: asyncio.Future[None] = field(init=False)


@dataclass(eq=False)
class Drains(Part, Extension):
    """The worker ends itself once it is told that it may, so no task starts over beside its first attempt."""

    backups: Backups
    shares: Shares

    def __post_init__(self) -> None:
        self.handlers = {NOTICE: self._notice}
        self._drains: dict[WorkerState, Drain] = {}

    async def _notice(self, worker: str, seconds: float) -> bool:
        """Whether all of its tasks have ended."""
        if ws := self.scheduler.workers.get(worker):
            await self._drain(ws, seconds, "has had notice")
        return not (ws and ws.processing)

    async def before_retirement(self, ws: WorkerState) -> None:
        if self.shares.relies_on(ws) and (seconds := read_seconds("notice")):
            await self._drain(ws, seconds, "retires from a shuffle")

    async def _drain(self, ws: WorkerState, seconds: float, why: str) -> None:
        if ws not in self._drains:
            self.history.note(ws.address, f"{why}, and hands over its work")
            self.adapter.begin_retirement(ws)
            drain = self._drains[ws] = Drain(monotonic() + seconds)
            drain.emptying = asyncio.ensure_future(self._empty(ws, drain))
        await asyncio.wait([self._drains[ws].emptying])

    async def _empty(self, ws: WorkerState, drain: Drain) -> None:
        with contextlib.suppress(Exception):  # its time is up, or it has gone
            async with asyncio.timeout(drain.deadline - monotonic()):
                while True:
                    unstarted, began = await self.adapter.ask(ws.address, UNSTARTED), monotonic()
                    if not self.boundary.call(self._advance, ws, drain, unstarted):
                        return
                    await asyncio.sleep(max(tuning.TICK, (monotonic() - began) / tuning.REVIEW_SHARE))

    def _advance(self, ws: WorkerState, drain: Drain, unstarted: list[Key]) -> bool:
        """Whether anything is still worth waiting for."""
        self.boundary.flush()
        self.adapter.redo(
            [ts for ts in map(self.scheduler.tasks.get, unstarted) if ts and ts in ws.processing]
        )
        left = drain.deadline - monotonic()
        working = any(self._may_finish(ts, left) for ts in ws.processing)
        if not (heirs := self.scheduler.running - self.adapter.sidelined):
            return working
        return self._hand_over(ws, drain, heirs) or working or self.shares.relies_on(ws)

    def _may_finish(self, ts: TaskState, seconds: float) -> bool:
        """One that cannot is sooner done elsewhere. But one with effects is given every chance."""
        since = self.agents.running(ts).get(ts.key)
        if self.tasks.side(ts) and not self.tasks.peek(ts).adopt_as:
            return False
        if since is None or (estimate := self.costs.estimate(ts)) is None or self.hazards.of(ts):
            return True
        return estimate.usual - (monotonic() - since) < seconds

    def _hand_over(self, ws: WorkerState, drain: Drain, heirs: set[WorkerState]) -> bool:
        """Whether it still has results that no worker which stays has."""
        now = monotonic()
        unique = [ts for ts in ws.has_what if not ts.actor and heirs.isdisjoint(ts.who_has or ())]
        asked = ((ts, drain.copies[ts]) for ts in unique if ts in drain.copies)
        drain.copies = {
            ts: (to, then) for ts, (to, then) in asked if to in heirs and now < then + tuning.LONGEST_WAIT
        }
        coming = Counter[WorkerState]()
        for ts, (heir, _) in drain.copies.items():
            coming[heir] += ts.nbytes
        batches: defaultdict[WorkerState, list[TaskState]] = defaultdict(list)
        room = tuning.HANDOVER_BYTES - coming.total()
        choice = [each for each in self.adapter.some_workers(tuning.SHORTLIST) if each in heirs] or heirs
        for ts in sorted((ts for ts in unique if ts not in drain.copies), key=self._worth, reverse=True):
            if room <= 0:
                break
            heir = min(choice, key=lambda each: (each.host == ws.host, each.nbytes + coming[each]))
            drain.copies[ts] = heir, now
            batches[heir].append(ts)
            coming[heir] += ts.nbytes
            room -= ts.nbytes
        for heir, tasks in batches.items():
            self.adapter.copy_to(heir, *tasks)
        return bool(unique)

    def _worth(self, ts: TaskState) -> float:
        """The seconds that its loss would cost."""
        if ts.run_spec is None or ts.has_lost_dependencies:
            return math.inf
        return 0.0 if self.hazards.has_receipt(ts) else self.backups.at_risk(ts)

    def worker_removed(self, address: str) -> None:
        for ws in [ws for ws in self._drains if ws.address == address]:
            self._drains.pop(ws).emptying.cancel()

    def close(self) -> None:
        while self._drains:
            self._drains.popitem()[1].emptying.cancel()
