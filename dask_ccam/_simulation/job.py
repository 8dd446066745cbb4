"""One product: its groups of blocks, where their tasks run, and when a group is done."""

from __future__ import annotations

import itertools
import random
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from dask_ccam._products.scheduler.redundancy import DECODE_SPEEDUP
from dask_ccam._scheduler.placement import policy as placement
from dask_ccam._simulation.machines import Attempt, Data, Machines
from dask_ccam._simulation.scenario import Scenario
from dask_ccam._simulation.sky import Sky

Layout = tuple[range, range, int]  # a group's rows and columns of blocks, and its parities

SHORTLIST = 3  # idle workers that are weighed besides those with an input; the rest are no different


@dataclass(eq=False, slots=True)
class Group:
    k: int
    plain: list[Task] = field(default_factory=list)
    parities: list[Task] = field(default_factory=list)
    arrived: list[Data] = field(default_factory=list)
    seats: Counter[int] = field(default_factory=Counter)


@dataclass(eq=False, slots=True)
class Task:
    role: Literal["plain", "parity", "decode"]
    group: Group
    inputs: Sequence[Data]
    target: Task | None = None  # the plain block that a decode stands in for
    decode: Task | None = None
    attempts: list[Attempt] = field(default_factory=list)
    queued: int = 0
    done: bool = False  # or no longer needed
    hit: bool = False  # by a straggler, as far as the plugin can tell
    progress: float | None = None  # the share of it that was done by then


class Job:
    def __init__(
        self, scenario: Scenario, layouts: Iterable[Layout], copies: int, sky: Sky, seed: str
    ) -> None:
        self.scenario, self.sky = scenario, sky
        self.machines = Machines(scenario, sky)
        self.idle = dict.fromkeys(range(scenario.workers))  # and not shunned
        self.speeds: dict[int, float] = {}  # of the workers that are known to be slow
        self.durations: list[float] = []  # of the finished blocks
        self.useful_seconds = 0.0
        self.decoded = 0
        self.hasty = False  # late blocks get a second copy at once
        self.owed = scenario.blocks
        self._random = random.Random(seed)
        self._queue: deque[Task] = deque()
        self._decodes: deque[Task] = deque()
        # Who holds a chunk matters only for `stragglers`, which are the first workers.
        chunks = [
            Data(scenario.chunk_bytes, [index % scenario.workers], scenario.load_seconds)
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
        spare: list[Task] = []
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

    def submit(self, task: Task, urgent: bool = False) -> None:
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

    def _start(self, task: Task) -> None:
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
        task.attempts.append(self.machines.start(task, worker, task.inputs, seconds))

    def stop(self, attempt: Attempt) -> None:
        attempt.task.attempts.remove(attempt)
        self.machines.stop(attempt)
        if attempt.worker not in self.machines.shunned:
            self.idle[attempt.worker] = None

    def _close(self, task: Task) -> None:
        task.done = True
        for attempt in list(task.attempts):
            self.stop(attempt)

    def finish(self, attempt: Attempt) -> None:
        task, group = attempt.task, attempt.task.group
        self._close(task)
        if task.target:
            self.decoded += 1
            self.useful_seconds += self.scenario.block_seconds
            self._deliver(task.target)
        else:
            group.arrived.append(Data(self.scenario.block_bytes, [attempt.worker]))
        if task.role == "plain":
            self.useful_seconds += attempt.seconds
            self.durations.append(self.machines.now - attempt.started)
            self._deliver(task)
        self.decode(group)

    def _deliver(self, block: Task) -> None:
        self.owed -= 1
        self._close(block)
        if block.decode:
            self._close(block.decode)
        if all(task.done for task in block.group.plain):
            for parity in block.group.parities:
                self._close(parity)

    def available(self, group: Group) -> list[Data]:
        return [data for data in group.arrived if self.machines.dependable_holders(data)]

    def decode(self, group: Group) -> None:
        """Once any k blocks are in, a decode races each plain block that is missing."""
        if (
            not group.parities
            or len(group.arrived) < group.k
            or len(blocks := self.available(group)) < group.k
        ):
            return
        for block in group.plain:
            if not block.done and not block.decode:
                block.decode = Task("decode", group, blocks[: group.k], target=block)
                self.submit(block.decode)

    def abandon_decode(self, task: Task) -> None:
        assert task.target
        self._close(task)
        task.target.decode = None


def _group(left: list[Data], right: list[Data], parities: int) -> Group:
    group = Group(len(left) * len(right))
    group.plain = [Task("plain", group, pair) for pair in itertools.product(left, right)]
    group.parities = [Task("parity", group, left + right) for _ in range(parities)]
    return group
