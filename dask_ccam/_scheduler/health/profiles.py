"""What is known about each worker, and the verdict on it: healthy, slow or unresponsive."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from dask_ccam import _tuning as tuning
from dask_ccam._protocol.snapshot import WorkerState
from dask_ccam._scheduler.health import speed as speeds
from dask_ccam._scheduler.health.links import Links
from dask_ccam._scheduler.health.speed import ANY_WORK, Effort, PeerRates


@dataclass
class Profile:
    """The recent measurements of one worker, and the verdict on it."""

    name: str
    heard: float
    state: WorkerState = "healthy"
    reason: str = ""
    speed: float = 1.0
    since: float = 0.0  # when it last kept up
    silence: float = 0.0
    accused: float = 0.0  # its last word before it was found unresponsive
    efforts: deque[Effort] = field(default_factory=lambda: deque(maxlen=12))
    timings: deque[tuple[float, Hashable, float]] = field(default_factory=lambda: deque(maxlen=3))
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
        self.patience = 0.0
        self._chosen_patience = chosen_patience
        self._cpu = PeerRates()
        self._throughput = PeerRates()
        self._gaps: deque[tuple[float, float]] = deque(maxlen=16)

    def add(self, now: float, worker: str, name: str) -> None:
        self.workers[worker] = Profile(name, heard=now)

    def remove(self, worker: str) -> None:
        self.workers.pop(worker, None)
        self.links.forget(worker)

    def state(self, worker: str) -> WorkerState:
        return self.workers[worker].state if worker in self.workers else "unresponsive"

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

    def record_throughput(
        self, now: float, worker: str, kind: Hashable, flops: float, seconds: float
    ) -> None:
        """Note a task of known size; `kind` tells which others it may be compared with."""
        if seconds >= tuning.NOISE and flops > 0:
            self.workers[worker].timings.append((now, kind, flops / seconds))
            self._throughput.record(now, kind, worker, flops / seconds)

    def usual_throughput(self, now: float, kind: Hashable, but: str) -> float | None:
        return self._throughput.usual(now, kind, but, life=float("inf"))

    def _timed_speed(self, now: float, worker: str) -> float | None:
        ratios = [
            rate / usual
            for then, kind, rate in self.workers[worker].timings
            if now - then < tuning.TIMING_LIFE and (usual := self._throughput.usual(then, kind, worker))
        ]
        return statistics.median_high(ratios) if len(ratios) >= 2 else None

    def review(self, now: float, interval: float) -> list[str]:
        """Judge every worker, given that each reports once an `interval`. Returns those that changed."""
        self.links.review(now)
        gap = max((gap for then, gap in self._gaps if now - then < tuning.MEMORY), default=0.0)
        # Silence counts from the last word of any worker, so a stalled scheduler accuses nobody.
        latest = max((profile.heard for profile in self.workers.values()), default=now)
        self.patience = patience(interval, gap, self._chosen_patience)
        changed = []
        for worker, profile in self.workers.items():
            profile.silence = latest - profile.heard
            state, profile.reason = self._judge(now, worker, profile)
            if state != profile.state:
                if profile.state == "healthy":
                    profile.since = profile.heard if state == "unresponsive" else now - tuning.MIN_EVIDENCE
                profile.state = state
                changed.append(worker)
        self._centre_speeds()
        return changed

    def _centre_speeds(self) -> None:
        """Noise puts each worker a little behind the others, so measure from the middle one."""
        heard = [profile for profile in self.workers.values() if profile.state != "unresponsive"]
        middle = min(1.0, statistics.median_high(p.speed for p in heard)) if heard else 1.0
        for profile in heard:
            speed = profile.speed / max(middle, tuning.MIN_SPEED)
            profile.speed = 1.0 if speed > tuning.LIKE_PEERS_ABOVE else max(speed, tuning.MIN_SPEED)

    def _judge(self, now: float, worker: str, profile: Profile) -> tuple[WorkerState, str]:
        # Patience grows as the cluster falls idle, but only a sign of life is a recovery.
        still = profile.state == "unresponsive" and profile.heard < profile.accused + tuning.NOISE
        if still or profile.silence > self.patience:
            profile.accused = profile.accused if still else profile.heard
            self.links.forget(worker)
            return "unresponsive", f"silent for {profile.silence:.1f} s"
        cpu = speeds.cpu_speed(worker, profile.efforts, self._cpu, now)
        timed = self._timed_speed(now, worker)
        profile.speed = min(1.0 if cpu is None else cpu, 1.0 if timed is None else timed)
        threshold = tuning.SLOW_BELOW if profile.state == "healthy" else tuning.RECOVERED_ABOVE
        if cpu is not None and cpu < threshold:
            self.links.forget(worker)
            return "slow", f"gets {cpu:.0%} of the CPU time of its peers"
        if (
            timed is not None
            and timed < tuning.SLOW_BELOW
            and now - profile.timings[-1][0] < tuning.EVIDENCE_LIFE
        ):
            return "slow", f"its tasks take {1 / timed:.0f} times as long as its peers'"
        link = self.links.slow.get(worker)
        if link and now - link.time < tuning.LINK_SUSPICION:
            return "slow", f"its link moves {link.bandwidth / 1e6:.1f} MB/s or less"
        return "healthy", ""
