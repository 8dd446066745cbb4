"""What a scheduler does about stragglers while a job runs: Spark's speculation, or the library's rescue."""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from dask_ccam._products.scheduler import redundancy
from dask_ccam._scheduler.health import agents as fleet
from dask_ccam._scheduler.health import links, profiles
from dask_ccam._scheduler.rescue import policy as rescue
from dask_ccam._simulation.job import Group, Job, Task
from dask_ccam._simulation.machines import Attempt
from dask_ccam._simulation.scenario import Scenario


def _has_twin(task: Task) -> bool:
    return len(task.attempts) + task.queued > 1


@dataclass(frozen=True)
class Speculation:
    """Once a share of the tasks has finished, copy each that has run for a multiple of their median."""

    quantile: float
    multiplier: float

    def review(self, job: Job) -> None:
        if len(job.durations) < max(1, int(self.quantile * job.scenario.blocks)):
            return
        latest_start = job.machines.now - self.multiplier * statistics.median(job.durations)
        for attempt in job.machines.running.values():
            if attempt.started < latest_start and not _has_twin(attempt.task):
                job.submit(attempt.task)


def _pulse_seconds(s: Scenario) -> float:
    """Large clusters report less often."""
    return max(fleet.PULSE_INTERVAL, s.workers / fleet.PULSES_PER_SECOND)


def detection_seconds(s: Scenario) -> float:
    """How long a fault lasts before the plugin notices."""
    pulse = _pulse_seconds(s)
    if s.fault == "freeze":
        return profiles.patience(pulse, usual_gap=0.0)
    return max(pulse, links.MIN_WAIT if s.fault == "link" else redundancy.DETECTION)


@dataclass(frozen=True)
class Rescue:
    """The plugin's use of its policies: shun a straggler, and redo its work unless parity covers it."""

    copies: bool = True  # false is `ccam.rescue: false`, which leaves placement

    def review(self, job: Job) -> None:
        machines = job.machines
        self._judge_workers(job)
        for worker, since in machines.shunned.items():
            if attempt := machines.running.get(worker):
                _note_hit(job, attempt, since)
                if self.copies:
                    self._relieve(job, attempt, machines.now - since)
            for reader in list(machines.readers.get(worker, ())) if self.copies else ():
                self._reroute(job, reader, machines.now - since)
        if self.copies and (job.hasty or rescue.overdue(machines.now, job.scenario.block_seconds)):
            self._copy_overdue(job)

    def _judge_workers(self, job: Job) -> None:
        s, machines = job.scenario, job.machines
        noticed_by = machines.now - detection_seconds(s)
        noticed = {worker: t for worker, t in job.sky.stragglers(machines.now).items() if t <= noticed_by}
        job.speeds = (
            {} if s.fault == "link" else dict.fromkeys(noticed, max(job.sky.speed, profiles.MIN_SPEED))
        )
        serious = job.sky.speed < (links.SLOW_RATIO if s.fault == "link" else profiles.SLOW_BELOW)
        before, machines.shunned = machines.shunned, noticed if serious and len(noticed) < s.workers else {}
        for worker in machines.shunned:
            job.idle.pop(worker, None)
        if recovered := [worker for worker in before if worker not in machines.shunned]:
            job.idle |= dict.fromkeys(worker for worker in recovered if worker not in machines.running)
            for group in job.groups:
                job.decode(group)

    def _relieve(self, job: Job, attempt: Attempt, waited: float) -> None:
        s, task = job.scenario, attempt.task
        if task.target:
            job.abandon_decode(task)
            job.decode(task.group)
            return
        begun = task.role == "plain" and not attempt.missing
        if _has_twin(task):
            if all(other.worker in job.machines.shunned for other in task.attempts) and not task.queued:
                job.stop(task.attempts[-1])  # the next review replaces it
        elif (begun or task.role == "parity") and _covered(job, task.group):
            return
        elif not begun:
            job.stop(attempt)
            job.submit(task, urgent=True)
        else:
            elapsed, speed = job.machines.now - attempt.step_started, job.speeds.get(attempt.worker, 1.0)
            remaining = rescue.remaining_time(s.block_seconds, elapsed, waited, speed)
            if rescue.worth_rescuing(
                waited, None if s.fault == "freeze" else remaining, s.block_seconds, bool(job.idle)
            ):
                job.submit(task, urgent=True)

    def _reroute(self, job: Job, reader: Attempt, waited: float) -> None:
        """Help a task that waits for data from a straggler."""
        machines, data = job.machines, reader.missing[-1]
        if machines.dependable_holders(data):
            machines.proceed(reader)
        elif reader.task.target:
            job.abandon_decode(reader.task)
            job.decode(reader.task.group)
        elif data.load_seconds is not None:
            remaining = None if job.scenario.fault == "freeze" else reader.step_ends - machines.now
            if rescue.worth_rescuing(waited, remaining, data.load_seconds, idle_thread=True):
                machines.load_instead(reader)

    def _copy_overdue(self, job: Job) -> None:
        s, now = job.scenario, job.machines.now
        stragglers = job.sky.stragglers(now)
        usual = s.block_seconds * (1 + s.jitter) if job.durations else None
        for attempt in job.machines.running.values() if job.idle else ():
            task, elapsed = attempt.task, now - attempt.step_started
            if task.role != "plain" or attempt.missing or task.decode or _has_twin(task):
                continue
            since = stragglers.get(attempt.worker, now)
            silent_pulses = (now - since) / _pulse_seconds(s) if s.fault == "freeze" else 0.0
            late = job.hasty and not task.group.parities and rescue.late(elapsed, usual, silent_pulses)
            if late or rescue.overdue(elapsed, s.block_seconds):
                if attempt.worker in stragglers:
                    _note_hit(job, attempt, since)
                job.submit(task, urgent=True)


def _note_hit(job: Job, attempt: Attempt, since: float) -> None:
    if not attempt.task.hit:
        done = 0.0 if attempt.missing else since - attempt.step_started
        attempt.task.hit, attempt.task.progress = True, done / job.scenario.block_seconds


def _covered(job: Job, group: Group) -> bool:
    """As in the plugin, a parity counts only once it has its inputs."""
    if not group.parities:
        return False
    shunned = job.machines.shunned

    def dependable(task: Task) -> bool:
        if task.role == "plain" and task.queued and not task.done:
            return True
        return any(
            attempt.worker not in shunned
            and attempt.source not in shunned
            and not (task.role == "parity" and attempt.missing)
            for attempt in task.attempts
        )

    coming = sum(map(dependable, group.plain + group.parities))
    return rescue.parity_covers(group.k, len(job.available(group)) + coming)
