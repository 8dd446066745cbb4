"""Give a second copy to an attempt that takes too long, whatever its worker seems to be."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import islice

from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._scheduler.effects.policy import Hazard
from dask_ccam._scheduler.health.durations import Estimate
from dask_ccam._scheduler.health.frequency import StragglerRate
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.placement.placer import Placer
from dask_ccam._scheduler.race.races import RACE
from dask_ccam._scheduler.rescue import policy
from dask_ccam._scheduler.rescue.copies import RESTRICTED, Copies, SecondCopy
from dask_ccam._scheduler.rescue.waits import Waits
from dask_ccam._scheduler.tasks import TaskRecord

_NO_BETTER = Hazard("fixed", "second copies have been no faster")


@dataclass(eq=False)
class LateTasks(Part):
    """Compares running attempts with their like.

    The oldest attempt that may still finish is never cut short. Any other is, once it is late itself, and
    what such copies waste is kept to a small share of all work. So a task that is long costs little more.
    """

    straggler_rate: StragglerRate
    placer: Placer
    copies: Copies
    waits: Waits

    def __post_init__(self) -> None:
        self._next_asking = 0.0

    def _ask_for_pulses(self, now: float) -> None:
        """Of the workers of a large cluster that should have been heard from, at most as many again."""
        self._next_asking = now + tuning.SLOW_TICK
        heard = {worker: self.profiles.workers[worker].heard for worker in self.placer.load}
        quiet = [w for w, then in heard.items() if now - then > tuning.SLOW_TICK and self._owes_word(w, now)]
        most = int(tuning.PULSES_PER_SECOND * tuning.SLOW_TICK)
        for worker in sorted(quiet, key=heard.__getitem__)[:most]:
            self.agents.ask_for_pulse(worker)

    def _owes_word(self, worker: str, now: float) -> bool:
        load, running = self.placer.load[worker], self.agents.states[worker].running
        has_room = len(load) <= self.scheduler.workers[worker].nthreads
        for ts, usual in islice(load.items(), tuning.SHORTLIST):
            record = self.tasks.active[ts]
            if record.attempt and has_room and record.awaits_permit:
                due = record.attempt.sent
            else:
                began = record.attempt.sent if record.attempt and has_room else now
                due = running.get(ts.key, began) + tuning.LATE_MARGIN * usual
            if now > due + tuning.SLOW_TICK:
                return True
        return False

    def review(self) -> None:
        now = monotonic()
        if self.agents.pulse_seldom and now >= self._next_asking:
            self._ask_for_pulses(now)
        self.copies.allowance.earn(now, self.history.useful_seconds)
        for original, copy in list(self.copies.running.items()):
            self._watch(original, copy, now)
        self._outrun_the_slow(now)
        stormy = self.straggler_rate.chance(now) >= tuning.STORMY_CHANCE
        for address, agent in self.agents.states.items():
            for key, since in list(agent.running.items()):
                if (stormy or now - since > tuning.LATE_FLOOR) and (ts := self.scheduler.tasks.get(key)):
                    record, ws = self.tasks.active.get(ts), ts.processing_on
                    ours = record and record.rescue and not (record.side or record.awaits_permit)
                    if record and ours and ws and ws.address == address and ts not in self.copies.running:
                        self._weigh(ts, record, ws, now - since, stormy)

    def _outrun_the_slow(self, now: float) -> None:
        """A job's last tasks, if fast workers have a free thread for each. Fewer copies gain nothing."""
        profiles = self.profiles.workers
        slow = {worker for worker, profile in profiles.items() if profile.steady_pace < 1}
        idle = [ws for ws in self.placer.idle_workers() if ws.address not in slow] if slow else []
        threads = sum(ws.nthreads - len(ws.processing) for ws in idle)
        tasks = (ts for worker in sorted(slow) for ts in self.placer.load.get(worker, ())) if threads else ()
        outpaced = [ts for ts in tasks if self._is_outpaced(ts, now)]
        for ts in outpaced if len(outpaced) <= threads else ():
            assert ts.processing_on
            self.copies.tried(ts).copies += 1
            self.copies.start(ts, ts.processing_on, doubted=True, avoid=slow)

    def _is_outpaced(self, ts: TaskState, now: float) -> bool:
        record, ws, since = self.tasks.active[ts], ts.processing_on, self.agents.running(ts).get(ts.key)
        if not (ws and since and record.rescue) or record.side or record.awaits_permit:
            return False
        quick = self.profiles.durations.quick(self.costs.work(ts))
        if not quick or ts in self.copies.running or self.copies.tried(ts).copies:
            return False
        fetching = sum(map(self.costs.fetch_seconds, ts.dependencies))
        left = quick / self.profiles.workers[ws.address].steady_pace - (now - since)
        worth_it = policy.is_outpaced(left, quick + fetching)
        return worth_it and self.hazards.of(ts) is None and self.copies.has_elsewhere(ts, ws)

    def _weigh(
        self, ts: TaskState, record: TaskRecord, ws: WorkerState, elapsed: float, stormy: bool
    ) -> None:
        profile, estimate = self.profiles.workers[ws.address], self.costs.estimate(ts)
        if profile.state == "unresponsive":
            return
        stuck = policy.overdue(elapsed, estimate.longest if estimate else None)
        late = self.agents.states[ws.address].waiting and policy.is_late(
            elapsed, estimate, profile.excused_speed
        )
        race = record.notes.get(RACE)
        if estimate and (stuck or late):
            if race and race.decoding(ts):
                return
            if (hazard := self._challenge(ts, record, ws, elapsed, estimate, stuck)) and stuck:
                reason = f"its like take {estimate.usual:.2g} s, and {hazard.reason}"
                self.waits.add_overdue(ts, ws, replace(hazard, reason=reason))
        elif (
            stormy
            and record.mark
            and record.mark.impatient
            and not (race or self.copies.tried(ts).copies)
            and policy.behind_in_a_storm(
                elapsed, estimate and estimate.usual, profile.silence / self.agents.interval
            )
            and any(idle is not ws for idle in self.placer.idle_workers())
            and self.copies.has_elsewhere(ts, ws)
            and self.hazards.of(ts) is None
        ):
            self.copies.tried(ts).copies += 1
            self.copies.start(ts, ws, doubted=True)

    def _challenge(
        self,
        ts: TaskState,
        record: TaskRecord,
        ws: WorkerState,
        elapsed: float,
        estimate: Estimate,
        stuck: bool,
    ) -> Hazard | None:
        """Start a copy, or say why not."""
        hazard = self.hazards.of(ts) if self.copies.has_elsewhere(ts, ws) else RESTRICTED
        # A write that has not begun can go elsewhere once all that comes before it is shown to be pure.
        trial = bool(hazard and hazard.kind == "write" and record.is_preparing)
        if hazard and not trial:
            return hazard
        if not stuck and elapsed < sum(map(self.costs.fetch_seconds, ts.dependencies)):
            return None
        if not self._affords(ws.address, elapsed, estimate, stuck):
            return _NO_BETTER
        record.hit = True
        self.copies.start(ts, ws, doubted=True, patience=self._patience(ts, estimate), trial=trial)
        return None

    def _affords(self, straggler: str, elapsed: float, estimate: Estimate, stuck: bool) -> bool:
        # Two late attempts point to their worker, so their copies do not count against each other.
        others = (copy for copy in self.copies.running.values() if copy.straggler != straggler)
        committed = sum(copy.patience or 0.0 for copy in others)
        return self.copies.allowance.covers(committed, elapsed, policy.patience(estimate, 0) * stuck)

    def _patience(self, ts: TaskState, estimate: Estimate) -> float:
        return policy.patience(estimate, self.copies.tried(ts).late_copies)

    def _watch(self, ts: TaskState, copy: SecondCopy, now: float) -> None:
        """Cut a late copy short or, if the first attempt is past hope, give it a rival."""
        task = self.scheduler.tasks.get(copy.key)
        since = self.agents.running(task).get(copy.key) if task else None
        if task is None or since is None or copy.accepted:
            return
        copy.began, elapsed = since, now - since
        if copy.patience is not None:
            if elapsed > copy.patience:
                self.copies.tried(ts).late_copies += 1
                self.copies.retreat(ts)
        elif (estimate := self.costs.estimate(ts)) and task.processing_on:
            stuck, worker = policy.overdue(elapsed, estimate.longest), task.processing_on.address
            late = self.agents.states[worker].waiting and policy.is_late(elapsed, estimate, 1.0)
            if (stuck or late) and self._affords(copy.straggler, elapsed, estimate, stuck):
                self.copies.add_rival(ts, self._patience(ts, estimate))
