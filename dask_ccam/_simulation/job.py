"""One product: its groups of blocks, where their tasks run, and when a group is done."""

from __future__ import annotations

import itertools
import random
from collections import deque
from collections.abc import Iterable

from dask_ccam._products.scheduler.redundancy import DECODE_SPEEDUP
from dask_ccam._scheduler.placement import policy as placement
from dask_ccam._simulation.cluster import (
    SimulatedChunk,
    SimulatedCluster,
    SimulatedGroup,
    SimulatedRun,
    SimulatedTask,
)
from dask_ccam._simulation.detection import StragglerDetector
from dask_ccam._simulation.faults import FaultSchedule
from dask_ccam._simulation.scenario import Scenario

Layout = tuple[range, range, int]  # a group's rows and columns of blocks, and its parities

SHORTLIST = 3  # idle workers that are weighed besides those with an input; the rest are no different


class SimulatedJob:
    """The scheduler's part in one product."""

    def __init__(
        self, scenario: Scenario, layouts: Iterable[Layout], copies: int, faults: FaultSchedule, seed: str
    ) -> None:
        self.scenario = scenario
        self.cluster = SimulatedCluster(scenario, faults)
        self.detector = StragglerDetector(scenario, faults, self.cluster)
        self.idle = dict.fromkeys(range(scenario.workers))  # and not sidelined
        self.speeds: dict[int, float] = {}  # of the workers that are known to be slow
        self.durations: list[float] = []  # of the finished blocks
        self.useful_seconds = 0.0
        self.decoded = 0
        self.hasty = False  # late blocks get a second copy at once
        self.owed = scenario.blocks
        self._random = random.Random(seed)
        self._queue: deque[SimulatedTask] = deque()
        self._decodes: deque[SimulatedTask] = deque()
        # Who holds a chunk matters only for `stragglers`, which are the first workers.
        chunks = [
            SimulatedChunk(scenario.chunk_bytes, [index % scenario.workers], scenario.load_seconds)
            for index in range(sum(scenario.grid))
        ]
        left, right = chunks[: scenario.grid[0]], chunks[scenario.grid[0] :]
        self.groups = [
            _group([left[i] for i in rows], [right[j] for j in columns], parities)
            for rows, columns, parities in layouts
        ]
        self._queue_by_waves(copies)

    def _queue_by_waves(self, copies: int) -> None:
        """Redundant tasks follow the plain blocks of their wave, so they take idle threads first."""
        spare: list[SimulatedTask] = []
        wave = 0
        for group in self.groups:
            for task in group.plain:
                self.submit(task)
            # In order, the blocks that `stragglers` hits would always be the first to be copied.
            spare += group.parities + self._random.sample(group.plain * copies, group.k * copies)
            if (wave := wave + group.k) >= self.scenario.workers or group is self.groups[-1]:
                for task in spare:
                    self.submit(task)
                spare, wave = [], 0

    def submit(self, task: SimulatedTask, urgent: bool = False) -> None:
        task.queued += 1
        if task.role == "decode":
            self._decodes.append(task)
        elif urgent:
            self._queue.appendleft(task)
        else:
            self._queue.append(task)

    def dispatch(self) -> None:
        for queue in self._decodes, self._queue:
            while queue and self.idle:
                task = queue.popleft()
                task.queued -= 1
                if not task.done:
                    self._start(task)

    def _start(self, task: SimulatedTask) -> None:
        s, idle = self.scenario, self.idle
        at_hand = dict.fromkeys(itertools.islice(idle, SHORTLIST), 0.0)
        for data in task.inputs:
            for worker in data.holders:
                if worker in idle:
                    at_hand[worker] = at_hand.get(worker, 0.0) + data.nbytes
        nbytes, seats = sum(data.nbytes for data in task.inputs), task.group.seats
        candidates = [
            placement.Candidate(
                address=str(worker),
                speed=self.speeds.get(worker, 1.0),
                transfer=(nbytes - held) / s.bandwidth,
                siblings=0 if task.target else seats.get(worker, 0),
            )
            for worker, held in at_hand.items()
        ]
        mixing = 0.0 if task.role == "plain" else nbytes / s.combine_rate
        mixing, multiplying = (mixing / DECODE_SPEEDUP, 0.0) if task.target else (mixing, s.block_seconds)
        worker = int(placement.choose(candidates, mixing + multiplying).address)
        seats[worker] += 1
        del idle[worker]
        seconds = mixing + multiplying * (1 + s.jitter * self._random.expovariate(1))
        task.attempts.append(self.cluster.start(task, worker, task.inputs, seconds))

    def stop(self, attempt: SimulatedRun) -> None:
        attempt.task.attempts.remove(attempt)
        self.cluster.stop(attempt)
        if attempt.worker not in self.cluster.sidelined:
            self.idle[attempt.worker] = None

    def _close(self, task: SimulatedTask) -> None:
        task.done = True
        for attempt in list(task.attempts):
            self.stop(attempt)

    def finish(self, attempt: SimulatedRun) -> None:
        task, group = attempt.task, attempt.task.group
        self._close(task)
        if task.target:
            self.decoded += 1
            self.useful_seconds += self.scenario.block_seconds
            self._deliver(task.target)
        else:
            group.arrived.append(SimulatedChunk(self.scenario.block_bytes, [attempt.worker]))
        if task.role == "plain":
            self.useful_seconds += attempt.seconds
            self.durations.append(self.cluster.now - attempt.started)
            self._deliver(task)
        self.decode(group)

    def _deliver(self, block: SimulatedTask) -> None:
        self.owed -= 1
        self._close(block)
        if block.decode:
            self._close(block.decode)
        if all(task.done for task in block.group.plain):
            for parity in block.group.parities:
                self._close(parity)

    def available(self, group: SimulatedGroup) -> list[SimulatedChunk]:
        return [data for data in group.arrived if self.cluster.dependable_holders(data)]

    def decode(self, group: SimulatedGroup) -> None:
        """Once any k blocks are in, a decode races each plain block that is missing."""
        if (
            not group.parities
            or len(group.arrived) < group.k
            or len(blocks := self.available(group)) < group.k
        ):
            return
        for block in group.plain:
            if not block.done and not block.decode:
                block.decode = SimulatedTask("decode", group, blocks[: group.k], target=block)
                self.submit(block.decode)

    def abandon_decode(self, task: SimulatedTask) -> None:
        assert task.target
        self._close(task)
        task.target.decode = None


def _group(left: list[SimulatedChunk], right: list[SimulatedChunk], parities: int) -> SimulatedGroup:
    group = SimulatedGroup(len(left) * len(right))
    group.plain = [SimulatedTask("plain", group, pair) for pair in itertools.product(left, right)]
    group.parities = [SimulatedTask("parity", group, left + right) for _ in range(parities)]
    return group
