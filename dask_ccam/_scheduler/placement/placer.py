"""Describe the cluster to the placement policy, and act on its answers."""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice

from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.placement import policy as placement
from dask_ccam._scheduler.placement.policy import Candidate
from dask_ccam._scheduler.race.races import RACE, Races
from dask_ccam._scheduler.tasks import TaskRecord

LONG_TASK = 0.5  # seconds; Dask's guess for a task that it has never seen does not count


@dataclass(eq=False)
class Placer(Part):
    """Chooses a worker for each active task, and hands waiting tasks to idle workers."""

    races: Races

    def __post_init__(self) -> None:
        self.load: defaultdict[str, dict[TaskState, float]] = defaultdict(dict)  # seconds, by worker
        self._total: defaultdict[str, float] = defaultdict(float)
        self._last_copy = -math.inf

    def book(self, ts: TaskState, record: TaskRecord, worker: str) -> None:
        seconds = self.load[worker][ts] = self.costs.marked_seconds(ts, record.mark)
        self._total[worker] += seconds

    def unbook(self, ts: TaskState, worker: str) -> bool:
        """False if the plugin has stood down since it booked the task."""
        if not (load := self.load.get(worker)) or (seconds := load.pop(ts, None)) is None:
            return False
        self._total[worker] -= seconds
        if not load:
            del self.load[worker], self._total[worker]
        return True

    def placed(self, ts: TaskState, record: TaskRecord) -> None:
        assert ts.processing_on
        if race := record.notes.get(RACE):
            race.placed(ts, ts.processing_on)
        if record.mark or record.side or record.is_repeating or (record.attempt and record.attempt.checks):
            self.adapter.keep_from_thieves(ts)
        if record.side and record.side.repeats:
            self._last_copy = monotonic()

    def clear(self) -> None:
        self.load.clear()
        self._total.clear()

    def _backlog(self, ws: WorkerState, now: float) -> float:
        load, agent = self.load.get(ws.address, {}), self.agents.states[ws.address]
        # A missed pulse is no verdict yet, but a reason to prefer another worker.
        silence = self.profiles.workers[ws.address].silence
        doubt = silence if silence > tuning.LATE_PULSES * self.agents.interval else 0.0
        if len(ws.processing) + len(agent.clogs) < ws.nthreads:
            return doubt + 1e-4 * len(ws.processing)
        seconds = self._total.get(ws.address, 0.0) + sum(agent.clogs)
        for key, since in agent.running.items():
            if (ts := self.scheduler.tasks.get(key)) in load:
                # A task that has outlasted its estimate will likely go on for as long again.
                usual, elapsed = load[ts], now - since
                seconds += max(usual - elapsed, 0.1 * usual, elapsed - usual) - usual
        seconds += self._fetching(ws)
        if (others := len(ws.processing) - len(load)) > 0:
            seconds += ws.occupancy * others / len(ws.processing)
        return doubt + seconds / ws.nthreads

    def _fetching(self, ws: WorkerState) -> float:
        return tuning.TRANSFER_WEIGHT * self.adapter.awaited_bytes(ws) / self.costs.bandwidth

    def _overtaken(self, ts: TaskState, ws: WorkerState) -> float:
        """The seconds of a worker's backlog that an urgent task would go ahead of."""
        load = self.load.get(ws.address, {})
        if len(load) > tuning.SHORTLIST:
            return 0.0

        def yields(other: TaskState) -> bool:
            if (other.priority or ()) > (ts.priority or ()):
                return True
            return any(self.adapter.stranded(dep) for dep in other.dependencies)

        running = self.agents.states[ws.address].running
        behind = [seconds for t, seconds in load.items() if t.key not in running and yields(t)]
        return (sum(behind) + self._fetching(ws) * (0 < len(behind) == len(load))) / ws.nthreads

    def _candidates(
        self, ts: TaskState, record: TaskRecord, workers: Iterable[WorkerState]
    ) -> list[Candidate]:
        now = monotonic()
        siblings = self.races.siblings(ts)
        hosts = Counter(ws.host for ws in siblings.elements())
        rival, seconds = self._rival(record), self.costs.seconds(ts)
        # A host fails as a whole more often than not, and its other workers may only be a pulse behind.
        doubted_hosts = self.agents.silent_hosts | {rival.host} if rival else self.agents.silent_hosts
        shunned = record.avoid | self.adapter.doubted if record.side and record.side.repeats else record.avoid
        return [
            Candidate(
                address=ws.address,
                backlog=placement.net_backlog(
                    self._backlog(ws, now), self._overtaken(ts, ws) if record.urgent else 0.0, seconds
                ),
                speed=self.profiles.workers[ws.address].speed,
                transfer=self.costs.transfer_seconds(ts, record.mark, ws),
                sidelined=ws is rival or ws.address in shunned or self._unfit(ws, ts),
                siblings=siblings[ws],
                host_siblings=hosts[ws.host] + (ws.host in doubted_hosts),
                stored=ws.nbytes if record.side else 0,
            )
            for ws in workers
        ]

    def _unfit(self, ws: WorkerState, ts: TaskState) -> bool:
        agent = self.agents.states[ws.address]
        return ws in self.adapter.sidelined or not agent.hired or self._is_haunted(ws, ts)

    def _is_haunted(self, ws: WorkerState, ts: TaskState) -> bool:
        """A worker cannot fetch a key while it is still computing that key itself."""
        agent = self.agents.states[ws.address]
        return any(
            (dep.key in agent.ghosts or dep.key in agent.running) and ws not in (dep.who_has or ())
            for dep in ts.dependencies
        )

    def _rival(self, record: TaskRecord) -> WorkerState | None:
        """The worker that is computing the key which a side task is to replace."""
        target = self.scheduler.tasks.get(record.adopt_as) if record.adopt_as else None
        return target.processing_on if target else None

    def _shortlist(self, ts: TaskState, workers: Collection[WorkerState]) -> Iterable[WorkerState]:
        if len(workers) <= tuning.SHORTLIST:
            return workers
        holders = (ws for dep in ts.dependencies for ws in islice(dep.who_has or (), tuning.SHORTLIST))
        nearby = {*islice(holders, 4 * tuning.SHORTLIST), *self.adapter.some_workers(tuning.SHORTLIST)}
        able = [ws for ws in nearby if ws in workers and ws not in self.adapter.sidelined]
        return able or workers

    def _dask_can_place(self, ts: TaskState, record: TaskRecord) -> bool:
        """Ordinary tasks are left to Dask for as long as all workers are alike."""
        if record.mark or record.urgent or record.side or record.avoid:
            return False
        return self.agents.alike or self.adapter.would_queue(ts)

    @staticmethod
    def _is_ordinary(record: TaskRecord) -> bool:
        """Whether Dask's choice of a worker stands unless that worker is behind."""
        return record.submission.whole and not (record.mark or record.urgent or record.side)

    def _keeps_up(self, ws: WorkerState) -> bool:
        profile = self.profiles.workers[ws.address]
        return profile.state == "healthy" and profile.speed >= 1 and not self.agents.states[ws.address].clogs

    def usable(self, ts: TaskState, record: TaskRecord) -> Collection[WorkerState]:
        eligible = self.adapter.eligible(ts)
        if not (self.agents.failed and (record.mark or record.side)):
            return eligible
        return {ws for ws in eligible if self.agents.can_run(ws.address, adopting=bool(record.adopt_as))}

    def choose(self, ts: TaskState, record: TaskRecord) -> WorkerState | None:
        destination = record.destination
        record.destination = None
        if destination in self.scheduler.running:
            return destination
        if ts.actor or self._dask_can_place(ts, record):
            return None
        if (
            self._is_ordinary(record)
            and not record.avoid
            and (ws := self.adapter.dask_choice(ts))
            and self._keeps_up(ws)
            and not self._unfit(ws, ts)
        ):
            return ws
        workers = self.usable(ts, record)
        return self._best(ts, record, workers) if workers else None

    def _best(self, ts: TaskState, record: TaskRecord, workers: Collection[WorkerState]) -> WorkerState:
        candidates = self._candidates(ts, record, self._shortlist(ts, workers))
        weight = placement.transfer_weight(self.tasks.heavy, self.scheduler.total_nthreads, record.queues)
        return self.scheduler.workers[placement.choose(candidates, self.costs.seconds(ts), weight).address]

    def ask_to_move(self, ts: TaskState) -> bool:
        """Have a task placed anew if its worker confirms that it has not started."""
        record = self.tasks.record(ts)
        others = {ws for ws in self.usable(ts, record) if ws not in self.adapter.sidelined} - {
            ts.processing_on
        }
        thief = self._best(ts, record, others) if others else None
        return bool(thief and not self._is_haunted(thief, ts) and self.adapter.ask_to_move(ts, thief))

    def with_agent(self, ts: TaskState, record: TaskRecord) -> WorkerState | None:
        """The best of the workers that follow orders."""
        destination, record.destination = record.destination, None
        able = {ws for ws in self.adapter.eligible(ts) if self.agents.states[ws.address].hired}
        return destination if destination in able else self._best(ts, record, able) if able else None

    def idle_workers(self) -> list[WorkerState]:
        return [
            ws
            for ws in self.scheduler.running - self.adapter.sidelined
            if (agent := self.agents.states.get(ws.address))
            and agent.hired
            and len(ws.processing) + len(agent.clogs) < ws.nthreads
        ]

    def rebalance(self) -> None:
        """Give each idle worker a task that would otherwise wait."""
        now = monotonic()
        for address, load in list(self.load.items()):
            if (agent := self.agents.states.get(address)) and agent.ghosts:  # Dask's own choices ignore them
                for ts in [ts for ts in load if ts.processing_on and self._is_haunted(ts.processing_on, ts)]:
                    self.ask_to_move(ts)
        crowded = [
            ws
            for address in self.load
            if (ws := self.scheduler.workers.get(address)) and self._is_crowded(ws)
        ]
        for thief in heapq.nlargest(tuning.MAX_THIEVES, self.idle_workers() if crowded else (), self._pace):
            victims = heapq.nlargest(
                3, filter(self._is_crowded, crowded), key=lambda ws: self._backlog(ws, now)
            )
            any(self._move_last(victim, thief, now) for victim in victims)
        slow = [ws for ws in crowded if self._pace(ws) < 1]
        if slow and not self.scheduler.queued:
            self._shorten_queues(slow, now)

    def _shorten_queues(self, slow: list[WorkerState], now: float) -> None:
        """Before a fast worker is idle, for by then a slow one has begun what would end last."""
        others = set(self.adapter.some_workers(tuning.SHORTLIST)) & self.scheduler.running
        fast = [ws for ws in others if self._keeps_up(ws) and self._pace(ws) == 1]
        for victim, thief in zip(slow, sorted(fast, key=lambda ws: (self._backlog(ws, now), ws.address))):
            for ts in heapq.nlargest(1, self._waiting_on(victim), key=lambda ts: ts.priority or ()):
                record = self.tasks.active[ts]
                ordinary = self._is_ordinary(record) and self.profiles.workers[victim.address].steady_pace < 1
                if ordinary or (record.mark and record.mark.primary):
                    self._move(ts, victim, thief, asks=ordinary)

    def _pace(self, ws: WorkerState) -> float:
        profile = self.profiles.workers[ws.address]
        return min(profile.speed, profile.steady_pace)

    def _waiting_on(self, ws: WorkerState) -> list[TaskState]:
        running, moving = self.agents.states[ws.address].running, self.adapter.moving()
        load = self.load.get(ws.address, ())
        return [ts for ts in load if ts.key not in running and ts.processing_on is ws and ts not in moving]

    def _move(self, ts: TaskState, victim: WorkerState, thief: WorkerState, asks: bool) -> bool | None:
        """Whether a waiting task is on its way, or None if that would not pay. One that `asks` is stolen."""
        record, seconds = self.tasks.active[ts], self.load[victim.address][ts]
        if thief not in self.usable(ts, record):
            return None
        here, there = self._candidates(ts, record, (victim, thief))
        here.backlog = max(0.0, here.backlog - seconds / victim.nthreads)
        here.speed, there.speed = self._pace(victim), self._pace(thief)
        if not placement.worth_moving(here, there, seconds):
            return None
        if asks or not (record.mark or record.rescue) or not self.hazards.is_harmless(ts):
            return self.adapter.ask_to_move(ts, thief)
        record.destination = thief
        self.adapter.redo([ts])
        return True

    def _is_crowded(self, ws: WorkerState) -> bool:
        staying = len(ws.processing) - self.adapter.leaving_tasks(ws)
        waiting = staying + len(self.agents.states[ws.address].clogs) > ws.nthreads
        return waiting and ws.address in self.load and ws not in self.adapter.sidelined

    def _jammed(self, ws: WorkerState, now: float) -> bool:
        """Whether every thread is held by a cancelled task or one of ours that is long overdue."""
        agent, load = self.agents.states[ws.address], self.load[ws.address]
        late = sum(
            placement.jams(now - since, load[ts])
            for key, since in agent.running.items()
            if (ts := self.scheduler.tasks.get(key)) in load
        )
        return late + len(agent.clogs) >= ws.nthreads

    def _move_last(self, victim: WorkerState, thief: WorkerState, now: float) -> bool:
        load = self.load[victim.address]
        # Dask steals short ordinary tasks well enough, except that it sees neither a jam nor a slow worker.
        # Nor does it make up for a copy, which may leave one worker with more inputs than it has threads.
        jammed = self._jammed(victim, now)
        behind = not self._keeps_up(victim) or now < self._last_copy + tuning.MEMORY
        waiting = [
            ts
            for ts in self._waiting_on(victim)
            if jammed or behind or load[ts] > LONG_TASK or self.tasks.active[ts].mark or self.tasks.side(ts)
        ]
        for ts in heapq.nlargest(3, waiting, key=lambda ts: ts.priority or ()):
            ordinary = self._is_ordinary(self.tasks.active[ts]) and not jammed
            if (behind or not ordinary) and (moved := self._move(ts, victim, thief, ordinary)) is not None:
                return moved
        return False
