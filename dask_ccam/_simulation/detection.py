"""What the plugin would know of each straggler: simulated pulses go to the library's own `Profiles`.

A healthy worker raises no false alarm here, so only stragglers are followed, each beside one typical peer.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from dask_ccam import _tuning as tuning
from dask_ccam._scheduler.health import profiles, speed
from dask_ccam._simulation.cluster import SimulatedCluster
from dask_ccam._simulation.faults import FaultSchedule
from dask_ccam._simulation.scenario import Scenario

WORKER, PEER, READER = "worker", "peer", "reader"
MAX_CATCH_UP = 12  # pulses; long jobs are reviewed seldom, and older ones would not sway a verdict


def pulse_seconds(s: Scenario) -> float:
    return max(tuning.PULSE_INTERVAL, s.workers / tuning.PULSES_PER_SECOND)


class SimulatedPulse(NamedTuple):
    """What can be seen of a worker in one interval."""

    cpu_rate: float  # that it gets when it has work; 0 is silence
    peer_rate: float
    working: bool
    read: tuple[float, float] | None  # the bytes and the start of its oldest unfinished transfer


class WorkerMonitor:
    """One worker's profile, on a clock of its own that stands still while no pulse could change it."""

    def __init__(self, interval: float, bandwidth: float) -> None:
        self._interval, self._clock = interval, 0.0
        self._last: SimulatedPulse | None = None
        self._settled_at = 0.0
        self._profiles = profiles.Profiles()
        for name in WORKER, PEER:
            self._profiles.add(0.0, name, name)
        self._bandwidth = bandwidth
        self.profile = self._profiles.workers[WORKER]
        self.since = 0.0  # the job's age when it last kept up

    @property
    def unremarkable(self) -> bool:
        return self.profile.state == "healthy" and self.profile.speed == 1 and not self.profile.silence

    @property
    def bandwidth(self) -> float:
        link = self._profiles.links.slow.get(WORKER)
        return link.likely_bandwidth if link else self._bandwidth * self.profile.vigour

    def _is_settled(self, pulse: SimulatedPulse) -> bool:
        quiet = pulse.cpu_rate and not pulse.working and not pulse.read
        if pulse != self._last or (pulse.read and self.profile.state == "healthy"):
            # A bad sign fills the window soon, while a bad record takes longer to expire.
            bad = pulse.read or (pulse.cpu_rate < 1 and not quiet)
            memory = tuning.WINDOW if bad else max(tuning.EVIDENCE_LIFE, tuning.LINK_SUSPICION)
            self._last = pulse
            self._settled_at = self._clock + max(memory, profiles.patience(self._interval, 0.0))
        return self._clock > self._settled_at or bool(quiet and self.unremarkable)

    def hear(self, age: float, pulse: SimulatedPulse) -> None:
        if self._is_settled(pulse):
            return
        judge, wall = self._profiles, self._interval
        now = self._clock = self._clock + wall
        for name, rate, working in (PEER, pulse.peer_rate, True), (WORKER, pulse.cpu_rate, pulse.working):
            if rate:
                judge.hear(now, name)
                if working:
                    judge.record_effort(name, speed.Effort(now, wall, rate * wall, 1.0, speed.ANY_WORK))
        if pulse.read:
            nbytes, waited = pulse.read[0], age - pulse.read[1]
            judge.links.record(now, (PEER, READER), nbytes, nbytes / self._bandwidth, 0.0, finished=True)
            judge.links.record(now, (WORKER, READER), nbytes, waited, waited, finished=False)
        before = self.profile.since
        judge.review(now, wall)
        if self.profile.since != before or self.profile.state == "healthy":
            self.since = age - (now - self.profile.since)


class StragglerDetector:
    """Turns what the workers are doing into pulses."""

    def __init__(self, scenario: Scenario, faults: FaultSchedule, cluster: SimulatedCluster) -> None:
        self._s, self._faults, self._cluster = scenario, faults, cluster
        self.interval = pulse_seconds(scenario)
        self.monitors: dict[int, WorkerMonitor] = {}
        self._heard = 0  # pulses of each worker

    def listen(self) -> bool:
        """Hear the pulses that are due, and say whether there were any."""
        latest = math.floor(self._cluster.now / self.interval + 1e-9)
        if latest == self._heard:
            return False
        stragglers = self._faults.stragglers(self._cluster.now)
        for worker in sorted(self.monitors.keys() | stragglers.keys()):
            first = self._heard
            if worker not in self.monitors:
                self.monitors[worker] = WorkerMonitor(self.interval, self._s.bandwidth)
                # Its good record from before the fault counts too.
                first = max(0, int((stragglers[worker] - tuning.WINDOW) / self.interval))
            monitor = self.monitors[worker]
            for number in range(max(first, latest - MAX_CATCH_UP) + 1, latest + 1):
                age = number * self.interval
                monitor.hear(age, self._pulse(worker, age, probed=monitor.profile.state == "slow"))
            if worker not in stragglers and monitor.unremarkable:
                del self.monitors[worker]
        self._heard = latest
        return True

    def _pulse(self, worker: int, age: float, probed: bool) -> SimulatedPulse:
        s, run, readers = self._s, self._cluster.running.get(worker), self._cluster.readers.get(worker)
        stragglers = self._faults.stragglers(age - self.interval / 2)
        if s.fault == "link":
            oldest = next(iter(readers or ()), None)
            read = (oldest.missing[-1].nbytes, oldest.step_started) if oldest else None
            return SimulatedPulse(1.0, 1.0, False, read)
        rate = self._faults.speed if worker in stragglers else 1.0
        all_slow = s.fault == "slow" and 2 * len(stragglers) > s.workers + 1
        working = probed or bool(readers) or (run is not None and run.started < age)
        return SimulatedPulse(rate, self._faults.speed if all_slow else 1.0, working, None)
