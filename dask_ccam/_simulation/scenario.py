"""What is simulated: the cluster, the product and the faults."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, get_args

from dask_ccam._products.scheduler.redundancy import COMBINE_RATE

FaultKind = Literal["slow", "freeze", "link"]

OCCUPANCY = 0.8  # of the workers by the default product, so that redundancy has somewhere to run
MAX_BLOCKS = 100_000
MIN_BLOCK_SECONDS = 1e-6
MAX_SECONDS = 86_400
MAX_BYTES = 1e12
MAX_JITTER = 100
MAX_SLOWDOWN = 10_000
MAX_SPELLS_PER_BLOCK = 100
MAX_DRAWS = 5_000_000  # spells times workers, in one job


def default_grid(workers: int) -> tuple[int, int]:
    """The most output blocks that leave a fifth of the workers idle, in a grid that is roughly square."""
    blocks = max(1, int(OCCUPANCY * workers))
    columns = range(math.isqrt(blocks), max(1, math.isqrt(blocks // 2)) - 1, -1)
    return max(((blocks // n, n) for n in columns), key=math.prod)


@dataclass(frozen=True)
class Scenario:
    """Times are seconds on a healthy worker, which has one thread; rates are bytes a second."""

    workers: int = 50
    grid: tuple[int, int] = default_grid(50)  # of output blocks, each from one chunk of either operand
    block_seconds: float = 2.0
    jitter: float = 0.05  # the mean of an exponential that is added to it, as a share of it
    chunk_bytes: float = 50e6
    block_bytes: float = 50e6
    load_seconds: float | None = 0.2  # to make an input chunk again; None if that cannot be done
    bandwidth: float = 1.25e9
    combine_rate: float = COMBINE_RATE
    sending_load: float = 0.0  # the share of a worker's CPU that it takes to send
    latency: float = 0.0  # for a task to reach its worker, and its end to be reported
    overhead: float = 0.0  # of any job, for submitting it and collecting its result
    probability: float = 0.1  # that a worker straggles
    stragglers: int | None = None  # or exactly so many, starting with those that hold the inputs
    fault: FaultKind = "slow"
    slowdown: float = 10.0
    onset: float = 0.0  # the job's age when the faults begin
    spell: float | None = None  # between fresh draws of the stragglers; None is one draw a job

    def __post_init__(self) -> None:
        def require(holds: bool, name: str, what: str) -> None:
            if not holds:
                raise ValueError(f"{name} must be {what}, not {getattr(self, name)!r}")

        require(self.workers >= 1, "workers", "at least 1")
        require(min(self.grid) >= 1 and self.blocks <= MAX_BLOCKS, "grid", f"1 to {MAX_BLOCKS:,} blocks")
        day = f"{MAX_SECONDS:,} s"
        require(MIN_BLOCK_SECONDS <= self.block_seconds <= MAX_SECONDS, "block_seconds", f"1e-06 to {day}")
        for name in "chunk_bytes", "block_bytes":
            require(0 < getattr(self, name) <= MAX_BYTES, name, "positive and at most 1 TB")
        largest = max(self.chunk_bytes, self.block_bytes)
        for name in "bandwidth", "combine_rate":
            require(getattr(self, name) * MAX_SECONDS >= largest, name, f"enough for one chunk in {day}")
        for name in "load_seconds", "latency", "overhead", "onset":
            require(0 <= (getattr(self, name) or 0) <= MAX_SECONDS, name, f"between 0 and {day}")
        require(0 <= self.jitter <= MAX_JITTER, "jitter", f"between 0 and {MAX_JITTER}")
        for name in "probability", "sending_load":
            require(0 <= getattr(self, name) <= 1, name, "between 0 and 1")
        require(0 <= (self.stragglers or 0) <= self.workers, "stragglers", f"between 0 and {self.workers}")
        require(self.fault in get_args(FaultKind), "fault", f"one of {', '.join(get_args(FaultKind))}")
        require(1 <= self.slowdown <= MAX_SLOWDOWN, "slowdown", f"between 1 and {MAX_SLOWDOWN:,}")
        if self.spell is not None:
            require(self.stragglers is None, "stragglers", "left out when they are drawn for each spell")
            require(self.probability < 1, "probability", "below 1 when there are spells")
            shortest = max(
                self.task_seconds / MAX_SPELLS_PER_BLOCK, self.job_seconds * self.workers / MAX_DRAWS
            )
            require(shortest <= self.spell < math.inf, "spell", f"finite and at least {shortest:.3g} s here")

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def task_seconds(self) -> float:
        """To fetch both chunks of a block and multiply them, undisturbed."""
        return self.block_seconds * (1 + self.jitter) + 2 * self.chunk_bytes / self.bandwidth

    @property
    def straggler_speed(self) -> float:
        return 0.0 if self.fault == "freeze" else 1 / self.slowdown

    @property
    def job_seconds(self) -> float:
        """Roughly how long a job lasts when stragglers come and go."""
        readers = min(self.workers, max(self.grid))
        queueing = (readers * self.chunk_bytes + self.block_bytes) / self.bandwidth
        task = self.task_seconds + queueing + self.latency + (self.load_seconds or 0)
        mean_speed = 1 - self.probability * (1 - self.straggler_speed) if self.spell else 1
        return (self.blocks / self.workers + 1) * task / mean_speed
