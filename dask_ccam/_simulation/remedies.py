"""What a scheduler does about stragglers while a job runs: Spark's speculation, or the library's rescue."""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from dask_ccam._scheduler.health import profiles
from dask_ccam._scheduler.race import policy as race
from dask_ccam._scheduler.rescue import policy as rescue
from dask_ccam._simulation.cluster import SimulatedGroup, SimulatedRun, SimulatedTask
from dask_ccam._simulation.detection import pulse_seconds
from dask_ccam._simulation.job import SimulatedJob
from dask_ccam._simulation.scenario import Scenario


def _has_twin(task: SimulatedTask) -> bool:
    return len(task.attempts) + task.queued > 1


@dataclass(frozen=True)
class SpeculationRemedy:
    """Once a share of the tasks has finished, copy each that has run for a multiple of their median."""

    quantile: float
    multiplier: float

    def review(self, job: SimulatedJob) -> None:
        if len(job.durations) < max(1, int(self.quantile * job.scenario.blocks)):
            return
        latest_start = job.cluster.now - self.multiplier * statistics.median(job.durations)
        for attempt in job.cluster.running.values():
            if attempt.started < latest_start and not _has_twin(attempt.task):
                job.submit(attempt.task)


def detection_seconds(s: Scenario) -> float:
    """How long the plugin expects a fault to go unnoticed."""
    return profiles.patience(pulse_seconds(s), usual_gap=0.0)


@dataclass(frozen=True)
class RescueRemedy:
    """The plugin's use of its policies: sideline a straggler, and redo its work unless parity covers it."""

    copies: bool = True  # false is `ccam.rescue: false`, which leaves placement

    def review(self, job: SimulatedJob) -> None:
        cluster = job.cluster
        if job.detector.listen():
            self._sideline(job)
        for worker, since in cluster.sidelined.items():
            if attempt := cluster.running.get(worker):
                _note_hit(job, attempt, since)
                if self.copies:
                    self._relieve(job, attempt, cluster.now - since)
            for reader in list(cluster.readers.get(worker, ())) if self.copies else ():
                self._reroute(job, reader, worker, cluster.now - since)
        if self.copies and (job.hasty or rescue.overdue(cluster.now, job.scenario.block_seconds)):
            self._copy_overdue(job)

    def _sideline(self, job: SimulatedJob) -> None:
        cluster, monitors = job.cluster, job.detector.monitors
        job.speeds = {worker: monitor.profile.speed for worker, monitor in monitors.items()}
        suspects = {
            worker: each.since for worker, each in monitors.items() if each.profile.state != "healthy"
        }
        before, cluster.sidelined = (
            cluster.sidelined,
            suspects if len(suspects) < job.scenario.workers else {},
        )
        for worker in cluster.sidelined:
            job.idle.pop(worker, None)
        if recovered := [worker for worker in before if worker not in cluster.sidelined]:
            job.idle |= dict.fromkeys(worker for worker in recovered if worker not in cluster.running)
            for group in job.groups:
                job.decode(group)

    def _relieve(self, job: SimulatedJob, attempt: SimulatedRun, waited: float) -> None:
        s, task = job.scenario, attempt.task
        if task.target:
            job.abandon_decode(task)
            job.decode(task.group)
            return
        profile = job.detector.monitors[attempt.worker].profile
        silent = profile.state == "unresponsive"
        # A silent worker may have begun its task since its last pulse.
        begun = task.role == "plain" and (silent or not attempt.missing)
        if _has_twin(task):
            if all(other.worker in job.cluster.sidelined for other in task.attempts) and not task.queued:
                job.stop(task.attempts[-1])  # the next review replaces it
        elif (begun or task.role == "parity") and _covered(job, task.group):
            return
        elif begun:
            elapsed = job.cluster.now - attempt.step_started
            remaining = rescue.remaining_time(s.block_seconds, elapsed, waited, profile.speed)
            if rescue.worth_rescuing(waited, None if silent else remaining, s.block_seconds, bool(job.idle)):
                job.submit(task, urgent=True)
        elif waited >= rescue.wait_before_move(task.moves, hurried=not silent):
            task.moves += 1
            job.stop(attempt)
            job.submit(task, urgent=True)

    def _reroute(self, job: SimulatedJob, reader: SimulatedRun, straggler: int, waited: float) -> None:
        """Help a task that waits for data from a straggler."""
        cluster, data, monitor = job.cluster, reader.missing[-1], job.detector.monitors[straggler]
        if cluster.dependable_holders(data):
            cluster.proceed(reader)
        elif reader.task.target:
            job.abandon_decode(reader.task)
            job.decode(reader.task.group)
        elif data.load_seconds is not None:
            remaining = None if monitor.profile.state == "unresponsive" else data.nbytes / monitor.bandwidth
            if rescue.worth_rescuing(waited, remaining, data.load_seconds, idle_thread=True):
                cluster.load_instead(reader)

    def _copy_overdue(self, job: SimulatedJob) -> None:
        s, detector = job.scenario, job.detector
        usual = s.block_seconds * (1 + s.jitter) if job.durations else None
        for attempt in job.cluster.running.values() if job.idle else ():
            task, elapsed = attempt.task, job.cluster.now - attempt.step_started
            if task.role != "plain" or attempt.missing or task.decode or _has_twin(task):
                continue
            monitor = detector.monitors.get(attempt.worker)
            silent_pulses = monitor.profile.silence / detector.interval if monitor else 0.0
            stuck = rescue.overdue(elapsed, usual)
            if stuck or (
                job.hasty
                and not task.group.parities
                and rescue.behind_in_a_storm(elapsed, usual, silent_pulses)
            ):
                task.hit |= stuck
                job.submit(task, urgent=True)


def _note_hit(job: SimulatedJob, attempt: SimulatedRun, since: float) -> None:
    if not attempt.task.hit:
        done = 0.0 if attempt.missing else since - attempt.step_started
        attempt.task.hit, attempt.task.progress = True, done / job.scenario.block_seconds


def _covered(job: SimulatedJob, group: SimulatedGroup) -> bool:
    """As in the plugin, a parity counts only once it has its inputs."""
    if not group.parities:
        return False
    sidelined = job.cluster.sidelined

    def dependable(task: SimulatedTask) -> bool:
        if task.role == "plain" and task.queued and not task.done:
            return True
        return any(
            attempt.worker not in sidelined
            and attempt.source not in sidelined
            and not (task.role == "parity" and attempt.missing)
            for attempt in task.attempts
        )

    coming = sum(map(dependable, group.plain + group.parities))
    return race.parity_covers(group.k, len(job.available(group)) + coming)
