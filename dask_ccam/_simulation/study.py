"""Run many jobs under each strategy, and sum them up."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from dask_ccam import _tuning as tuning
from dask_ccam._products.client.plan import PlannedGroup
from dask_ccam._scheduler.health.frequency import StragglerRate
from dask_ccam._simulation.detection import MAX_CATCH_UP, pulse_seconds
from dask_ccam._simulation.faults import FaultSchedule
from dask_ccam._simulation.job import SimulatedJob
from dask_ccam._simulation.scenario import Scenario
from dask_ccam._simulation.strategies import StragglerEstimate, Strategy, layouts, planned_groups

LEARNING_JOBS = 3  # that "auto" sees before it is timed
# A step is one task, or one pulse of a straggler.
MAX_STEPS = 2_000_000  # for each strategy
DEFAULT_STEPS = 200_000
REVIEW_SECONDS = 0.05
REVIEW_RESOLUTION = 0.025  # long jobs are reviewed less often, at this share of their age


@dataclass(frozen=True)
class StrategyOutcome:
    """One strategy's jobs. All but `seconds` are means."""

    seconds: list[float]
    worker_seconds: float  # for which workers had a task: fetching, computing or stuck
    useful_seconds: float  # what the products that gave the answer take a healthy worker
    parities: float  # in each group
    decoded_blocks: float

    def summary(self) -> dict[str, float]:
        return {
            "mean": float(np.mean(self.seconds)),
            "median": float(np.median(self.seconds)),
            "p99": float(np.percentile(self.seconds, 99)),
            "useful_share": self.useful_seconds / self.worker_seconds,
            "worker_seconds": self.worker_seconds,
            "parities": self.parities,
            "decoded_blocks": self.decoded_blocks,
        }


@dataclass(frozen=True)
class Study:
    """Every strategy's outcome in one scenario."""

    scenario: Scenario
    jobs: int
    seed: int
    outcomes: dict[str, StrategyOutcome]

    def to_dict(self) -> dict[str, Any]:
        strategies = {name: outcome.summary() for name, outcome in self.outcomes.items()}
        return {
            "scenario": asdict(self.scenario),
            "jobs": self.jobs,
            "seed": self.seed,
            "strategies": strategies,
        }


def job_steps(s: Scenario, parities: int = 0) -> int:
    """Roughly what it takes to simulate one job."""
    tasks = s.blocks + parities * (s.blocks // 4 + 1) + s.workers // 10
    reviews = (1 + math.log1p(s.job_seconds)) / REVIEW_RESOLUTION
    pulses = min(s.job_seconds / pulse_seconds(s), MAX_CATCH_UP * reviews)
    if s.spell:
        draws = s.workers * s.job_seconds / s.spell
        return round(tasks + pulses * s.workers * min(1, 3 * s.probability) + draws / 100)
    stragglers = s.probability * s.workers if s.stragglers is None else s.stragglers
    return round(tasks + pulses * stragglers / 20)  # most of them change nothing, and are skipped


def default_jobs(s: Scenario, parities: int = 0) -> int:
    """As many as take seconds, not minutes, to simulate."""
    size = max(s.blocks, s.workers)
    jobs = min(1000, max(25_000 // size, min(100, 100_000 // size)))
    return max(1, min(jobs, DEFAULT_STEPS // job_steps(s, parities)))


def max_jobs(s: Scenario, parities: int) -> int:
    return max(1, MAX_STEPS // job_steps(s, parities))


def run_job(
    s: Scenario, groups: list[PlannedGroup], strategy: Strategy, estimate: StragglerEstimate, seed: str
) -> SimulatedJob:
    faults = FaultSchedule(s, f"faults {seed}")
    job = SimulatedJob(
        s, layouts(s, groups, strategy.redundancy, estimate), strategy.copies, faults, f"jitter {seed}"
    )
    job.hasty = strategy.redundancy == "auto" and estimate.chance >= tuning.STORMY_CHANCE
    cluster, remedy = job.cluster, strategy.remedy
    next_review = REVIEW_SECONDS if remedy else math.inf
    while job.owed:
        job.dispatch()
        if attempt := cluster.run_until(next_review):
            job.finish(attempt)
        elif remedy:
            remedy.review(job)
            next_review += max(REVIEW_SECONDS, REVIEW_RESOLUTION * cluster.now)
    return job


def _outcome(
    s: Scenario, groups: list[PlannedGroup], strategy: Strategy, jobs: int, seed: int
) -> StrategyOutcome:
    rate, clock, seconds, totals = StragglerRate(), 0.0, [], np.zeros(4)
    learns = strategy.redundancy == "auto"
    for number in range(-LEARNING_JOBS if learns else 0, jobs):
        estimate = StragglerEstimate(rate.chance(clock), rate.progress(clock))
        job = run_job(s, groups, strategy, estimate, f"{seed} {number}")
        clock += job.cluster.now + s.overhead
        for group in job.groups if learns else ():
            for task in group.plain:
                rate.record(clock, task.hit, task.progress)
        if number >= 0:
            seconds.append(job.cluster.now + s.overhead)
            parities = sum(len(group.parities) for group in job.groups) / len(groups)
            totals += job.cluster.busy_seconds, job.useful_seconds, parities, job.decoded
    return StrategyOutcome(seconds, *(totals / jobs).tolist())


def simulate(scenario: Scenario, strategies: Mapping[str, Strategy], jobs: int, seed: int = 0) -> Study:
    """The n-th job of every strategy has the same stragglers."""
    if jobs < 1:
        raise ValueError(f"jobs must be at least 1, not {jobs!r}")
    groups = planned_groups(scenario)
    outcomes = {name: _outcome(scenario, groups, each, jobs, seed) for name, each in strategies.items()}
    return Study(scenario, jobs, seed, outcomes)
