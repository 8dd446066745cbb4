"""Workers that fetch a task's inputs and then compute it, and the clock that they share."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from dask_ccam._simulation.faults import FaultSchedule
from dask_ccam._simulation.scenario import Scenario


@dataclass(eq=False, slots=True)
class SimulatedChunk:
    """An input or a result, and the workers that hold it."""

    nbytes: float
    holders: list[int] = field(default_factory=list)
    load_seconds: float | None = None


@dataclass(eq=False, slots=True)
class SimulatedGroup:
    """Blocks that are coded together, of which any k will do."""

    k: int
    plain: list[SimulatedTask] = field(default_factory=list)
    parities: list[SimulatedTask] = field(default_factory=list)
    arrived: list[SimulatedChunk] = field(default_factory=list)
    seats: Counter[int] = field(default_factory=Counter)


@dataclass(eq=False, slots=True)
class SimulatedTask:
    """A block or a decode, which may be run more than once."""

    role: Literal["plain", "parity", "decode"]
    group: SimulatedGroup
    inputs: Sequence[SimulatedChunk]
    target: SimulatedTask | None = None  # the plain block that a decode stands in for
    decode: SimulatedTask | None = None
    attempts: list[SimulatedRun] = field(default_factory=list)
    queued: int = 0
    moves: int = 0
    done: bool = False  # or no longer needed
    hit: bool = False  # by a straggler, as far as the plugin can tell
    progress: float | None = None  # the share of it that was done by then


@dataclass(eq=False, slots=True)
class SimulatedRun:
    """One run of a task on one worker."""

    task: SimulatedTask
    worker: int
    started: float
    seconds: float  # of computing, on a healthy worker
    missing: list[SimulatedChunk]  # the last one is on its way
    source: int | None = None  # who sends that
    step_started: float = 0.0
    step: int = -1  # events of any other step are stale


class SimulatedCluster:
    """Runs the tasks that it is given, event by event."""

    def __init__(self, scenario: Scenario, faults: FaultSchedule) -> None:
        self._s, self._faults = scenario, faults
        self.now = 0.0
        self.busy_seconds = 0.0
        self.running: dict[int, SimulatedRun] = {}
        self.readers: defaultdict[int, dict[SimulatedRun, None]] = defaultdict(dict)
        self.sidelined: dict[int, float] = {}  # the suspects, each with the time since which it straggles
        self._sends_until = [0.0] * scenario.workers
        self._sending_debt = [0.0] * scenario.workers
        self._events: list[tuple[float, int, SimulatedRun]] = []
        self._steps = itertools.count()

    def start(
        self, task: SimulatedTask, worker: int, inputs: Sequence[SimulatedChunk], seconds: float
    ) -> SimulatedRun:
        missing = [data for data in reversed(inputs) if worker not in data.holders]
        attempt = self.running[worker] = SimulatedRun(task, worker, self.now, seconds, missing)
        if self._sends_until[worker] <= self.now:
            self._sending_debt[worker] = 0.0
        if self._s.latency:
            missing.append(SimulatedChunk(0))  # the order to run it
            self._work(attempt, self._s.latency)
        else:
            self.proceed(attempt)
        return attempt

    def stop(self, attempt: SimulatedRun) -> None:
        self._hang_up(attempt)
        attempt.step = -1
        self.busy_seconds += self.now - attempt.started
        del self.running[attempt.worker]

    def proceed(self, attempt: SimulatedRun) -> None:
        """Fetch the next input, from the holder with the shortest queue, or else compute."""
        if not attempt.missing:
            self._work(attempt, attempt.seconds)
            return
        self._hang_up(attempt)
        data, queues = attempt.missing[-1], self._sends_until
        source = attempt.source = min(self.dependable_holders(data) or data.holders, key=queues.__getitem__)
        seconds, start = data.nbytes / self._s.bandwidth, max(self.now, queues[source])
        queues[source] = self._faults.finish(source, start, seconds, sending=True)
        self._sending_debt[source] += seconds * self._s.sending_load
        self.readers[source][attempt] = None
        self._schedule(attempt, max(queues[source], self._faults.finish(attempt.worker, start, seconds)))

    def load_instead(self, attempt: SimulatedRun) -> None:
        """Give up on the input that is on its way, and make it again on the spot."""
        seconds = attempt.missing[-1].load_seconds
        assert seconds is not None
        self._work(attempt, seconds)

    def dependable_holders(self, data: SimulatedChunk) -> list[int]:
        return [worker for worker in data.holders if worker not in self.sidelined]

    def run_until(self, deadline: float) -> SimulatedRun | None:
        """Advance the clock to the next attempt that ends, or to the deadline."""
        events = self._events
        while events and events[0][0] <= deadline:
            time, step, attempt = heapq.heappop(events)
            if step != attempt.step:
                continue
            self.now, worker = time, attempt.worker
            if attempt.missing:
                attempt.missing.pop().holders.append(worker)
                self.proceed(attempt)
            elif debt := self._sending_debt[worker]:
                self._sending_debt[worker], began = 0.0, attempt.step_started
                self._work(attempt, debt)
                attempt.step_started = began
            else:
                return attempt
        assert deadline < math.inf, "the job is unfinished, and nothing is running"
        self.now = deadline
        return None

    def _work(self, attempt: SimulatedRun, seconds: float) -> None:
        self._hang_up(attempt)
        self._schedule(attempt, self._faults.finish(attempt.worker, self.now, seconds))

    def _hang_up(self, attempt: SimulatedRun) -> None:
        if attempt.source is not None:
            del self.readers[attempt.source][attempt]
            attempt.source = None

    def _schedule(self, attempt: SimulatedRun, end: float) -> None:
        attempt.step, attempt.step_started = next(self._steps), self.now
        heapq.heappush(self._events, (end, attempt.step, attempt))
