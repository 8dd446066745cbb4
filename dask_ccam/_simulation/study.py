"""Run many jobs under each strategy, and sum them up."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from dask_ccam._products.client.plan import BlockGroup
from dask_ccam._scheduler.health.frequency import StragglerRate
from dask_ccam._scheduler.rescue.policy import STORMY_CHANCE
from dask_ccam._simulation.job import Job
from dask_ccam._simulation.scenario import Scenario
from dask_ccam._simulation.sky import Sky
from dask_ccam._simulation.strategies import Outlook, Strategy, layouts, planned_groups

LEARNING_JOBS = 3  # that "auto" sees before it is timed
REVIEW_SECONDS = 0.05
REVIEW_RESOLUTION = 0.025  # long jobs are reviewed less often, at this share of their age


@dataclass(frozen=True)
class Outcome:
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
    scenario: Scenario
    jobs: int
    seed: int
    outcomes: dict[str, Outcome]

    def to_dict(self) -> dict[str, Any]:
        strategies = {name: outcome.summary() for name, outcome in self.outcomes.items()}
        return {
            "scenario": asdict(self.scenario),
            "jobs": self.jobs,
            "seed": self.seed,
            "strategies": strategies,
        }


def default_jobs(s: Scenario) -> int:
    """As many as take seconds, not minutes, to simulate."""
    size = max(s.blocks, s.workers)
    return min(1000, max(25_000 // size, min(100, 100_000 // size), 1))


def run_job(s: Scenario, groups: list[BlockGroup], strategy: Strategy, outlook: Outlook, seed: str) -> Job:
    sky = Sky(s, f"sky {seed}")
    job = Job(s, layouts(s, groups, strategy.redundancy, outlook), strategy.copies, sky, f"jitter {seed}")
    job.hasty = strategy.redundancy == "auto" and outlook.chance >= STORMY_CHANCE
    machines, remedy = job.machines, strategy.remedy
    next_review = REVIEW_SECONDS if remedy else math.inf
    while job.owed:
        job.dispatch()
        if attempt := machines.run_until(next_review):
            job.finish(attempt)
        elif remedy:
            remedy.review(job)
            next_review += max(REVIEW_SECONDS, REVIEW_RESOLUTION * machines.now)
    return job


def _outcome(s: Scenario, groups: list[BlockGroup], strategy: Strategy, jobs: int, seed: int) -> Outcome:
    weather, clock, seconds, totals = StragglerRate(), 0.0, [], np.zeros(4)
    learns = strategy.redundancy == "auto"
    for number in range(-LEARNING_JOBS if learns else 0, jobs):
        outlook = Outlook(weather.chance(clock), weather.progress(clock))
        job = run_job(s, groups, strategy, outlook, f"{seed} {number}")
        clock += job.machines.now + s.overhead
        for group in job.groups if learns else ():
            for task in group.plain:
                weather.record(clock, task.hit, task.progress)
        if number >= 0:
            seconds.append(job.machines.now + s.overhead)
            parities = sum(len(group.parities) for group in job.groups) / len(groups)
            totals += job.machines.busy_seconds, job.useful_seconds, parities, job.decoded
    return Outcome(seconds, *(totals / jobs).tolist())


def simulate(scenario: Scenario, strategies: Mapping[str, Strategy], jobs: int, seed: int = 0) -> Study:
    """The n-th job of every strategy has the same stragglers."""
    if jobs < 1:
        raise ValueError(f"jobs must be at least 1, not {jobs!r}")
    groups = planned_groups(scenario)
    outcomes = {name: _outcome(scenario, groups, each, jobs, seed) for name, each in strategies.items()}
    return Study(scenario, jobs, seed, outcomes)
