"""Keep the ledger of each run that keeps its shards, and answer its workers."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable
from typing import Any

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._compat.scheduler import UNFINISHED
from dask_ccam._compat.shuffle import ShuffleAdapter, barriers_after, keeps_shards, siblings
from dask_ccam._protect.shards.worker import ASK, KeepingRun
from dask_ccam._protect.shuffles.ledger import Ledger
from dask_ccam._protect.stewards import Stewards
from dask_ccam._scheduler.part import Part

Question = tuple[TaskState, Ledger, str]  # a barrier, its ledger, and the worker that asks

_TO_AN_OLD_RUN = {
    **dict.fromkeys(("route", "barrier"), "again"),
    **dict.fromkeys(("claim", "take_over"), ("again",)),
    **dict.fromkeys(("is_shed", "is_silent", "undeliverable"), True),
}


@dataclass(eq=False)
class Ledgers(Part):
    """A run has a ledger from its start, or never. Once that is closed, the run is Dask's own."""

    dask: ShuffleAdapter
    stewards: Stewards

    def __post_init__(self) -> None:
        self.enabled = False
        self.waiting: dict[TaskState, TaskState] = {}  # outputs whose share is not whole, with the barrier
        self._by_barrier: dict[TaskState, Ledger] = {}
        self._heirs: dict[str, str] = {}  # by share, alike for the two shuffles of a merge
        self._failed: set[str] = set()  # heirs

    def of(self, barrier: TaskState) -> Ledger | None:
        ledger = self._by_barrier.get(barrier)
        return ledger if ledger and ledger.run_id == self.dask.run_id(barrier) else None

    def __iter__(self) -> Iterator[tuple[TaskState, Ledger]]:
        for barrier in list(self._by_barrier):
            if ledger := self.of(barrier):
                yield barrier, ledger
            else:
                self._by_barrier.pop(barrier, None)
        if not self._by_barrier:
            self._heirs.clear()
            self._failed.clear()

    def open(self, barrier: TaskState, run_id: int, shares: set[str]) -> None:
        others = [
            self.of(other) for other in siblings(barrier) if other is not barrier and self.dask.run_id(other)
        ]
        if self.enabled and keeps_shards(barrier) and not self.agents.failed and all(others):
            ledger = self._by_barrier[barrier] = Ledger(run_id, shares)
            self.tasks.follow(barrier)
            self.scheduler.handlers[ASK] = self._answer  # it stays for good, as a run outlives the plugin
            for other in filter(None, others):
                ledger.shed |= other.shed & shares
                ledger.bereaved |= other.bereaved
        else:
            self.defer(partial(self.close, barrier, "its merge keeps no shards"))

    def close(self, barrier: TaskState, why: str) -> None:
        """With those that have its outputs in common. They restart if they cannot do without."""
        ledgers = {each: ledger for each in siblings(barrier) if (ledger := self.of(each))}
        for each in ledgers:
            del self._by_barrier[each]
        if any(ledger.is_needed for ledger in ledgers.values()):
            self.job_of(barrier).count("restarted_shuffles")
            self.history.note("", f"a shuffle starts again: {why}", self.job_of(barrier))
            for each in siblings(barrier):
                self.dask.restart(each, why)

    def forget(self, barrier: TaskState) -> None:
        self._by_barrier.pop(barrier, None)

    async def hooks_for(self, barrier: TaskState, worker: str) -> Callable[..., KeepingRun] | None:
        if (
            self.of(barrier)
            and not await self.stewards.will_serve(worker)
            and worker in self.scheduler.workers
        ):
            self.close(barrier, f"worker {worker} cannot keep shards")
        return partial(KeepingRun, address=worker) if self.of(barrier) else None

    def shed(self, worker: str, why: str) -> None:
        """Its share of every run, so that the shuffles of a merge agree."""
        if jobs := [self.job_of(barrier) for barrier, ledger in self if ledger.shed_share(worker)]:
            self.history.count_for(jobs, "moved_shuffle_shares")
            self.history.note(worker, f"{why}, so its share of a shuffle goes elsewhere")
        self._heirs = {share: heir for share, heir in self._heirs.items() if heir != worker}
        freed = [ts for barrier, _ in self for ts in barrier.dependents if self.dask.untie(ts, worker)]
        self.adapter.retry_held(freed)

    def is_heir(self, worker: str) -> bool:
        return worker in self._heirs.values()

    def silent(self) -> set[str]:
        return {ws.address for ws in self.adapter.sidelined if not self.profiles.answers(ws.address)}

    def idlest(self, barrier: TaskState, ledger: Ledger, but: set[str]) -> WorkerState | None:
        """The worker with the fewest shares, which a new one is."""
        heirs, allowed = list(self._heirs.values()), barrier.worker_restrictions
        able = (
            ws for ws in self.scheduler.running if self.stewards.serves(ws.address) and ws.address not in but
        )

        def rank(ws: WorkerState) -> tuple[bool, bool, bool, int, int, str]:
            shares = heirs.count(ws.address) + (ws.address in ledger.receivers)
            barred, failed = ws.address not in (allowed or [ws.address]), ws.address in self._failed
            return ws in self.adapter.sidelined, barred, failed, shares, ws.nbytes, ws.address

        return min(able, key=rank, default=None)

    # The workers' questions

    async def _answer(self, question: str, shuffle: str, run_id: int, worker: str, **fields: Any) -> Any:
        self.boundary.flush()
        barrier = self.dask.barrier_of(shuffle)
        if not (barrier and self.dask.run_id(barrier) == run_id and worker in self.scheduler.workers):
            return _TO_AN_OLD_RUN.get(question)
        if (ledger := self.of(barrier)) is None:
            return None
        answer = getattr(self, f"_on_{question}")((barrier, ledger, worker), **fields)
        return await answer if isawaitable(answer) else answer

    def _on_claim(self, asked: Question, key: Key, digest: int | None) -> tuple[Any, ...] | None:
        (barrier, ledger, worker), ts = asked, self.scheduler.tasks.get(key)
        if not (ts and ts.processing_on and ts.processing_on.address == worker):
            return ("again",)
        if barrier not in barriers_after(ts):
            self.close(barrier, f"{key} is not known as one of its transfers")
        elif (claim := ledger.claim(key, worker, digest)) == "restart":
            self.close(barrier, f"{key} came out differently")
        else:
            return self._orders(barrier, ledger) if claim == "send" else (claim,)
        return ("again",) if ledger.is_needed else None

    def _on_take_over(self, asked: Question, key: Key) -> tuple[Any, ...]:
        barrier, ledger, worker = asked
        ledger.take_over(key, worker)
        return self._orders(barrier, ledger)

    @staticmethod
    def _orders(barrier: TaskState, ledger: Ledger) -> tuple[str, list[str]]:
        return "send" if barrier.state in UNFINISHED else "keep", list(ledger.shed)

    def _on_is_shed(self, asked: Question, peer: str) -> bool:
        return peer in asked[1].shed

    def _on_is_silent(self, asked: Question, peer: str) -> bool:
        return not self.profiles.answers(peer)

    def _on_undeliverable(self, asked: Question, peer: str) -> bool:
        self.shed(peer, "shards do not reach it")
        return True

    def _on_must_keep(self, asked: Question) -> bool:
        barrier, _, worker = asked
        if any(ledger and ledger.is_needed for ledger in map(self.of, siblings(barrier))):
            return True
        self.history.note(worker, "it cannot keep a shuffle's shards, so a loss would restart that")
        self.close(barrier, "")
        return False

    async def _on_barrier(self, asked: Question) -> str | None:
        """Done once every keeper has sent all, unless that has changed meanwhile."""
        barrier, ledger, _ = asked
        changes = ledger.changes
        flushes = asyncio.gather(*map(partial(self.dask.inputs_done, barrier), ledger.parties))
        patience = tuning.LAPSE  # after an error, for the death that may explain it
        try:
            while self.of(barrier) is ledger and ledger.changes == changes and not ledger.lost:
                if flushes.done() and (not flushes.exception() or (patience := patience - tuning.TICK) < 0):
                    flushes.result()
                    return "done"
                await (
                    asyncio.sleep(tuning.TICK)
                    if flushes.done()
                    else asyncio.wait([flushes], timeout=tuning.TICK)
                )
        finally:
            flushes.cancel()
            flushes.add_done_callback(lambda done: done.cancelled() or done.exception())
        return "again"

    def _on_route(self, asked: Question, key: Key, share: str, whole: bool) -> str | dict[str, list[Key]]:
        """Where an output is read: from the worker's "own" share, elsewhere, or from these keepers."""
        (barrier, ledger, worker), ts = asked, self.scheduler.tasks.get(key)
        if ts is None:
            return "again"
        home = share if share not in ledger.shed else worker if whole else self._heir(barrier, ledger, share)
        if share in ledger.shed and not (whole or (home and ledger.is_whole(self.silent()))):
            self.tasks.follow(ts)
            self.waiting[ts] = barrier
        elif home and home != worker:
            self.dask.tie(ts, home)
        elif share not in ledger.shed:
            return "own"
        else:
            return {} if whole else {keeper: list(keys) for keeper, keys in ledger.kept.items()}
        return "again"

    def _heir(self, barrier: TaskState, ledger: Ledger, share: str) -> str | None:
        if (
            share not in self._heirs
            and ledger.is_whole(self.silent())
            and (ws := self.idlest(barrier, ledger, set()))
        ):
            self._heirs[share] = ws.address
        return self._heirs.get(share)

    async def _on_failed(self, asked: Question, share: str) -> bool:
        """An heir has, at fetching or storing a share. Whether its error is to reach the user."""
        barrier, ledger, worker = asked
        changes = ledger.changes
        await asyncio.sleep(tuning.SLOW_TICK)  # for the death that may explain it
        if ledger.changes != changes or self.of(barrier) is not ledger:
            return False
        ledger.mishaps += 1
        self._failed.add(worker)
        self._heirs.pop(share, None)
        if ledger.mishaps >= tuning.MAX_MISHAPS and ledger.bereaved:
            self.close(barrier, "no worker could take a lost one's share")
        return ledger.mishaps >= tuning.MAX_MISHAPS and not ledger.bereaved
