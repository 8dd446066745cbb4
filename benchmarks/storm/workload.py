"""What a workload declares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from distributed import Client


@dataclass(frozen=True)
class Job:
    """One run, set up and ready to be timed."""

    run: Callable[[], np.ndarray]
    expected: np.ndarray


@dataclass(frozen=True)
class Draw:
    """The data of one run."""

    seed: int
    scale: float = 1.0

    def __call__(self, length: int) -> int:
        return max(1, round(length * self.scale))


Library = ModuleType | None  # dask_ccam, or None for plain Dask


@dataclass(frozen=True)
class Workload:
    """A job, and the multiples of plain Dask's calm time that dask_ccam aims for."""

    title: str
    build: Callable[[Library, Client, Draw], Job]
    calm: float
    fault: float
    uneven: float  # half of the workers at half speed, for which perfect sharing takes 4/3 of the calm time
    spark: Callable[[Any, Draw], Job] | None = None  # builds the same job from a SparkContext

    def target(self, weather: str) -> float:
        return {"calm": self.calm, "uneven": self.uneven}.get(weather, self.fault)
