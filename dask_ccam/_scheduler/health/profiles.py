"""What is known about each worker, and the verdict on it."""

from __future__ import annotations

import statistics
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from dask_ccam import _tuning as tuning
from dask_ccam._protocol.snapshot import WorkerState
from dask_ccam._scheduler.health import progress
from dask_ccam._scheduler.health import speed as speeds
from dask_ccam._scheduler.health.durations import Durations, Work
from dask_ccam._scheduler.health.links import Links
from dask_ccam._scheduler.health.progress import Timing
from dask_ccam._scheduler.health.speed import ANY_WORK, Effort, PeerRates


class Charge(NamedTuple):
    """A verdict that rests on no measurement."""

    state: WorkerState
    reason: str
    until: float


@dataclass
class Profile:
    """The recent measurements of one worker, and the verdict on it."""

    name: str
    heard: float
    state: WorkerState = "healthy"
    reason: str = ""
    speed: float = 1.0  # at its tasks
    vigour: float = 1.0  # at all else, such as sending a result: its share of CPU time
    since: float = 0.0  # when it last kept up
    silence: float = 0.0
    asked: float = 0.0  # for a pulse out of turn
    accused: float = 0.0  # its last word before it was found unresponsive
    efforts: deque[Effort] = field(default_factory=lambda: deque(maxlen=12))
    timings: list[Timing] = field(default_factory=list)
    paces: deque[float] = field(default_factory=lambda: deque(maxlen=tuning.PACES))  # of attempts in time
    paces_until: float = 0.0
    steady_pace: float = 1.0  # it is no part of its speed: to place by it unbalances short rounds
    evidence_until: float = 0.0  # then its timings no longer keep it out
    on_trial: bool = False  # it is out for its work alone
    relapses: int = 0  # the times that such evidence has expired since an attempt was last on time
    charge: Charge | None = None
    latencies: deque[float] = field(default_factory=lambda: deque(maxlen=tuning.HISTORY))
    tasks: int = 0
    rescued_tasks: int = 0
    punctual_since: float = 0.0  # of its event loop

    def record_stall(self, now: float, wall: float, lag: float) -> None:
        """Its event loop was `lag` late in the last `wall` seconds.

        Any busy worker is a little late now and then, which must not excuse a slow link for ever.
        """
        forgiven = max(self.punctual_since, now - tuning.STALL_CREDIT) + 2 * wall
        self.punctual_since = now if lag > tuning.LONG_STALL_SHARE * wall else min(now, forgiven)

    def probe_due(self, now: float, holds_up_readers: bool) -> bool:
        """A probe takes what little CPU time a slow worker has, so its results go out first.

        Not for so long that the evidence against it would expire.
        """
        fresh = bool(self.efforts) and now - self.efforts[-1].time < tuning.EVIDENCE_LIFE / 2
        return not (holds_up_readers and fresh)

    def renew_evidence(self, now: float) -> None:
        life = tuning.EVIDENCE_LIFE * 2.0 ** min(self.relapses, 30)
        self.evidence_until = now + min(life, tuning.LONGEST_PAUSE)

    def accuse(self, state: WorkerState, reason: str, until: float) -> None:
        if self.charge is None or until >= self.charge.until:
            self.charge = Charge(state, reason, until)

    @property
    def excused_speed(self) -> float:
        """By which its attempts are late. A suspicion is no reason to wait longer for them."""
        return self.speed if self.state == "healthy" and not progress.is_in_doubt(self.timings) else 1.0

    def responsive_for(self, now: float) -> float:
        return self.heard - self.punctual_since if now - self.heard < tuning.STALL else 0.0


def patience(interval: float, usual_gap: float, chosen: float | None = None) -> float:
    """The silence after which a worker is suspected.

    Unless an operator has chosen it, it grows where busy workers often answer late.
    """
    return max(tuning.MISSED_PULSES * interval, chosen or min(1.2 * usual_gap, tuning.HICCUP))


class Profiles:
    """Judges each worker against its peers."""

    def __init__(self, chosen_patience: float | None = None) -> None:
        self.workers: dict[str, Profile] = {}
        self.links = Links()
        self.durations = Durations()
        self.patience = self._prompt_patience = 0.0
        self._chosen_patience = chosen_patience
        self._cpu = PeerRates()
        self._gaps: deque[tuple[float, float]] = deque(maxlen=16)

    def add(self, now: float, worker: str, name: str) -> None:
        self.workers[worker] = Profile(name, heard=now)

    def remove(self, worker: str) -> None:
        self.workers.pop(worker, None)
        self.links.forget(worker)

    def state(self, worker: str) -> WorkerState:
        return self.workers[worker].state if worker in self.workers else "unresponsive"

    def answers(self, worker: str) -> bool:
        return self.state(worker) != "unresponsive"

    def is_on_trial(self, worker: str) -> bool:
        return self.answers(worker) and self.workers[worker].on_trial

    def hear(self, now: float, worker: str, cpu_rate: float = 0.0) -> None:
        profile = self.workers[worker]
        # A late answer from a worker that was computing all along is the cluster's habit, not a fault.
        if now - profile.heard > tuning.STALL and self.load(now, cpu_rate) >= tuning.IDLE_BELOW:
            self._gaps.append((now, now - profile.heard))
        profile.heard = max(profile.heard, now)

    def record_effort(self, worker: str, effort: Effort) -> None:
        profile = self.workers[worker]
        profile.efforts.append(effort)
        rate = effort.cpu / effort.wall
        if profile.state != "healthy" and rate > (self._cpu.usual(effort.time, effort.kind, worker) or 0.0):
            return  # that may be its probe, which says nothing of what its tasks need
        if effort.kind != ANY_WORK:
            self._cpu.record(effort.time, effort.kind, worker, rate)
            self._cpu.record(effort.time, (effort.kind, "thread"), worker, rate / effort.threads)
        if rate >= tuning.MIN_CPU_RATE and profile.state == "healthy":
            self._cpu.record(effort.time, ANY_WORK, worker, min(1.0, rate / effort.threads))

    def record_rest(self, worker: str) -> None:
        """An interval in which a worker had time to spare. Odd stalls between such do not add up."""
        profile = self.workers[worker]
        if profile.state == "healthy":
            profile.efforts = deque(
                (e for e in profile.efforts if e.kind != ANY_WORK), profile.efforts.maxlen
            )

    def load(self, now: float, cpu_rate: float) -> float:
        """A use of CPU time, as a share of a working peer's."""
        return cpu_rate / (self._cpu.usual(now, ANY_WORK) or 1.0)

    def record_latency(self, worker: str, seconds: float) -> None:
        profile = self.workers[worker]
        profile.tasks += 1
        profile.latencies.append(seconds)

    def record_work(
        self, now: float, worker: str, work: Work, seconds: float, own_fault: bool = False
    ) -> None:
        """An attempt has finished. If it was late, that may be known to be the task's `own_fault`."""
        profile, pace = self.workers[worker], self.durations.pace(now, worker, work, seconds)
        if pace == 1 and seconds > tuning.STALL and not work.counted:
            profile.paces.append((self.durations.quick(work) or seconds) / seconds)
            profile.paces_until = now + max(tuning.TIMING_LIFE, progress.KEPT * seconds)
            profile.steady_pace = progress.steady_pace(profile.paces)
        if profile.state == "healthy":
            self.durations.record(work, seconds * (1.0 if pace == 1 else profile.speed))
        if pace is not None and not own_fault and (pace < 1 or profile.timings or profile.relapses):
            self.record_timing(worker, Timing(now - seconds, now, pace, work.counted or pace == 1, work.kind))

    def record_timing(self, worker: str, timing: Timing) -> None:
        profile = self.workers[worker]
        profile.timings = progress.latest([*profile.timings, timing], timing.ended)
        profile.renew_evidence(timing.ended)
        if profile.timings[-1].pace >= tuning.RECOVERED_ABOVE:
            profile.relapses = 0
        if all(timing.pace == 1 for timing in profile.timings):
            profile.timings = []

    def review(self, now: float, interval: float) -> list[str]:
        """Judge every worker, given that each reports once an `interval`. Returns those that changed."""
        self.links.review(now)
        gap = max((gap for then, gap in self._gaps if now - then < tuning.MEMORY), default=0.0)
        # Silence counts from the last word of any worker, so a stalled scheduler accuses nobody.
        latest = max((profile.heard for profile in self.workers.values()), default=now)
        self.patience = patience(interval, gap, self._chosen_patience)
        self._prompt_patience = patience(tuning.PULSE_INTERVAL, gap, self._chosen_patience)
        verdicts = {}
        for worker, profile in self.workers.items():
            profile.silence, was_on_trial, profile.on_trial = latest - profile.heard, profile.on_trial, False
            verdicts[worker] = self._judge(now, worker, profile)
            if was_on_trial and not profile.on_trial and profile.timings:
                profile.relapses += profile.timings[-1].pace < tuning.RECOVERED_ABOVE
        self._keep_half(verdicts)
        changed = []
        for worker, profile in self.workers.items():
            state, profile.reason = verdicts[worker]
            if state != profile.state:
                if profile.state == "healthy":
                    profile.since = profile.heard if state == "unresponsive" else now - tuning.MIN_EVIDENCE
                profile.state = state
                changed.append(worker)
        self._centre_speeds()
        return changed

    def _keep_half(self, verdicts: dict[str, tuple[WorkerState, str]]) -> None:
        """Of the workers that answer. Where more seem to be bad, the cause is likely to be common to all."""
        heard = [worker for worker, (state, _) in verdicts.items() if state != "unresponsive"]
        out = [worker for worker in heard if verdicts[worker][0] != "healthy"]
        out.sort(key=lambda worker: (self.workers[worker].state == "healthy", self.workers[worker].speed))
        for worker in out[len(heard) // 2 :]:
            verdicts[worker], self.workers[worker].on_trial = ("healthy", ""), False

    def _centre_speeds(self) -> None:
        """Noise puts each worker a little behind the others, so measure from the middle one."""
        heard = [profile for profile in self.workers.values() if profile.state != "unresponsive"]
        middle = min(1.0, statistics.median_high(p.speed for p in heard)) if heard else 1.0
        for profile in heard:
            speed = profile.speed / max(middle, tuning.MIN_SPEED)
            profile.speed = 1.0 if speed > tuning.LIKE_PEERS_ABOVE else max(speed, tuning.MIN_SPEED)
            profile.vigour = (
                1.0 if profile.vigour > tuning.LIKE_PEERS_ABOVE else max(profile.vigour, profile.speed)
            )

    def _judge(self, now: float, worker: str, profile: Profile) -> tuple[WorkerState, str]:
        # Patience grows as the cluster falls idle, but only a sign of life is a recovery.
        still = profile.state == "unresponsive" and profile.heard < profile.accused + tuning.NOISE
        unanswered = (
            profile.silence - (profile.asked - profile.heard) if profile.asked > profile.heard else 0.0
        )
        if still or profile.silence > self.patience or unanswered > self._prompt_patience:
            profile.accused = profile.accused if still else profile.heard
            self.links.forget(worker)
            return "unresponsive", f"silent for {profile.silence:.1f} s"
        cpu = speeds.cpu_speed(worker, profile.efforts, self._cpu, now)
        timings = profile.timings = progress.latest(profile.timings, now) if profile.timings else []
        profile.vigour = 1.0 if cpu is None else min(1.0, cpu)
        profile.speed = min(profile.vigour, progress.likely_pace(timings)) if timings else profile.vigour
        if now > profile.paces_until:
            profile.paces.clear()
            profile.steady_pace = 1.0
        threshold = tuning.SLOW_BELOW if profile.state == "healthy" else tuning.RECOVERED_ABOVE
        if profile.vigour < threshold:
            self.links.forget(worker)
            return "slow", f"gets {cpu:.0%} of the CPU time of its peers"
        if profile.charge and now < profile.charge.until:
            return profile.charge.state, profile.charge.reason
        if timings and (pace := progress.proven_pace(timings)) < threshold:
            profile.on_trial = now < profile.evidence_until
            if profile.on_trial and not pace:
                return "failing", "it fails tasks that other workers can do"
            if profile.on_trial:
                return "slow", f"its tasks take {1 / pace:.0f} times as long as its peers', or longer"
        link = self.links.slow.get(worker)
        if link and now - link.time < tuning.LINK_SUSPICION:
            if link.dead:
                return "slow", "it and a peer cannot reach each other"
            return "slow", f"its link moves {link.bandwidth / 1e6:.1f} MB/s or less"
        return "healthy", ""
