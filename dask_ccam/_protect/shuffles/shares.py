"""Take a worker's share and its kept shards from it, when it leaves or straggles."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from dask.typing import Key
from distributed import Status
from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.scheduler import HOLD, UNFINISHED, Placement
from dask_ccam._compat.shuffle import ShuffleAdapter, aliases_of, is_barrier, shuffle_id, transfers_of
from dask_ccam._protect import policy
from dask_ccam._protect.errands import Errands
from dask_ccam._protect.shards.worker import TAKE_OVER
from dask_ccam._protect.shuffles.ledger import Ledger
from dask_ccam._protect.shuffles.ledgers import Ledgers
from dask_ccam._protect.shuffles.speeds import is_bound_to, moving_speed
from dask_ccam._protect.shuffles.vetting import Obstacle, Vetting
from dask_ccam._protocol import messages
from dask_ccam._scheduler.effects.hazards import sends_shards
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.shelf import Shelf
from dask_ccam._scheduler.tasks import TaskRecord


@dataclass(eq=False)
class Shares(Part, Extension):
    """A finished shuffle stays on the shelf until its job is over, so a lost output is only read again."""

    dask: ShuffleAdapter
    ledgers: Ledgers
    vetting: Vetting
    errands: Errands

    def __post_init__(self) -> None:
        self.obstacles: dict[WorkerState, Obstacle] = {}  # to sending a silent keeper's shards again
        self._shelf = Shelf(self, self._tidy)
        self._shelved: list[TaskState] = []  # the oldest first
        self._takeovers: dict[tuple[TaskState, str], asyncio.Future[None]] = {}

    def relies_on(self, ws: WorkerState) -> bool:
        return any(ws.address in ledger.parties for _, ledger in self.ledgers)

    def transition(self, ts: TaskState, record: TaskRecord, start: str, finish: str) -> None:
        if finish == "memory" and is_barrier(ts) and self.ledgers.of(ts):
            self.defer(partial(self._shelve, ts))

    def _shelve(self, barrier: TaskState) -> None:
        """Only the latest stay, as a rechunk may be a thousand shuffles that Dask takes one by one."""
        self._shelf.put(barrier)
        self._shelved.append(barrier)
        if len(self._shelved) > tuning.KEPT_SHUFFLES:
            self._shelf.take([self._shelved.pop(0)])

    def place(self, ts: TaskState, record: TaskRecord) -> Placement:
        return HOLD if self.ledgers.waiting and ts in self.ledgers.waiting else None

    def must_keep(self, key: Key, worker: str) -> bool:
        """A barrier's result is a number, and its loss would end the run."""
        ts, ws = self.scheduler.tasks.get(key), self.scheduler.workers[worker]
        return ts in self._shelf.results and ws.status != Status.closing_gracefully

    def worker_leaving(self, ws: WorkerState, expected: bool) -> list[TaskState]:
        self._shelf.take([ts for ts in self._shelf.results if ts.who_has == {ws}])
        for _, ledger in self.ledgers:
            ledger.lose(ws.address)
        self.ledgers.shed(ws.address, "it has left")
        for barrier, _ in self.ledgers:
            self.dask.excuse(barrier, ws.address)
        return []

    def worker_removed(self, address: str) -> None:
        for barrier, ledger in self.ledgers:
            self._send_again(barrier, ledger)

    def _tidy(self) -> None:
        def is_over(barrier: TaskState) -> bool:
            job_runs = self.tasks.peek(barrier).submission.unfinished
            return not (self.ledgers.of(barrier) and job_runs)

        self._shelf.take(list(filter(is_over, self._shelf.results)))
        self._shelved = [barrier for barrier in self._shelved if barrier in self._shelf.results]

    def review(self, evicted: Collection[WorkerState]) -> None:
        """The `evicted` workers are to be part of no shuffle, so that they can be ended."""
        self.obstacles.clear()
        self._tidy()
        if runs := list(self.ledgers):
            leaving = [ws for ws in self.scheduler.workers.values() if ws.status == Status.closing_gracefully]
            for ws in (*self.adapter.sidelined, *leaving):
                if ws.address in self.profiles.workers:
                    self._relieve(ws, runs, going=ws in evicted or ws in leaving)
        if self._shelved:
            self._unpack_ahead()
        for barrier, ledger in runs:
            self._send_again(barrier, ledger)
        for barrier in self._shelf.results:
            holders = barrier.who_has or set()
            if len(holders) == 1 and (spare := self.scheduler.running - holders):
                self.adapter.copy_to(next(iter(spare)), barrier)
        self._resume_outputs()

    def _unpack_ahead(self) -> None:
        """What follows from a slow worker's outputs can move to a fast one only once they are read."""
        for address, profile in self.profiles.workers.items():
            if profile.steady_pace < 1 and self.agents.is_hired(address):
                running, ws = self.agents.states[address].running, self.scheduler.workers[address]
                waiting = [ts for ts in ws.processing if ts.key not in running]
                if waiting and all(map(self._only_unpacks, waiting)):
                    first = min(waiting, key=lambda ts: ts.priority or ())
                    self.adapter.send(address, messages.MAKE_ROOM, key=first.key)

    def _only_unpacks(self, ts: TaskState) -> bool:
        return (
            ts in self.tasks.active
            and self.hazards.identity(ts).verdict == "shuffle"
            and not sends_shards(ts)
        )

    def _resume_outputs(self) -> None:
        waiting, silent = self.ledgers.waiting, self.ledgers.silent()
        ready = [
            ts
            for ts, barrier in waiting.items()
            if ts.state not in UNFINISHED
            or not (ledger := self.ledgers.of(barrier))
            or ledger.is_whole(silent)
        ]
        for ts in ready:
            del waiting[ts]
        self.adapter.retry_held(ready)

    def is_awaited(self, barrier: TaskState) -> bool:
        return barrier.state in UNFINISHED or not barrier.dependents.isdisjoint(self.ledgers.waiting)

    def _send_again(self, barrier: TaskState, ledger: Ledger) -> None:
        """What was lost with a worker. Dask would run all of the transfers again."""
        if not (ledger.lost and self.ledgers.of(barrier) is ledger and self.is_awaited(barrier)):
            return
        transfers = [ts for key in ledger.lost if (ts := self.scheduler.tasks.get(key))]
        if len(transfers) < len(ledger.lost) or any(ts.state == "erred" for ts in transfers):
            self.errands.let_go(transfers)
            self._shelf.take([barrier])
            self.ledgers.close(barrier, "a lost worker's inputs cannot be had again")
        else:
            self._transfer(barrier, transfers, lost=True)

    def _transfer(self, barrier: TaskState, transfers: list[TaskState], lost: bool) -> None:
        for ts in transfers if barrier.state == "memory" else ():
            self.errands.keep(ts, lost)
        self.adapter.redo(
            [each for ts in transfers for each in (ts, *aliases_of(ts)) if each.state == "memory"]
        )

    def _relieve(self, ws: WorkerState, runs: list[tuple[TaskState, Ledger]], going: bool) -> None:
        address, speed = ws.address, moving_speed(self, ws)
        waited = monotonic() - self.profiles.workers[address].since
        if not going and waited < tuning.RESTART_FLOOR:
            return
        shares = [
            barrier
            for barrier, ledger in runs
            if address in ledger.receivers or self.ledgers.is_heir(address)
        ]
        holds_up = any(is_bound_to(ts, ws) for barrier in shares for ts in barrier.dependents)
        if shares and (going or holds_up or speed < tuning.SLOW_BELOW):
            self.ledgers.shed(address, "it is leaving" if going else "it is a straggler")
        for barrier, ledger in runs:
            if self.profiles.answers(address):
                if going and address in ledger.kept and (barrier, address) not in self._takeovers:
                    job = self._hand_over(barrier, ledger, ws)
                    self._takeovers[barrier, address] = asyncio.ensure_future(job)
            elif going or self.is_awaited(barrier):
                self._replace_keeper(barrier, ledger, ws, waited, going)

    async def _hand_over(self, barrier: TaskState, ledger: Ledger, ws: WorkerState) -> None:
        if taker := self.ledgers.idlest(barrier, ledger, but={ws.address}):
            keys = list(ledger.kept.get(ws.address, ()))
            with contextlib.suppress(Exception):  # one of the two has gone, or the run has
                async with asyncio.timeout(tuning.LONGEST_WAIT):
                    fields = {"shuffle": shuffle_id(barrier), "run_id": ledger.run_id, "keeper": ws.address}
                    await self.adapter.ask(taker.address, TAKE_OVER, keys=keys, **fields)
        await asyncio.sleep(tuning.RETRY_PAUSE)
        del self._takeovers[barrier, ws.address]

    def _replace_keeper(
        self, barrier: TaskState, ledger: Ledger, ws: WorkerState, waited: float, going: bool
    ) -> None:
        """A silent one's transfers run again, once that is shown to be harmless."""
        kept = ledger.kept.get(ws.address, set())
        stuck = [
            ts
            for ts in transfers_of(barrier)
            if ts.key in kept
            or ts.processing_on is ws
            or (barrier.state in UNFINISHED and ts.who_has == {ws})
        ]
        if ws.address in ledger.bound:
            self.obstacles[ws] = Obstacle("its inputs come out differently each time", lasting=True)
        elif stuck and (going or self._is_worth_it(stuck, waited)):
            finished = [ts for ts in stuck if ts.state not in UNFINISHED or ts.processing_on is ws]
            if obstacle := self.vetting.obstacle(finished, partly_read=False):
                self.obstacles[ws] = obstacle
            else:
                self.adapter.redo([ts for ts in stuck if ts.processing_on is ws])
                self._transfer(barrier, stuck, lost=False)
        if going and ws in self.obstacles and self.obstacles[ws].lasting:
            self._shelf.take([barrier])

    def _is_worth_it(self, transfers: list[TaskState], waited: float) -> bool:
        seconds = sum(self.costs.seconds(ts) for each in transfers for ts in (each, *each.dependencies))
        return policy.worth_restarting(waited, 0.0, seconds / max(1, self.scheduler.total_nthreads), 0.0, 0)

    def stand_down(self) -> None:
        while self._takeovers:
            self._takeovers.popitem()[1].cancel()
        self._shelf.clear()
        for barrier, _ in self.ledgers:
            self.ledgers.close(barrier, "dask_ccam has stood down")
        self.ledgers.waiting.clear()

    def leftovers(self) -> list[object]:
        return [*self.ledgers, *self.ledgers.waiting, *self._shelf.results]
