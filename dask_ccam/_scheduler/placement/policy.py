"""Where a task should run: on the worker that is expected to finish it first."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from dask_ccam import _tuning as tuning


@dataclass(slots=True)
class Candidate:
    """One worker, as one task sees it."""

    address: str
    backlog: float = 0.0  # seconds until a thread is free, at the peers' speed
    speed: float = 1.0
    transfer: float = 0.0  # seconds to move what the task needs
    sidelined: bool = False
    siblings: int = 0  # other blocks of the task's coded group on this worker
    host_siblings: int = 0  # and on its host
    stored: int = 0  # bytes; their readers are best run here


def transfer_weight(tasks: int, threads: int, streamed: bool) -> float:
    """What a second of transfer costs while so many heavy tasks are unfinished."""
    if tasks <= threads:
        return tuning.TRANSFER_WEIGHT
    is_long = tasks > tuning.MIN_WAVES * threads
    return tuning.STREAMING_WEIGHT if streamed and is_long else tuning.SATURATED_WEIGHT


def net_backlog(backlog: float, overtaken: float, seconds: float) -> float:
    """The backlog for a task that goes ahead of `overtaken` seconds of it, and delays those by its own.

    A worker whose tasks wait for a stranded input looks busy, yet is the best place to make it again.
    """
    return max(0.0, backlog - overtaken) + min(overtaken, seconds)


def finish_time(candidate: Candidate, seconds: float, weight: float | None = None) -> float:
    """When a task that takes the peers `seconds` would be done."""
    transfer = (weight or tuning.TRANSFER_WEIGHT) * candidate.transfer
    return (candidate.backlog + seconds) / candidate.speed + transfer


def choose(candidates: Iterable[Candidate], seconds: float, weight: float | None = None) -> Candidate:
    """The best worker. One fault should cost a coded group one block, so spreading comes before speed."""

    def rank(c: Candidate) -> tuple[bool, int, int, float, int]:
        return c.sidelined, c.siblings, c.host_siblings, finish_time(c, seconds, weight), c.stored

    return min(candidates, key=rank)


def worth_moving(here: Candidate, there: Candidate, seconds: float) -> bool:
    """Whether a task that has not started should change workers."""
    gain = finish_time(here, seconds) - finish_time(there, seconds)
    if there.siblings > here.siblings:
        return not there.sidelined and jams(gain, seconds)
    return not there.sidelined and gain > max(tuning.NOISE, tuning.MOVE_GAIN * seconds)


def jams(wait: float, seconds: float) -> bool:
    """Whether a wait is out of all proportion to a task that takes `seconds`."""
    return wait > tuning.JAM_FLOOR + tuning.JAM_FACTOR * seconds
