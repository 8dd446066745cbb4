"""Describe the cluster to the placement policy, and act on its answers."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from distributed.metrics import monotonic
from distributed.scheduler import TaskState, WorkerState

from dask_ccam._products.scheduler.streams import Streams
from dask_ccam._scheduler.context import Context
from dask_ccam._scheduler.placement import policy as placement
from dask_ccam._scheduler.placement.policy import Candidate
from dask_ccam._scheduler.purity import repeatable
from dask_ccam._scheduler.race.races import Races
from dask_ccam._scheduler.tasks import Charge

SHORTLIST = 16  # least loaded workers that are weighed, besides those that hold an input
MAX_OVERTAKEN = 16  # a longer queue is not worth reading through
LONG_TASK = 0.5  # seconds; Dask's guess for a task that it has never seen does not count


class Placer:
    def __init__(self, context: Context, races: Races, streams: Streams) -> None:
        self._c = context
        self._races = races
        self._streams = streams
        self._load: defaultdict[str, dict[TaskState, float]] = defaultdict(dict)
        self._total: defaultdict[str, float] = defaultdict(float)
        self._booked: dict[TaskState, str] = {}
        self.destinations: dict[TaskState, WorkerState] = {}  # for tasks that are about to be placed again

    def book(self, ts: TaskState) -> None:
        ws = ts.processing_on
        assert ws
        seconds = self._c.costs.seconds(ts)
        self._load[ws.address][ts] = seconds
        self._total[ws.address] += seconds
        self._booked[ts] = ws.address
        self._races.placed(ts, ws)

    def unbook(self, ts: TaskState) -> str | None:
        if address := self._booked.pop(ts, None):
            self._total[address] -= self._load[address].pop(ts)
            if not self._load[address]:
                del self._load[address], self._total[address]
        return address

    def clear(self) -> None:
        for table in (self._load, self._total, self._booked, self.destinations):
            table.clear()

    def leftovers(self) -> list[object]:
        return [*self._booked, *self.destinations]

    def _backlog(self, ws: WorkerState, now: float) -> float:
        load, post = self._load.get(ws.address, {}), self._c.fleet.posts[ws.address]
        # A missed pulse is no verdict yet, but a reason to prefer another worker.
        silence = self._c.profiles.workers[ws.address].silence
        doubt = silence if silence > placement.LATE_PULSES * self._c.fleet.interval else 0.0
        if len(ws.processing) + len(post.clogs) < ws.nthreads:
            return doubt + 1e-4 * len(ws.processing)
        seconds = self._total.get(ws.address, 0.0) + sum(post.clogs)
        for key, since in post.running.items():
            if (ts := self._c.scheduler.tasks.get(key)) in load:
                # A task that has outlasted its estimate will likely go on for as long again.
                usual, elapsed = load[ts], now - since
                seconds += max(usual - elapsed, 0.1 * usual, elapsed - usual) - usual
        seconds += placement.TRANSFER_WEIGHT * self._c.adapter.awaited_bytes(ws) / self._c.costs.bandwidth
        if (others := len(ws.processing) - len(load)) > 0:
            seconds += ws.occupancy * others / len(ws.processing)
        return doubt + seconds / ws.nthreads

    def _overtaken(self, ts: TaskState, ws: WorkerState) -> float:
        """The seconds of a worker's backlog that an urgent task would go ahead of."""
        c, load = self._c, self._load.get(ws.address, {})
        if len(load) > MAX_OVERTAKEN:
            return 0.0

        def yields(other: TaskState) -> bool:
            if (other.priority or ()) > (ts.priority or ()):
                return True
            return any(c.adapter.stranded(dep) for dep in other.dependencies)

        running = c.fleet.posts[ws.address].running
        return sum(load[t] for t in load if t.key not in running and yields(t)) / ws.nthreads

    def _candidates(self, ts: TaskState, charge: Charge, workers: Iterable[WorkerState]) -> list[Candidate]:
        c, now = self._c, monotonic()
        siblings = self._races.siblings(ts)
        hosts = Counter(ws.host for ws in siblings.elements())
        rival, seconds = self._rival(ts), c.costs.seconds(ts)
        return [
            Candidate(
                address=ws.address,
                backlog=placement.net_backlog(
                    self._backlog(ws, now), self._overtaken(ts, ws) if charge.urgent else 0.0, seconds
                ),
                speed=c.profiles.workers[ws.address].speed,
                transfer=c.costs.transfer_seconds(ts, charge.mark, ws),
                sidelined=ws is rival or self._unfit(ws, ts),
                siblings=siblings[ws],
                host_siblings=hosts[ws.host] if hosts else 0,
            )
            for ws in workers
        ]

    def _unfit(self, ws: WorkerState, ts: TaskState) -> bool:
        post = self._c.fleet.posts[ws.address]
        if ws in self._c.adapter.sidelined or not post.hired:
            return True
        # A worker cannot fetch a key while it is still computing that key itself.
        return any(
            (dep.key in post.ghosts or dep.key in post.running) and ws not in (dep.who_has or ())
            for dep in ts.dependencies
        )

    def _rival(self, ts: TaskState) -> WorkerState | None:
        """The worker that is computing the key which `ts` is to replace."""
        side = self._c.side.tasks.get(ts.key)
        target = self._c.scheduler.tasks.get(side.adopt_as) if side and side.adopt_as else None
        return target.processing_on if target else None

    def _shortlist(self, ts: TaskState, workers: Collection[WorkerState]) -> Iterable[WorkerState]:
        if len(workers) <= SHORTLIST:
            return workers
        sidelined = self._c.adapter.sidelined
        holders = {ws for dep in ts.dependencies for ws in dep.who_has or () if ws in workers}
        return holders.union(
            heapq.nsmallest(
                SHORTLIST, workers, key=lambda ws: (ws in sidelined, len(ws.processing) / ws.nthreads)
            )
        )

    def _dask_can_place(self, ts: TaskState, charge: Charge) -> bool:
        """Ordinary tasks are left to Dask for as long as all workers are alike."""
        c = self._c
        if charge.mark or charge.urgent or ts.key in c.side.tasks:
            return False
        return c.adapter.would_queue(ts) or not (
            c.adapter.sidelined
            or c.profiles.links.slow
            or any(post.clogs or post.ghosts or not post.hired for post in c.fleet.posts.values())
            or any(profile.speed < 1 for profile in c.profiles.workers.values())
        )

    def usable(self, ts: TaskState, charge: Charge) -> Collection[WorkerState]:
        posts = self._c.fleet.posts
        return {
            ws
            for ws in self._c.adapter.eligible(ts)
            if ws.address in posts and not (charge.mark and posts[ws.address].error)
        }

    def choose(self, ts: TaskState, charge: Charge) -> WorkerState | None:
        destination = self.destinations.pop(ts, None)
        if destination in self._c.scheduler.running:
            return destination
        if ts.actor or self._dask_can_place(ts, charge) or not (workers := self.usable(ts, charge)):
            return None
        candidates = self._candidates(ts, charge, self._shortlist(ts, workers))
        c = self._c
        streamed = ts in self._streams.panels
        weight = placement.transfer_weight(c.protection.panels, c.scheduler.total_nthreads, streamed)
        return c.scheduler.workers[placement.choose(candidates, c.costs.seconds(ts), weight).address]

    def idle_workers(self) -> list[WorkerState]:
        c = self._c
        return [
            ws
            for ws in c.scheduler.running - c.adapter.sidelined
            if (post := c.fleet.posts.get(ws.address))
            and post.hired
            and len(ws.processing) + len(post.clogs) < ws.nthreads
        ]

    def rebalance(self) -> None:
        """Give each idle worker a task that would otherwise wait."""
        c, now = self._c, monotonic()
        for thief in self.idle_workers():
            crowded = [
                ws
                for address in self._load
                if (ws := c.scheduler.workers.get(address))
                and ws not in c.adapter.sidelined
                and len(ws.processing) + len(c.fleet.posts[address].clogs) > ws.nthreads
            ]
            for victim in heapq.nlargest(3, crowded, key=lambda ws: self._backlog(ws, now)):
                if self._move_last(victim, thief, now):
                    break

    def _jammed(self, ws: WorkerState, now: float) -> bool:
        """Whether every thread is held by a cancelled task or one of ours that is long overdue."""
        post, load = self._c.fleet.posts[ws.address], self._load[ws.address]
        late = sum(
            placement.jams(now - since, load[ts])
            for key, since in post.running.items()
            if (ts := self._c.scheduler.tasks.get(key)) in load
        )
        return late + len(post.clogs) >= ws.nthreads

    def _move_last(self, victim: WorkerState, thief: WorkerState, now: float) -> bool:
        c = self._c
        load, running = self._load[victim.address], c.fleet.posts[victim.address].running
        # Dask steals short ordinary tasks well enough, except that it cannot see a jam.
        jammed = self._jammed(victim, now)
        waiting = [
            ts
            for ts in load
            if ts.key not in running
            and ts.processing_on is victim
            and (jammed or load[ts] > LONG_TASK or c.protection.charges[ts].mark or ts.key in c.side.tasks)
        ]
        for ts in heapq.nlargest(3, waiting, key=lambda ts: ts.priority or ()):
            charge = c.protection.charges[ts]
            if thief not in self.usable(ts, charge):
                continue
            here, there = self._candidates(ts, charge, (victim, thief))
            here.backlog = max(0.0, here.backlog - load[ts] / victim.nthreads)
            if not placement.worth_moving(here, there, load[ts]):
                continue
            if not (charge.mark or charge.rescue) or not repeatable(ts):
                return c.adapter.ask_to_move(ts, thief)
            self.destinations[ts] = thief
            c.adapter.redo([ts])
            return True
        return False
